# SPDX-License-Identifier: GPL-2.0-or-later
"""Recording and simulating at once."""

import dataclasses
import statistics
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from qemu_lab import measured, models, store
from qemu_lab.errors import LabError
from qemu_lab.files import read_json, write_json
from qemu_lab.follow import Follower, Source
from qemu_lab.record import Recorder, Recording
from qemu_lab.results import RECORDING, Results
from qemu_lab.simulate import Simulation

# Short, so that the first measurements come soon.
_MEASURING_MS = 200
_MEASURED_INTERVALS = 2
_INTERVAL_RANGE_MS = 10, 600_000


@dataclasses.dataclass
class Tuner:
    """Keeps the interval at the model's optimum.

    That depends on the whole run's length.  Unless the user knows it, the run is taken to be
    half over.
    """

    nodes: int | None
    runtime: float | None
    interval_ms: int = _MEASURING_MS

    def adjust(self, recorder: Recorder, results: Results, elapsed: float) -> None:
        inputs = measured.of_intervals(results.outcomes.values())
        if len(results.outcomes) < _MEASURED_INTERVALS or not inputs or not recorder.completed:
            return
        run = models.Run(
            runtime=max(self.runtime or 2 * elapsed, elapsed),
            sim_slowdown=inputs["sim_slowdown"],
            init=max(inputs["init"], 1e-3),
            pause=max(statistics.mean(c["pause-us"] for c in recorder.completed), 1) / 1e6,
        )
        best = round(1e3 * models.speedup(run, None, self.nodes).interval)
        best = min(max(best, _INTERVAL_RANGE_MS[0]), _INTERVAL_RANGE_MS[1])
        # The optimum is flat, and each change starts the interval afresh.
        if not 0.8 < best / self.interval_ms < 1.25:
            self.interval_ms = best
            recorder.set_interval(best)


class _Recorded(Follower):
    def __init__(self, where: str, recorder: Recorder, results: Results, tuner: Tuner | None):
        super().__init__(where)
        self._recorder = recorder
        self._results = results
        self._tuner = tuner
        self._began = time.monotonic()

    def _being_written(self) -> bool:
        if self._tuner and not self._recorder.ended:
            self._tuner.adjust(self._recorder, self._results, time.monotonic() - self._began)
        return self._recorder.poll(0)


def _resume(recording: Recording, state: Path) -> Recording | None:
    """What is left to record.  One that was cut short goes on from its last checkpoint."""
    wanted = {"args": list(recording.qemu_args), "exact": recording.exact, "store": recording.store}
    known = store.checkpoints(recording.store) if Path(recording.store, "header").exists() else {}
    if not known:
        write_json(state, wanted)
        return recording
    earlier = read_json(state) if state.exists() else {}
    if any(earlier.get(key) != value for key, value in wanted.items()):
        raise LabError(f"'{recording.store}' holds another recording; choose another --out")
    count = recording.count and recording.count - len(known)
    if earlier.get("finished") or (count is not None and count <= 0):
        return None
    # Its first checkpoint only repeats the last.
    return dataclasses.replace(recording, count=count and count + 1, resume_from=max(known))


def run(
    recording: Recording, simulation: Simulation, results: Results, tuner: Tuner | None
) -> dict[str, Any]:
    state = results.folder / RECORDING
    if tuner:
        recording = dataclasses.replace(recording, interval_ms=tuner.interval_ms)
    rest = _resume(recording, state)
    if not rest:
        return simulation.run(Source(recording.store), results)
    with closing(Recorder(rest)) as recorder:
        try:
            result = simulation.run(_Recorded(rest.store, recorder, results, tuner), results)
        finally:
            write_json(state, {**read_json(state), "finished": recorder.finished})
    recorder.check()
    return result
