# SPDX-License-Identifier: GPL-2.0-or-later
"""Simulating a store's intervals side by side, and merging the results."""

import os
import statistics
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass

from qemu_lab import options, store
from qemu_lab.errors import LabError, without_passwords
from qemu_lab.files import read_json
from qemu_lab.follow import Source
from qemu_lab.intervals import Choice, Task
from qemu_lab.job import Setup
from qemu_lab.progress import progress_bar
from qemu_lab.rate import Rate
from qemu_lab.results import RESULT, Result, Results
from qemu_lab.runner import Local, Runner
from qemu_lab.scheduler import Scheduler
from qemu_lab.slurm import Slurm


@dataclass(frozen=True)
class Simulation:
    setup: Setup
    choice: Choice
    jobs: int | None
    sbatch: list[str] | None  # None for this machine
    mips: float | None
    retries: int
    timeout: float | None

    @property
    def local_jobs(self) -> int:
        return self.jobs or len(os.sched_getaffinity(0))

    def _settings(self, source: Source, first: Task) -> dict[str, object]:
        """All that an interval's results depend on."""
        root = store.ancestry(source.known, source.known[first.interval.start])[0]
        return {
            "the store": [root.id, root.time_us],
            "plugins": [plugin.identity for plugin in self.setup.plugins],
            "--exec": self.setup.command and without_passwords(self.setup.command),
            "--warmup": self.choice.warmup,
            "--mips": self.mips,
            "QEMU's arguments": options.without_secrets(self.setup.qemu_args),
        }

    def _tasks(self, source: Source, added: set[tuple[int, int]]) -> list[Task]:
        """Fails unless the spans `added` so far are still on the way to the last checkpoint."""
        if source.growing and self.choice.reached_last(source.known):
            source.growing = False
        tasks = self.choice.tasks(source.known, source.growing) if source.known else []
        if lost := added - {task.interval.span for task in tasks}:
            raise LabError(
                f"The run in '{store.shown(source.where)}' branched or was pruned at checkpoint "
                f"{min(lost)[0]}; simulate it once it has ended, with another --out"
            )
        if not tasks and not source.growing:
            raise LabError(
                f"There is no interval to simulate in '{store.shown(source.where)}': "
                "it takes two checkpoints, one after the other"
            )
        return tasks

    def run(self, source: Source, results: Results) -> Result:
        began = time.time()
        rate = Rate(self.mips, self.choice.estimate)
        scheduler = Scheduler(self.setup, results, rate, self.retries, self.timeout)
        tasks: list[Task] = []
        added: set[tuple[int, int]] = set()
        with ExitStack() as stack:
            local = stack.enter_context(closing(Local(self.local_jobs)))
            runner: Runner = local
            if self.sbatch is not None:
                runner = stack.enter_context(closing(Slurm(results.folder, self.jobs, self.sbatch)))
            show = stack.enter_context(progress_bar())
            while source.growing or scheduler.busy:
                if source.update():
                    tasks = self._tasks(source, added)
                    if tasks and not added:
                        results.begin(self._settings(source, tasks[0]), self.choice.estimate)
                    for task in tasks:
                        if task.interval.span not in added:
                            added.add(task.interval.span)
                            scheduler.add(task)
                if scheduler.busy and not scheduler.probed:
                    scheduler.probe([local] if runner is local else [local, runner])
                    if runner is not local:
                        local.close()
                show(len(results.outcomes), len(added), source.growing)
                if source.growing or scheduler.busy:
                    scheduler.step(runner)
                source.growing &= not rate.given_up
            show(len(results.outcomes), len(added), False)
        facts = self._facts(source, results, tasks, began)
        last = source.known[tasks[-1].interval.end]
        return results.merge(tasks, self.choice.whole, last.time_us, facts)

    def _facts(
        self, source: Source, results: Results, tasks: list[Task], began: float
    ) -> dict[str, object]:
        """The entries of result.json that qemu-lab plan and qemu-lab report need."""
        facts: dict[str, object] = {
            "store": store.shown(source.where),
            "pause-us": statistics.mean(source.known[t.interval.end].pause_us for t in tasks),
            "jobs": self.local_jobs if self.sbatch is None else self.jobs,
            "seconds": time.time() - began,
            "resumed": results.resumed,
        }
        # If nothing was left to simulate, the earlier run's timing is the one to report.
        if results.resumed == len(tasks) and (results.folder / RESULT).exists():
            earlier = read_json(results.folder / RESULT)
            if len(earlier["intervals"]) == len(tasks):
                facts |= {key: earlier[key] for key in ("jobs", "seconds", "resumed")}
        return facts
