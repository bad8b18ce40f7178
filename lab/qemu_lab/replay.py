# SPDX-License-Identifier: GPL-2.0-or-later
"""Taking a QEMU through replay logs, one run-to-cp after another."""

import time
from collections import deque
from collections.abc import Callable, Iterator

from qemu_lab import counts
from qemu_lab.errors import LabError
from qemu_lab.job import Outcome
from qemu_lab.task import Step

# Takes a checkpoint and more arguments, and gives the data of CP_REACHED.
RunTo = Callable[[int, dict[str, object]], Outcome]


class Replay:
    def __init__(self, run_to: RunTo, checkpoints: list[int]) -> None:
        self._run_to = run_to
        self._ahead = deque(checkpoints)
        self.partway = False  # QEMU waits between two checkpoints

    def run(self, kind: str, instructions: int | None, report: str | None = None) -> Outcome:
        """Runs a Step.  Plugins `report` at its end."""
        arguments: dict[str, object] = {"hidden": kind == "skip", "warm-up": kind == "warm"}
        runs, left = [], instructions
        self.partway = False
        while self._ahead and not self.partway:
            last = instructions is None and len(self._ahead) == 1
            more = {"stop-after": left, "report": report if last else None}
            runs.append(reached := self._run_to(self._ahead[0], arguments | more))
            left = None if left is None else left - reached["selected"]
            self.partway = reached["end"] == "partway"
            if not self.partway:
                self._ahead.popleft()
        if instructions is not None and not self.partway:
            raise LabError("The replay has fewer instructions than were counted in it before")
        # It was not known beforehand which run would be the last.
        if self.partway and report:
            self._run_to(self._ahead[0], {"stop-after": 0, "report": report})
        idle_ns = sum(run["idle-ns"] for run in runs)
        return {"end": "exact", "idle-ns": idle_ns, **counts.total(map(counts.of_reached, runs))}

    def through(self, steps: list[Step], warmed: int, reporting: bool) -> Iterator[Outcome]:
        """Gives each slice as soon as it has ended.  The plugins have had `warmed` instructions."""
        sharing: list[int | None] = []  # the slices since the plugins last started afresh
        for step, after in zip(steps, [*steps[1:], None], strict=True):
            if step.kind != "count":
                ran = self.run(step.kind, step.instructions)["instructions"]
                warmed += ran if step.kind == "warm" else 0
                continue
            sharing.append(step.key)
            goes_on = after and after.kind != "skip"
            began = time.monotonic()
            report = ("split" if goes_on else "restart") if reporting else None
            outcome = {"slice": step.key, **self.run("count", step.instructions, report)}
            outcome |= {"warm-up": warmed, "seconds": time.monotonic() - began}
            if not goes_on:
                outcome["state-of"], sharing = sharing, []
            warmed = 0
            yield outcome
