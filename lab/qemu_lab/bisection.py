# SPDX-License-Identifier: GPL-2.0-or-later
"""Finding the first checkpoint for which a command fails."""

import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from qemu_lab import key, programs, store
from qemu_lab.errors import LabError
from qemu_lab.intervals import find
from qemu_lab.store import Checkpoint

Verdict = Literal["good", "bad", "skipped", "pruned"]

# As for git bisect run.  A shell gives higher ones if a program is missing or was killed.
_SKIP = 125


class _InterruptedError(LabError):
    exit_status = 128 + signal.SIGINT


@dataclass(frozen=True)
class Check:
    """The user's command."""

    argv: Sequence[str]
    store: str
    backing_dir: str | None
    stdout_to_stderr: bool

    def _run(self, id: int) -> int:
        env = os.environ | {
            "QEMU_CP_STORE": self.store,
            "QEMU_CP_ID": str(id),
            "QEMU_CP_BACKING_DIR": self.backing_dir or "",
            "QEMU_CP_KEY_FILE": key.file() or "",
            "PATH": f"{programs.folder()}:{os.environ.get('PATH', os.defpath)}",
        }
        stdout = sys.stderr if self.stdout_to_stderr else None
        try:
            process = programs.start(self.argv, signal.SIGTERM, env=env, stdout=stdout)
        except OSError as error:
            hint = "; for a shell's command line, put sh -c before it" * (" " in self.argv[0])
            raise LabError(f"Cannot run '{self.argv[0]}': {error.strerror}{hint}") from error
        try:
            return process.wait()
        except KeyboardInterrupt:
            process.terminate()
            process.wait()
            raise

    def judge(self, checkpoint: Checkpoint) -> tuple[Verdict, dict[int, Checkpoint]]:
        """Also returns what the store has afterwards."""
        status = self._run(checkpoint.id)
        known = store.checkpoints(self.store)
        # The status may then only mean that the command could not read it.
        if checkpoint.id not in known:
            return "pruned", known
        if known[checkpoint.id].time_us != checkpoint.time_us:
            raise LabError(f"'{store.shown(self.store)}' has been replaced by another store")
        if not 0 <= status <= _SKIP:
            raise LabError(
                f"The command {programs.describe_exit(status)} for checkpoint {checkpoint.id}, "
                f"which is neither good (0), bad (1 to {_SKIP - 1}) nor a skip ({_SKIP})"
            )
        return "good" if status == 0 else "skipped" if status == _SKIP else "bad", known


def _name(checkpoint: Checkpoint) -> str:
    return f"{checkpoint.id} ({checkpoint.label!r})" if checkpoint.label else str(checkpoint.id)


def _path(known: dict[int, Checkpoint], good: Checkpoint, bad: Checkpoint) -> list[Checkpoint]:
    if good is bad:
        raise LabError(f"GOOD and BAD are both checkpoint {good.id}")
    ancestors = store.ancestry(known, bad)
    if good not in ancestors:
        swapped = bad in store.ancestry(known, good)
        hint = "give the earlier one first" if swapped else "see qemu-cp list"
        raise LabError(f"Checkpoint {good.id} is not an ancestor of {bad.id}; {hint}")
    return ancestors[ancestors.index(good) :]


class Bisection:
    def __init__(self, check: Check, good: str, bad: str) -> None:
        self._check = check
        self._known = store.require_checkpoints(check.store)
        # From the last that is known to be good to the first that is known to be bad
        self._path = _path(self._known, find(self._known, good), find(self._known, bad))
        self._verdicts: dict[int, Verdict] = {}

    def _judge(self, checkpoint: Checkpoint) -> Verdict:
        verdict, self._known = self._check.judge(checkpoint)
        self._verdicts[checkpoint.id] = verdict
        print(f"Checkpoint {_name(checkpoint)}: {verdict}", file=sys.stderr)
        return verdict

    def _confirm(self, checkpoint: Checkpoint, expected: Verdict) -> None:
        """A command with a mistake in it would say the same of all, and so blame an end."""
        if (verdict := self._judge(checkpoint)) == expected:
            return
        end = f"{expected.upper()}, checkpoint {checkpoint.id}"
        if verdict == "pruned":
            raise LabError(f"{end}, has been pruned meanwhile; give another")
        does = {"good": "succeeds for", "bad": "fails for", "skipped": "skips"}[verdict]
        raise LabError(f"The command {does} {end}; correct it, or give another checkpoint")

    def _next(self) -> int | None:
        """The middle of the longest untested stretch, since skipped ones tend to be neighbours."""
        self._path[1:-1] = [each for each in self._path[1:-1] if each.id in self._known]
        tested = [at for at, each in enumerate(self._path) if each.id in self._verdicts]
        first, last = max(pairwise(tested), key=lambda pair: pair[1] - pair[0])
        return (first + last) // 2 if last - first > 1 else None

    def _so_far(self) -> str:
        good, bad = self._path[0].id, self._path[-1].id
        return f". So far, {good} is good and {bad} is bad" * (self._verdicts.get(bad) == "bad")

    def run(self) -> None:
        try:
            self._confirm(self._path[0], "good")
            self._confirm(self._path[-1], "bad")
            while (at := self._next()) is not None:
                verdict = self._judge(self._path[at])
                if verdict == "good":
                    del self._path[:at]
                elif verdict == "bad":
                    del self._path[at + 1 :]
        except KeyboardInterrupt:
            raise _InterruptedError(f"Interrupted{self._so_far()}") from None
        except LabError as error:
            raise LabError(f"{error}{self._so_far()}") from error

    @property
    def found(self) -> bool:
        return len(self._path) == 2

    @property
    def _has_gap(self) -> bool:
        return any(after.parent != before.id for before, after in pairwise(self._path))

    def json(self) -> dict[str, object]:
        return {
            "first-bad": self._path[-1].id if self.found else None,
            "last-good": self._path[0].id,
            "candidates": [each.id for each in self._path[1:]],
            "gap": self._has_gap,
            "tested": [{"id": id, "verdict": verdict} for id, verdict in self._verdicts.items()],
        }

    def text(self) -> str:
        good, *candidates = map(_name, self._path)
        which = candidates[0] if self.found else f"one of {', '.join(candidates)}"
        lines = [f"The first bad checkpoint is {which}; the last good one is {good}."]
        if not self.found:
            lines.append("The command has skipped those that would tell.")
        if self._has_gap:
            lines.append("The store no longer has all that were taken between them.")
        for end in self._path[0], self._path[-1]:
            if end.id not in self._known:
                lines.append(f"Checkpoint {end.id} has been pruned since it was tested.")
        return "\n".join(lines)
