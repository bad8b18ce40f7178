# SPDX-License-Identifier: GPL-2.0-or-later
"""The folder of a simulation: its settings, and the results of each interval or slice."""

import fcntl
import shutil
from pathlib import Path
from typing import Any

from qemu_lab import simpoint, tables, traces
from qemu_lab.counts import SPACES
from qemu_lab.errors import LabError
from qemu_lab.files import PRIVATE_FOLDER, private, read_json, write_json
from qemu_lab.job import Outcome
from qemu_lab.task import Part, Task

Result = dict[str, Any]

LOCK = ".qemu-lab"  # also marks the folder as a simulation's
RESULT = "result.json"
RECORDING = "recording.json"  # what qemu-lab run or measure records
STORE = "run.cp"  # and where
VECTORS, BLOCKS = "vectors.bb", "blocks.csv"
PROFILE = VECTORS, BLOCKS, simpoint.INDEX, simpoint.README
# The folders of earlier passes
BACKGROUND, FORKS, COUNTS, SAMPLE = "background-pass", "fork-pass", "count-pass", "sample-pass"
_SETTINGS = "settings.json"
_INTERVAL = "interval.json"
# All that we replace or delete in the folder
_OURS = RESULT, RECORDING, _SETTINGS, "intervals", "work", traces.PATTERN, *PROFILE, *tables.ALL


class Results:
    """Holds a lock on the folder until close()."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.work = self.folder / "work"
        self.outcomes: dict[int, Outcome] = {}  # by the part's key
        self.resumed = 0
        self.folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        lock = self.folder / LOCK
        if not lock.exists():
            self.require_absent(*_OURS)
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

    def require_absent(self, *patterns: str) -> None:
        if theirs := self._find(patterns):
            raise LabError(
                f"'{self.folder}' has a '{theirs[0].name}' that is not ours; choose another --out"
            )

    def remove(self, *patterns: str) -> None:
        for path in self._find(patterns):
            path.unlink(missing_ok=True)

    def inner(self, name: str) -> "Results":
        return Results(self.folder / name)

    def folder_of(self, key: int) -> Path:
        return self.folder / "intervals" / str(key)

    def _read_outcome(self, path: Path) -> Outcome | None:
        """None if it is missing, unreadable or failed, so that the interval has to be run."""
        try:
            outcome: Outcome = read_json(path)
        except (FileNotFoundError, LabError):
            return None
        return None if outcome["end"] == "failed" else outcome

    def begin(self, settings: dict[str, object], estimate: bool) -> None:
        """Saves the settings.  Fails if the folder has results that were made with others."""
        if not traces.is_kept(self.folder):
            for folder in traces.joined_folders(self.folder):
                shutil.rmtree(folder, ignore_errors=True)
            self.remove(traces.INDEX)
        path = self.folder / _SETTINGS
        # An earlier release wrote no tables, so any that are there are the user's.
        if path.exists() and "--only" not in read_json(path):
            self.require_absent(*tables.ALL)
        files = self.folder.glob(f"intervals/*/{_INTERVAL}")
        saved = [outcome for file in files if (outcome := self._read_outcome(file))]
        if not estimate and any("budget" in outcome for outcome in saved):
            raise LabError(f"'{self.folder}' has estimates; give --estimate, or another --out")
        if saved:
            earlier = read_json(path)
            for key, value in settings.items():
                if earlier.get(key) != value:
                    store = self.folder / STORE
                    reuse = f", or simulate '{store}' into one" * store.exists()
                    raise LabError(
                        f"'{self.folder}' has results that differ in {key}; choose another "
                        f"--out{reuse}"
                    )
        write_json(path, settings)

    def _earlier(self, part: Part) -> Outcome | None:
        outcome = self._read_outcome(self.folder_of(part.key) / _INTERVAL)
        if outcome and outcome["to"] != part.interval.end:
            raise LabError(
                f"'{self.folder}' has results from checkpoint {outcome['from']} to "
                f"{outcome['to']}, not to {part.interval.end}; choose another --out"
            )
        return outcome

    def resume(self, task: Task) -> Outcome | None:
        """That of its first part, if all of them are done."""
        found = {part.key: outcome for part in task.parts if (outcome := self._earlier(part))}
        if len(found) < len(task.parts):
            return None
        self.outcomes |= found
        self.resumed += len(found)
        return found[task.parts[0].key]

    def save(self, task: Task, outcome: Outcome, files: Path, from_origin: list[int]) -> None:
        self.remove(RESULT)
        # Slices share the state of their caches, so none may stay from an earlier job.
        for part in task.parts:
            shutil.rmtree(self.folder_of(part.key), ignore_errors=True)
        outcome.pop("input", None)
        slices = outcome.pop("slices", None)
        for at, part in enumerate(task.parts):
            own = {**outcome, **slices[at]} if slices else dict(outcome)
            own["attempts"] = [] if at else outcome["attempts"]
            if part.key in from_origin:
                own["warm-up-is-whole"] = True
            self._save(part, own, files if part.length is None else files / str(part.key))

    def _save(self, part: Part, outcome: Outcome, files: Path) -> None:
        interval = part.interval
        outcome = {
            **({} if part.length is None else {"slice": part.key}),
            **{"from": interval.start, "to": interval.end},
            **{"instructions": 0, "metrics": {}, "vcpus": [], SPACES: []},
            **{"guest-ns": interval.ns, "recording-ns": interval.recording_ns},
            **outcome,
        }
        if outcome["end"] != "failed" and part.length not in (None, outcome["instructions"]):
            error = "The replay has another number of instructions than were counted in it before"
            outcome |= {"end": "failed", "error": error}
        if earlier := self.outcomes.get(part.key):
            outcome["attempts"] = earlier["attempts"] + outcome["attempts"]
        outcome["simulated"] = outcome["instructions"] + outcome.get("warm-up", 0)
        outcome["simulated"] += earlier.get("simulated", 0) if earlier else 0
        files.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        write_json(files / _INTERVAL, outcome)
        folder = self.folder_of(part.key)
        folder.parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
        files.rename(folder)
        self.outcomes[part.key] = outcome
