# SPDX-License-Identifier: GPL-2.0-or-later
"""The folder of a simulation: each interval's results, and the merged ones."""

import fcntl
import shutil
from collections import Counter
from copy import deepcopy
from pathlib import Path
from typing import Any

from qemu_lab import simpoint
from qemu_lab.errors import LabError
from qemu_lab.files import PRIVATE_FOLDER, private, read_json, write_json
from qemu_lab.intervals import Task
from qemu_lab.job import Outcome

Result = dict[str, Any]

LOCK = ".qemu-lab"  # also marks the folder as a simulation's
RESULT = "result.json"
RECORDING = "recording.json"  # what qemu-lab run records
_SETTINGS = "settings.json"
_INTERVAL = "interval.json"
_VECTORS, _BLOCKS = "vectors.bb", "blocks.csv"
_CACHES = "cache.state"
_TRACES = "cpu*.champsim"
_PROFILE = _VECTORS, _BLOCKS, simpoint.INDEX, simpoint.README
# All that we replace or delete in the folder
_OURS = RESULT, RECORDING, _SETTINGS, "intervals", "work", _TRACES, *_PROFILE


def _total(parts: list[tuple[float, Outcome]]) -> Outcome:
    """The instructions and metrics of intervals, or of one vCPU in them, each times its factor."""
    metrics: dict[str, float] = {}
    for factor, part in parts:
        for key, value in part["metrics"].items():
            metrics[key] = metrics.get(key, 0) + factor * value
    instructions = sum(factor * part["instructions"] for factor, part in parts)
    return {"instructions": round(instructions), "metrics": metrics}


class Results:
    """Holds a lock on the folder until close()."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.work = self.folder / "work"
        self.outcomes: dict[int, Outcome] = {}  # by the interval's start
        self.resumed = 0
        self.folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        lock = self.folder / LOCK
        if not lock.exists() and (theirs := self._find(_OURS)):
            raise LabError(
                f"'{folder}' has a '{theirs[0].name}' that is not ours; choose another --out"
            )
        self._lock = open(lock, "w", opener=private)  # noqa: SIM115
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise LabError(f"Another qemu-lab is using '{folder}'") from None
        shutil.rmtree(self.work, ignore_errors=True)
        self.work.mkdir(PRIVATE_FOLDER, exist_ok=True)

    def close(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)
        self._lock.close()

    def _find(self, patterns: tuple[str, ...]) -> list[Path]:
        return [path for pattern in patterns for path in self.folder.glob(pattern)]

    def _folder_of(self, start: int) -> Path:
        return self.folder / "intervals" / str(start)

    def _read_outcome(self, path: Path) -> Outcome | None:
        """None if it is missing, unreadable or failed, so that the interval has to be run."""
        try:
            outcome: Outcome = read_json(path)
        except (FileNotFoundError, LabError):
            return None
        return None if outcome["end"] == "failed" else outcome

    def begin(self, settings: dict[str, object], estimate: bool) -> None:
        """Saves the settings.  Fails if the folder has results that were made with others."""
        path = self.folder / _SETTINGS
        files = self.folder.glob(f"intervals/*/{_INTERVAL}")
        saved = [outcome for file in files if (outcome := self._read_outcome(file))]
        if not estimate and any("budget" in outcome for outcome in saved):
            raise LabError(f"'{self.folder}' has estimates; give --estimate, or another --out")
        if saved:
            earlier = read_json(path)
            for key, value in settings.items():
                if earlier.get(key) != value:
                    raise LabError(
                        f"'{self.folder}' has results that differ in {key}; choose another --out"
                    )
        write_json(path, settings)

    def resume(self, task: Task) -> Outcome | None:
        outcome = self._read_outcome(self._folder_of(task.interval.start) / _INTERVAL)
        if outcome and outcome["to"] != task.interval.end:
            raise LabError(
                f"'{self.folder}' has results from checkpoint {outcome['from']} to "
                f"{outcome['to']}, not to {task.interval.end}; choose another --out"
            )
        if outcome:
            self.outcomes[task.interval.start] = outcome
            self.resumed += 1
        return outcome

    def save(self, task: Task, outcome: Outcome, files: Path) -> None:
        interval = task.interval
        outcome.pop("input", None)
        defaults = {"instructions": 0, "metrics": {}, "vcpus": [], "guest-ns": interval.ns}
        defaults["recording-ns"] = interval.recording_ns
        outcome = {"from": interval.start, "to": interval.end, **defaults, **outcome}
        (self.folder / RESULT).unlink(missing_ok=True)
        files.mkdir(PRIVATE_FOLDER, exist_ok=True)
        write_json(files / _INTERVAL, outcome)
        folder = self._folder_of(interval.start)
        shutil.rmtree(folder, ignore_errors=True)
        folder.parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
        files.rename(folder)
        self.outcomes[interval.start] = outcome

    def merge(
        self, tasks: list[Task], whole: int, time_us: int, facts: dict[str, object]
    ) -> Result:
        """Weighted tasks stand for `whole` instructions.  `time_us` is the last checkpoint's."""
        intervals = [deepcopy(self.outcomes[task.interval.start]) for task in tasks]
        done = [outcome for outcome in intervals if outcome["end"] != "failed"]
        self._warm_caches(done)
        factors: list[float] = [1] * len(done)
        if weighted := tasks[0].weight is not None:
            for task, outcome in zip(tasks, intervals, strict=True):
                outcome["weight"] = task.weight
            weights = [outcome["weight"] for outcome in done]
            lengths = [outcome["instructions"] for outcome in done]
            factors = simpoint.factors(weights, lengths, whole)
        parts = list(zip(factors, done, strict=True))
        vcpus: dict[int, list[tuple[float, Outcome]]] = {}
        # Intervals that an earlier release has simulated lack them.
        if all("vcpus" in outcome for outcome in done):
            for factor, outcome in parts:
                for vcpu in outcome["vcpus"]:
                    vcpus.setdefault(vcpu["index"], []).append((factor, vcpu))
        ends = Counter(outcome["end"] for outcome in intervals)
        # RESULT tells readers that the merged files are whole, so remove it while they are not.
        (self.folder / RESULT).unlink(missing_ok=True)
        folders = [] if ends["failed"] else [self._folder_of(task.interval.start) for task in tasks]
        self._merge_traces(folders)
        # A run of SimPoint's choice must not replace the vectors that the choice was made from.
        if not weighted:
            self._merge_vectors(folders, time_us, intervals)
        result = {
            **_total(parts),
            "vcpus": [{"index": index, **_total(vcpus[index])} for index in sorted(vcpus)],
            "complete": not ends["failed"],
            "ends": dict(ends),
            **facts,
            "intervals": intervals,
        }
        write_json(self.folder / RESULT, result)
        return result

    def _warm_caches(self, done: list[Outcome]) -> None:
        paths = [self._folder_of(outcome["from"]) / _CACHES for outcome in done]
        if not any(path.exists() for path in paths):
            return
        from qemu_lab import caches  # numpy is slow to load

        state, reached = caches.Caches(), None
        for outcome, path in zip(done, paths, strict=True):
            if outcome["from"] != reached:
                state = caches.Caches()
            if path.exists():
                spurious = state.spurious(path)
                for vcpu in outcome["vcpus"]:
                    for name, count in spurious[vcpu["index"]].items():
                        vcpu["metrics"][name] -= count
                        outcome["metrics"][name] -= count
            reached = outcome["to"]

    def _merge_vectors(self, folders: list[Path], time_us: int, intervals: list[Outcome]) -> None:
        for stale in self._find(_PROFILE):
            stale.unlink(missing_ok=True)
        if folders and (folders[0] / "bbv.counts").exists():
            from qemu_lab import bbv  # numpy is slow to load

            counts = [folder / "bbv.counts" for folder in folders]
            bbv.merge(counts, self.folder / _VECTORS, self.folder / _BLOCKS)
            simpoint.describe_vectors(self.folder, time_us, intervals)

    def _merge_traces(self, folders: list[Path]) -> None:
        for stale in self._find((_TRACES,)):
            stale.unlink(missing_ok=True)
        for folder in folders:
            for trace in folder.glob(_TRACES):
                merged = self.folder / trace.name
                with trace.open("rb") as piece, open(merged, "ab", opener=private) as whole:
                    shutil.copyfileobj(piece, whole, 1 << 20)
