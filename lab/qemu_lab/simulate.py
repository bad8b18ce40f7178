# SPDX-License-Identifier: GPL-2.0-or-later
"""Simulating a store's intervals side by side, and merging the results."""

import os
import statistics
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from qemu_lab import __version__, options, progress, sharing, store
from qemu_lab.errors import LabError, without_passwords
from qemu_lab.files import read_json
from qemu_lab.follow import Source
from qemu_lab.job import Setup
from qemu_lab.merge import Merge
from qemu_lab.rate import Rate
from qemu_lab.results import RESULT, Result, Results
from qemu_lab.runner import Local, Runner
from qemu_lab.scheduler import Scheduler
from qemu_lab.slurm import Slurm
from qemu_lab.task import Part, Plan, Task
from qemu_lab.warming import Warming


def _parts(tasks: list[Task]) -> list[Part]:
    return [part for task in tasks for part in task.parts]


@dataclass(frozen=True)
class Simulation:
    setup: Setup
    jobs: int | None
    sbatch: list[str] | None  # None for this machine
    mips: float | None
    retries: int
    timeout: float | None
    warmup: int | None  # as the user has given it
    estimate: bool
    about: dict[str, object] = field(default_factory=dict)  # more settings to show in the results
    title: str = "Simulating"

    @property
    def local_jobs(self) -> int:
        return self.jobs or len(os.sched_getaffinity(0))

    def _settings(self, plan: Plan, source: Source, first: Task) -> dict[str, object]:
        """All that an interval's results depend on."""
        root = store.ancestry(source.known, source.known[first.interval.start])[0]
        return {
            "the store": [root.id, root.time_us],
            "plugins": [plugin.identity for plugin in self.setup.plugins],
            "--exec": self.setup.command and without_passwords(self.setup.command),
            "--warmup": self.warmup if self.setup.plugins else self.warmup or 0,
            "--mips": self.mips,
            "--only": self.setup.selection.text,
            "the slices": plan.slices,
            "the choice of slices": plan.chosen,
            "QEMU's arguments": options.without_secrets(self.setup.qemu_args),
        }

    def _tasks(self, plan: Plan, source: Source, earlier: list[Task]) -> list[Task]:
        """Fails unless the `earlier` ones are still on the way to the last checkpoint."""
        if source.growing and plan.reached_last(source.known):
            source.growing = False
        tasks = plan.tasks(source.known, source.growing) if source.known else []
        if lost := {t.interval.span for t in earlier} - {t.interval.span for t in tasks}:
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

    def run(self, plan: Plan, source: Source, results: Results) -> Result:
        began = time.time()
        rate = Rate(self.mips, self.estimate)
        warming = Warming(plan, self.setup.plugins, self.warmup)
        scheduler = Scheduler(self.setup, results, rate, warming, self.retries, self.timeout)
        tasks: list[Task] = []
        with ExitStack() as stack:
            local = stack.enter_context(closing(Local(self.local_jobs)))
            runner: Runner = local
            if self.sbatch is not None:
                runner = stack.enter_context(closing(Slurm(results.folder, self.jobs, self.sbatch)))
            show = stack.enter_context(progress.shown(source.own_terminal))
            listed, count = not source.growing, 0  # an earlier pass may have listed the store
            while True:
                if source.update() or listed:
                    added = {task.parts[0].key for task in tasks}
                    tasks, listed = self._tasks(plan, source, tasks), False
                    count = len(_parts(tasks))
                    if tasks and not added:
                        results.begin(self._settings(plan, source, tasks[0]), self.estimate)
                    for task in tasks:
                        if task.parts[0].key not in added:
                            scheduler.add(task)
                if scheduler.busy and not scheduler.probed:
                    scheduler.probe([local] if runner is local else [local, runner])
                    if runner is not local:
                        local.close()
                    elif not source.growing:
                        scheduler.common = sharing.common_checkpoint(
                            self.setup, source.known, tasks, self.local_jobs, scheduler.lazy
                        )
                show(self.title + source.status, (len(results.outcomes), count))
                if source.growing or scheduler.busy:
                    scheduler.step(runner)
                    source.growing &= not rate.given_up
                    continue
                merge = Merge(results, _parts(tasks), plan.whole, self.warmup is None)
                if merge.complete:
                    for task in warming.again(tasks, merge.chains, merge.total):
                        scheduler.queue(task)
                if not scheduler.busy:
                    break
        last = source.known[tasks[-1].parts[-1].interval.end]
        vectors = {
            "time-us": last.time_us,
            "only": self.setup.selection.text,
            "slices": plan.slices,
        }
        facts = self._facts(source, results, _parts(tasks), began)
        facts["settings"] = self._shown_settings(plan, source, results, tasks)
        cold = results.outcomes[tasks[0].parts[0].key].get("cannot-be-warmed", [])
        # Nothing is lost by a plugin that sees a whole run from its start.
        serial = len(tasks) == 1 and not tasks[0].at and not tasks[0].parts[0].position
        return merge.write(facts, vectors, [] if serial else cold)

    def _shown_settings(
        self, plan: Plan, source: Source, results: Results, tasks: list[Task]
    ) -> dict[str, object]:
        caches = results.folder_of(tasks[0].parts[0].key) / "cache.settings"
        machine = store.info(source.where, tasks[0].interval.start)["machine"]
        settings = {
            **self.about,
            "machine": machine["type"],
            "cpu": machine["cpu"],
            "native": any(source.known[task.interval.end].native for task in tasks) or None,
            "plugins": [without_passwords(p.text) for p in self.setup.plugins] or None,
            "caches": caches.read_text().splitlines() if caches.exists() else None,
            "exec": self.setup.command and without_passwords(self.setup.command),
            "only": self.setup.selection.text,
            "slice": plan.slices and plan.slices["size"],
            "warmup": self.warmup,
            "mips": self.mips,
            "version": __version__,
        }
        return {name: value for name, value in settings.items() if value is not None}

    def _facts(
        self, source: Source, results: Results, parts: list[Part], began: float
    ) -> dict[str, object]:
        """The entries of result.json that qemu-lab plan and qemu-lab report need."""
        facts: dict[str, object] = {
            "store": store.shown(source.where),
            "pause-us": statistics.mean(source.known[p.interval.end].pause_us for p in parts),
            "jobs": self.local_jobs if self.sbatch is None else self.jobs,
            "seconds": time.time() - began,
            "resumed": results.resumed,
        }
        # If nothing was left to simulate, the earlier run's timing is the one to report.
        if results.resumed == len(parts) and (results.folder / RESULT).exists():
            earlier = read_json(results.folder / RESULT)
            if len(earlier["intervals"]) == len(parts):
                facts |= {key: earlier[key] for key in ("jobs", "seconds", "resumed")}
        return facts
