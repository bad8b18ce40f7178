# SPDX-License-Identifier: GPL-2.0-or-later
"""Recording and simulating at once."""

import base64
import dataclasses
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from qemu_lab import key, measured, models, options, store
from qemu_lab.errors import LabError, UsageError
from qemu_lab.files import read_json, write_json
from qemu_lab.follow import Follower, Source
from qemu_lab.record import Recorder, Recording
from qemu_lab.results import RECORDING, Result, Results
from qemu_lab.study import Study

# Short, so that the first measurements come soon.
_MEASURING_MS = 200
_MEASURED_INTERVALS = 2
# A plugin takes ten times as long or more for native code, and the last job keeps all waiting.
_NATIVE_MS = 500
_INTERVAL_RANGE_MS = 10, 600_000
_KEY_SECRET = re.compile(r'key-secret(?:=|"\s*:\s*")([\w.-]+)')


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
        # Skip small changes: they gain little, and each restarts the wait for the next checkpoint.
        if not 0.8 < best / self.interval_ms < 1.25:
            self.interval_ms = best
            recorder.set_interval(best)


def exactly(recording: Recording) -> Recording:
    """Makes it an exact recording.  KVM can then run only the guest's user code."""
    native = recording.native or options.use_kvm(recording.qemu_args)
    ms = _NATIVE_MS if native and recording.interval_ms is None else recording.interval_ms
    return dataclasses.replace(recording, exact=True, native=native, interval_ms=ms)


def use_drive_key(args: Sequence[str]) -> None:
    """The store of a VM with an encrypted drive has that drive's secret, which our jobs need."""
    drives = [text for name in ("-drive", "-blockdev") for text in options.given(args, name)]
    if not (found := _KEY_SECRET.search(",".join(drives))):
        return
    objects = (options.split(text, "qom-type") for text in options.given(args, "-object"))
    secret = next((one for one in objects if one.get("id") == found[1]), {})
    raw = secret.get("format", "raw") == "raw"
    path = Path(secret["file"]) if "file" in secret else None
    # A pipe can be read only once, and QEMU has yet to read it.
    if "keyid" in secret or not (path.is_file() if path else "data" in secret):
        raise UsageError(
            f"A drive's secret '{found[1]}' is in no plain file or argument, and the store has to "
            "be encrypted too; give a passphrase for that as --key-file"
        )
    print(f"The store is encrypted with the drive's secret '{found[1]}'.", file=sys.stderr)
    if path and raw:
        key.use_given(path)
        return
    data = path.read_bytes() if path else os.fsencode(secret["data"])
    try:
        key.use_bytes(data if raw else base64.b64decode(data))
    except ValueError as error:
        raise UsageError(f"Secret '{found[1]}' is not base64: {error}") from error


def _resume(recording: Recording, state: Path) -> Recording | None:
    """What is left to record, if anything: a run that was cut short goes on where it stopped."""
    args = options.without_secrets(recording.qemu_args)
    wanted = {"args": args, "exact": recording.exact, "store": recording.store}
    known = store.checkpoints(recording.store) if Path(recording.store, "header").exists() else {}
    if not known:
        write_json(state, wanted)
        return recording
    earlier = read_json(state) if state.exists() else {}
    if any(earlier.get(name) != value for name, value in wanted.items()):
        raise LabError(f"'{recording.store}' holds another recording; choose another --out")
    count = recording.count and recording.count - len(known)
    if earlier.get("finished") or (count is not None and count <= 0):
        return None
    # One more, since the resumed recording begins with a checkpoint of the state that it loaded.
    rest = dataclasses.replace(recording, count=count and count + 1, resume_from=max(known))
    begun = any(checkpoint.label == recording.start_at for checkpoint in known.values())
    return dataclasses.replace(rest, start_at=None) if begun else rest


class _Recorded(Follower):
    """The store that we are recording."""

    def __init__(self, recording: Recording, recorder: Recorder, poll: Callable[[], bool]) -> None:
        super().__init__(recording.store, poll, lambda: len(recorder.completed))
        self._recorder = recorder
        self.own_terminal = recording.own_terminal

    @property
    def status(self) -> str:
        return "" if self._recorder.ended else f", and recording: {self._recorder.status}"


def run(recording: Recording, study: Study, results: Results, tuner: Tuner | None) -> Result:
    state = results.folder / RECORDING
    if tuner:
        recording = dataclasses.replace(recording, interval_ms=tuner.interval_ms)
    rest = _resume(recording, state)
    if not rest:
        return study.run(Source(recording.store), results)

    def poll_recorder() -> bool:
        if tuner and not recorder.ended:
            tuner.adjust(recorder, results, time.monotonic() - began)
        return recorder.poll(0)

    with closing(Recorder(rest)) as recorder:
        began = time.monotonic()
        try:
            result = study.run(_Recorded(rest, recorder, poll_recorder), results)
        except LabError:
            recorder.check()
            raise
        finally:
            write_json(state, {**read_json(state), "finished": recorder.finished})
    recorder.check()
    return result
