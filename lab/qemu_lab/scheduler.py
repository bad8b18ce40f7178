# SPDX-License-Identifier: GPL-2.0-or-later
"""Deciding which job each interval needs next: a search, a run to its budget, or a retry."""

import shutil
import tempfile
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from qemu_lab.errors import LabError
from qemu_lab.files import read_json
from qemu_lab.job import LOG, NOTICES, OUTCOME, PROGRESS, RESULTS, Job, Kind, Outcome, Setup
from qemu_lab.rate import REPEAT_FACTOR, SAMPLE_SIZE, Pace, Rate
from qemu_lab.results import Results
from qemu_lab.runner import Local, Runner
from qemu_lab.task import Route, Task
from qemu_lab.warming import Warming

# A job's progress is written and read only this often, to go easy on a shared file system.
_CHECKS_PER_TIMEOUT = 8
_TIMES = ("submitted", "started", "running", "ended", "host")


@dataclass(eq=False)
class _Work:
    task: Task
    kind: Kind
    searched: Pace | None = None
    failures: int = 0
    attempts: list[Outcome] = field(default_factory=list)


@dataclass
class _Attempt:
    work: _Work
    pace: Pace
    route: Route
    submitted: float = field(default_factory=time.time)
    progress: str = ""
    progressed: float = field(default_factory=time.monotonic)
    looked: float = field(default_factory=time.monotonic)


def _last_lines(path: Path, count: int) -> list[str]:
    with suppress(FileNotFoundError):
        return path.read_text(errors="replace").splitlines()[-count:]
    return []


class Scheduler:
    def __init__(
        self,
        setup: Setup,
        results: Results,
        rate: Rate,
        warming: Warming,
        retries: int,
        timeout: float | None,
    ) -> None:
        self._setup = setup
        self._results = results
        self._rate = rate
        self._warming = warming
        self._retries = retries
        self._timeout = timeout
        self._queue: deque[_Work] = deque()
        self._missed: list[_Work] = []  # their search missed; see _release_missed()
        self._running: dict[Path, _Attempt] = {}
        self.probed = False
        self.lazy = False  # the probe could load RAM on demand
        self.common: int | None = None  # see sharing.py

    @property
    def busy(self) -> bool:
        return bool(self._queue or self._missed or self._running)

    def add(self, task: Task) -> None:
        self._rate.note_recorded(task.interval)
        if earlier := self._results.resume(task):
            self._learn(task, earlier)
        else:
            self.queue(task)

    def queue(self, task: Task) -> None:
        kind: Kind = "replay" if task.interval.replay else "search"
        self._queue.append(_Work(task, "exec" if self._setup.command else kind))

    def _learn(self, task: Task, outcome: Outcome) -> None:
        if outcome["end"] == "matched":
            ran = outcome["instructions"] + outcome.get("left-out", 0)
            self._rate.note_match(task.interval, ran, outcome.get("idle-ns", 0))

    def _prepare(self, work: _Work) -> Path:
        interval = work.task.interval
        pace = self._rate.budget(interval) if work.kind == "budget" else self._rate.search(interval)
        folder = Path(tempfile.mkdtemp(prefix=f"{interval.start}-", dir=self._results.work))
        report_s = self._timeout and self._timeout / _CHECKS_PER_TIMEOUT
        route = self._warming.route(work.task)
        retry = bool(work.failures)
        Job(self._setup, work.kind, route, pace, report_s, retry, self.common).save(folder)
        self._running[folder] = _Attempt(work, pace, route)
        return folder

    def _submit(self, runner: Runner, works: list[_Work]) -> bool:
        folders = [self._prepare(work) for work in works]
        if runner.submit(folders):
            return True
        for folder in folders:
            del self._running[folder]
            shutil.rmtree(folder, ignore_errors=True)
        return False

    def _stalled(self, runner: Runner, folder: Path, timeout: float) -> bool:
        attempt, now = self._running[folder], time.monotonic()
        if runner.waiting(folder):
            attempt.progressed = attempt.looked = now
        just_looked = now - attempt.looked < timeout / _CHECKS_PER_TIMEOUT
        if just_looked and now - attempt.progressed <= timeout:
            return False
        attempt.looked, progress = now, ""
        with suppress(OSError):
            progress = (folder / PROGRESS).read_text()
        if progress != attempt.progress:
            attempt.progress, attempt.progressed = progress, now
        return now - attempt.progressed > timeout

    def _wait(self, runner: Runner) -> dict[Path, Outcome]:
        ended = runner.wait()
        if timeout := self._timeout:
            running = self._running.keys() - ended.keys()
            if suspects := [folder for folder in running if self._stalled(runner, folder, timeout)]:
                runner.refresh()
            for folder in suspects:
                if self._stalled(runner, folder, timeout):
                    runner.cancel(folder)
                    ended[folder] = f"made no progress for {timeout:g} s"
        return {folder: self._outcome(runner, folder, how) for folder, how in ended.items()}

    def _outcome(self, runner: Runner, folder: Path, how: str) -> Outcome:
        submitted = self._running[folder].submitted
        if (folder / OUTCOME).exists():
            outcome: Outcome = read_json(folder / OUTCOME)
        else:
            error = f"The job {how}, without a result"
            if not (folder / LOG).exists():
                error += f"; can the nodes reach '{self._results.folder}'?"
            elif lines := _last_lines(folder / LOG, 1):
                error += f": {lines[0]}"
            outcome = {"end": "failed", "error": error, "started": submitted, "ended": time.time()}
        if outcome["end"] == "failed":
            outcome["error"] += "".join(f"\n{line}" for line in _last_lines(folder / NOTICES, 3))
        # A local job waits in no queue, so time it from here, which includes Python's start-up.
        if isinstance(runner, Local):
            outcome |= {"started": submitted, "ended": time.time()}
        return {**outcome, "submitted": submitted}

    def probe(self, runners: list[Runner]) -> None:
        """Fail now if no job could start."""
        for runner in runners:
            probe = _Work(self._queue[0].task, "probe")
            while not (runner.room() and self._submit(runner, [probe])):
                runner.wait()
            while not (ended := self._wait(runner)):
                pass
            (folder,) = ended
            del self._running[folder]
            shutil.rmtree(folder, ignore_errors=True)
            if error := ended[folder].get("error"):
                host = ended[folder].get("host", "the cluster")
                raise LabError(error if isinstance(runner, Local) else f"On {host}: {error}")
            self._warming.learn(ended[folder]["warming"])
            self.lazy = ended[folder].get("lazy", False)
        self.probed = True

    def _release_missed(self) -> None:
        """Queues the intervals whose search missed: for a search at a higher rate, or a budget.

        It waits until no search is left that could tell more about the rate.
        """
        works = [*self._queue, *(attempt.work for attempt in self._running.values())]
        if not self._missed or any(work.kind == "search" for work in works):
            return
        while True:
            again = [work for work in self._missed if self._worth_searching(work)]
            if again or self._rate.settled or all(map(self._was_counted, self._missed)):
                break
            self._rate.next_level()
        if again:
            released = again if self._rate.settled else again[:SAMPLE_SIZE]
        else:
            released = list(self._missed)
            for work in released:
                work.kind = "budget"
        waiting = set(self._missed) - set(released)
        self._missed = sorted(waiting, key=lambda work: work.task.interval.start)
        self._queue.extend(released)

    def _was_counted(self, work: _Work) -> bool:
        return self._rate.budget(work.task.interval).source == "counter"

    def _worth_searching(self, work: _Work) -> bool:
        now = self._rate.search(work.task.interval)
        guessing = self._rate.settled and now.source == "assumed"
        if not work.searched or guessing or self._was_counted(work):
            return False
        return now.mips > REPEAT_FACTOR * work.searched.mips

    def _conclude(self, folder: Path, outcome: Outcome) -> None:
        attempt = self._running.pop(folder)
        work = attempt.work
        times = {key: outcome.pop(key) for key in _TIMES if key in outcome}
        missed = work.kind == "search" and outcome["end"] == "bounded"
        work.attempts.append({"end": "missed" if missed else outcome["end"], **times})
        if outcome["end"] == "failed":
            work.failures += 1
            work.attempts[-1]["error"] = outcome["error"]
        if missed:
            work.searched = attempt.pace
            self._rate.note_miss(attempt.pace)
            self._missed.append(work)
        elif outcome["end"] == "failed" and work.failures <= self._retries:
            self._queue.appendleft(work)
        else:
            if work.kind == "budget" and outcome["end"] == "bounded":
                outcome["budget"] = attempt.pace.source
                if attempt.pace.source != "counter":
                    outcome["mips"] = attempt.pace.mips
            self._learn(work.task, outcome)
            outcome["attempts"] = work.attempts
            if self._warming.cold:
                outcome["cannot-be-warmed"] = self._warming.cold
            self._results.save(work.task, outcome, folder / RESULTS, attempt.route.from_origin)
        shutil.rmtree(folder, ignore_errors=True)

    def step(self, runner: Runner) -> None:
        """Start what there is room for, and wait a little for jobs to end."""
        self._release_missed()
        for work in list(self._queue):
            if error := self._rate.refusal(work.kind, bool(work.searched)):
                self._queue.remove(work)
                outcome = {"end": "failed", "error": error, "attempts": work.attempts}
                empty = Path(tempfile.mkdtemp(dir=self._results.work))
                self._results.save(work.task, outcome, empty, [])
        while room := min(runner.room(), len(self._queue)):
            works = [self._queue.popleft() for _ in range(room)]
            if not self._submit(runner, works):
                self._queue.extendleft(reversed(works))
        for folder, outcome in self._wait(runner).items():
            self._conclude(folder, outcome)
