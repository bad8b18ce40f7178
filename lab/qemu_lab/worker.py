# SPDX-License-Identifier: GPL-2.0-or-later
"""`python -m qemu_lab.worker FOLDER [FD]` does the job in that folder, on whichever machine.

FD is a socket to the local runner.  For as long as the worker can keep its QEMU, it gets the
folders of more jobs from there.
"""

import functools
import math
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from qemu_lab import counts, key, metrics, options, programs, store
from qemu_lab.errors import LabError, without_passwords
from qemu_lab.files import write_json
from qemu_lab.job import LOG, OUTCOME, PROGRESS, RESULTS, Job, Outcome
from qemu_lab.kept import Kept
from qemu_lab.machine import Machine
from qemu_lab.qemu import Qemu
from qemu_lab.replay import Replay, RunTo
from qemu_lab.task import Interval

# A search goes this many times as far as the budget.
SLACK = 2
# After a load from KVM, the PIT's next tick may be late by its longest period.  run-to-cp has the
# same constant for its own limit, but takes the max-ns that we give as it is, so we add it too.
LATE_TICK_NS = 55_000_000
_SHIFT_MAX = 10
_PATH_MAX = 4096
_ENDING = "end", "idle-ns", "input", "agreement", "reason"


class _Reach(NamedTuple):
    """How far a run-to-cp may go.  A `patient` one ignores that until the guest takes input."""

    budgets: int  # a multiple of the interval's budget
    extra_ns: int = 0


_UNTIL_INPUT = _Reach(0)
_BUDGET = _Reach(1)
_SEARCH = _Reach(SLACK, extra_ns=LATE_TICK_NS)


class Worker:
    def __init__(self, folder: Path, may_keep: bool, kept: Kept | None) -> None:
        self._folder = folder
        self._results = folder / RESULTS
        self._job = Job.load(folder)
        self._setup = self._job.setup
        self._route = self._job.route
        self._progress: object = None
        self._reported = -math.inf
        self._runs = 0
        self._counted_by_pmu = False
        self.times: dict[str, float] = {}
        os.environ[programs.FOLDER_VARIABLE] = self._setup.programs
        key.use(self._setup.key_file)
        # A job of several slices keeps its QEMU at least from one to the next.
        self._keeps = (
            (may_keep or bool(self._route.steps))
            and bool(self._route.interval.replay)
            and self._setup.reports
        )
        self.kept = kept
        if self._job.retry or not self._keeps or (kept and kept.common != self._job.common):
            self.drop_kept()

    def _report_due(self) -> bool:
        """A thousand jobs may share the file system, so each writes no more than it must."""
        every = self._job.report_s
        return every is not None and time.monotonic() - self._reported >= every

    def _report(self, progress: object) -> None:
        if self._report_due() and progress != self._progress:
            self._progress, self._reported = progress, time.monotonic()
            (self._folder / PROGRESS).write_text(f"{time.time()}\n")

    def _start_afresh(self) -> None:
        shutil.rmtree(self._results, ignore_errors=True)
        self._results.mkdir()

    def _launch(
        self,
        description: dict[str, Any],
        start: int,
        plugins: bool,
        replay: bool,
        cwd: Path,
        scratch: Path,
    ) -> Qemu:
        setup = self._setup
        machine = Machine(description, scratch, setup.qemu_args, not setup.backing_dir)
        # An instruction takes 2**shift ns, which should be about what it took when recorded.
        nearest = min(max(round(math.log2(1e3 / self._job.pace.mips)), 0), _SHIFT_MAX)
        shift = machine.icount_shift or nearest
        self._counted_by_pmu = not machine.icount_shift
        args = ["-accel", "tcg", "-display", "none", "-S", "-no-shutdown", "-seed", "1"]
        args += ["-icount", f"shift={shift},rr={'replay' if replay else 'record'}"]
        if plugins and setup.plugins:
            args += ["-d", "plugin", "-D", "plugin.log"]
            args += [arg for plugin in setup.plugins for arg in ("-plugin", plugin.option)]
        args += machine.args("file:serial.log")

        def load(id: int, share_ram: bool) -> Qemu:
            more = options.load_cp(setup.store, id, setup.backing_dir, "scratch", share_ram)
            return Qemu(machine.arch, [*args, *more], cwd=cwd, log=cwd / "qemu.log")

        # The common checkpoint may be damaged, or have other devices, while ours is fine.
        if self._job.common is not None:
            with suppress(LabError), ExitStack() as stack:
                qemu = stack.enter_context(closing(load(self._job.common, share_ram=True)))
                qemu.command("load-cp", self._load_arguments(start))
                stack.pop_all()
                return qemu
        return load(start, share_ram=False)

    def _load_arguments(self, id: int) -> dict[str, object]:
        load = {"id": id, "backing-dir": self._setup.backing_dir, "disks": "scratch"}
        return {**load, "key-secret": key.secret_id()}

    def drop_kept(self) -> None:
        if self.kept:
            self.kept.close()
            self.kept = None

    @contextmanager
    def _vm(self, start: int, plugins: bool, replay: bool) -> Iterator[Qemu]:
        self._start_afresh()
        description = store.info(self._setup.store, start)["machine"]
        launch = functools.partial(self._launch, description, start, plugins, replay)
        if not self._keeps:
            with (
                tempfile.TemporaryDirectory(dir=self._folder) as scratch,
                closing(launch(self._results, Path(scratch))) as qemu,
            ):
                yield qemu
                qemu.quit()
            return
        if not (self.kept and self.kept.go_to(description, start, self._load_arguments(start))):
            self.drop_kept()
            self.kept = Kept(self._folder.parent, description, start, self._job.common, launch)
        try:
            yield self.kept.qemu
        finally:
            if self._job.kind != "probe" and not self._route.steps:
                self.kept.at = self._route.interval.end
                self.kept.hand_over(self._results)

    def _run_to(self, qemu: Qemu, id: int, arguments: dict[str, object]) -> Outcome:
        qemu.command("run-to-cp", {"id": id, **self._setup.selection.arguments, **arguments})
        self.times.setdefault("running", time.time())
        self._runs += 1
        self._report(self._runs)
        reached = self._wait(qemu)
        if reached["end"] == "failed":
            raise LabError(f"On the way to checkpoint {id}, {reached['reason']}")
        return reached

    def _wait(self, qemu: Qemu) -> Outcome:
        while not (event := qemu.event(1.0)) or event["event"] != "CP_REACHED":
            if not event:
                # If QEMU is gone, this command fails and so ends the loop.
                self._report((self._runs, qemu.command("query-cp").get("instructions")))
        reached: Outcome = event["data"]
        return reached

    def _replay(self, qemu: Qemu, interval: Interval) -> Replay:
        run_to: RunTo = functools.partial(self._run_to, qemu)
        return Replay(run_to, interval.replay or [])

    def _limits(self, interval: Interval, reach: _Reach) -> dict[str, object]:
        pace = self._job.pace
        if pace.source == "counter" and interval.instructions:
            return {
                "max-instructions": reach.budgets * interval.instructions,
                "rep-once": self._counted_by_pmu,
                "max-ns": SLACK * interval.ns + reach.extra_ns,
            }
        return {"max-ns": reach.budgets * interval.ns + reach.extra_ns, "mips": pace.mips}

    def _run(self, qemu: Qemu, interval: Interval, reach: _Reach, warm_up: bool) -> Outcome:
        if self._job.kind == "replay":
            report = "restart" if self._keeps and not warm_up else None
            return self._replay(qemu, interval).run("warm" if warm_up else "count", None, report)
        patient = warm_up or self._job.kind == "search"
        arguments = {**self._limits(interval, reach), "patient": patient, "warm-up": warm_up}
        reached = self._run_to(qemu, interval.end, arguments)
        how = {name: reached[name] for name in _ENDING if name in reached}
        return {**how, **counts.of_reached(reached)}

    def _warm_ups(self, plugins: bool) -> list[Interval]:
        warm_ups = self._route.warm_ups if plugins and self._setup.plugins else []
        # QEMU cannot switch replay on midway, so drop warm-ups until all the rest can replay.
        while self._job.kind == "replay" and not all(interval.replay for interval in warm_ups):
            warm_ups = warm_ups[1:]
        return warm_ups

    def _run_once(self, reach: _Reach, plugins: bool = True) -> Outcome:
        replay = self._job.kind == "replay"
        warm_ups, warmed = self._warm_ups(plugins), 0
        with self._vm([*warm_ups, self._route.interval][0].start, plugins, replay) as qemu:
            for interval in warm_ups:
                outcome = self._run(qemu, interval, min(reach, _BUDGET), warm_up=True)
                warmed += outcome["instructions"]
                if replay:
                    continue
                if reach == _UNTIL_INPUT and outcome["input"]:
                    return {**outcome, "end": "bounded"}
                # The warm-up may have drifted from the recording, so load the recorded state.
                qemu.command("load-cp", self._load_arguments(interval.end))
            began = time.monotonic()
            outcome = self._run(qemu, self._route.interval, reach, warm_up=False)
            return {**outcome, "warm-up": warmed, "seconds": time.monotonic() - began}

    def _hand_over(self, key: int) -> None:
        """Gives a slice what has been written since the last."""
        folder = self._results / str(key)
        if self.kept:
            folder.mkdir()
            self.kept.hand_over(folder)
        else:
            alone = self._results.rename(self._folder / "alone")
            self._results.mkdir()
            alone.rename(folder)

    def _slices(self) -> list[Outcome]:
        route, warm_ups = self._route, self._warm_ups(plugins=True)
        outcomes = []
        with self._vm([*warm_ups, route.interval][0].start, plugins=True, replay=True) as qemu:
            warmed = sum(self._run(qemu, each, _BUDGET, True)["instructions"] for each in warm_ups)
            replay = self._replay(qemu, route.interval)
            for outcome in replay.through(route.steps, warmed, self._keeps):
                outcomes.append(outcome)
                if self.kept:
                    self._hand_over(outcome["slice"])
            if replay.partway:
                qemu.command("cancel-run-to-cp")
                self._wait(qemu)
            if self.kept:
                self.kept.at = None if replay.partway else route.interval.end
        if not self.kept:
            self._hand_over(outcomes[0]["slice"])
        return [metrics.add(o, self._results / str(o["slice"])) for o in outcomes]

    def _search(self) -> Outcome:
        """Plugins are slow, so they only run where the end is sure to be found.

        That is so if the guest takes no input, or once a search without them has matched.
        """
        if self._setup.plugins:
            outcome = self._run_once(_UNTIL_INPUT)
            if outcome["end"] == "matched" or not outcome["input"]:
                return outcome
            outcome = self._run_once(_SEARCH, plugins=False)
            if outcome["end"] != "matched":
                return outcome
        return self._run_once(_SEARCH)

    def _exec(self, command: str) -> Outcome:
        self._start_afresh()
        route = self._route
        variables = {
            "QEMU_CP_STORE": self._setup.store,
            "QEMU_CP_FROM": route.interval.start,
            "QEMU_CP_TO": route.interval.end,
            "QEMU_CP_WARMUP_FROM": route.start,
            "QEMU_CP_BACKING_DIR": self._setup.backing_dir or "",
            "QEMU_CP_KEY_FILE": self._setup.key_file or "",
            "QEMU_CP_OUT": self._results,
            "PATH": f"{self._setup.programs}:{os.environ.get('PATH', os.defpath)}",
        }
        self.times["running"] = time.time()
        log = self._results / "exec.log"
        with log.open("w") as output:
            simulator = programs.start(
                command,
                shell=True,
                cwd=self._setup.cwd,
                env=os.environ | {name: str(value) for name, value in variables.items()},
                stdout=output,
                stderr=output,
            )
        while True:
            try:
                status = simulator.wait(1)
                break
            except subprocess.TimeoutExpired:
                if self._report_due():
                    ls = ["ls", "-lR", "--full-time", str(self._results)]
                    self._report(subprocess.run(ls, capture_output=True).stdout)
        if status:
            tail = log.read_text(errors="replace").splitlines()[-3:]
            raise LabError("\n".join([f"The simulator {programs.describe_exit(status)}", *tail]))
        seconds = time.time() - self.times["running"]
        return {"end": "bounded", "instructions": 0, "seconds": seconds}

    def work(self) -> Outcome:
        job = self._job
        self._report("started")
        if job.kind == "probe":
            if self._setup.command:
                store.info(self._setup.store, self._route.start)
                return {"end": "matched", "warming": []}
            with self._vm(self._route.start, plugins=True, replay=self._keeps) as qemu:
                status = qemu.command("query-cp")
                lazy = status["load"]["lazy"]
                return {"end": "matched", "warming": status.get("warming", []), "lazy": lazy}
        if self._route.steps:
            return {"end": "exact", "slices": self._slices()}
        if self._setup.command:
            return metrics.add(self._exec(self._setup.command), self._results, simulator=True)
        outcome = self._search() if job.kind == "search" else self._run_once(_BUDGET)
        return metrics.add(outcome, self._results)


def _do(folder: Path, may_keep: bool, kept: Kept | None) -> Kept | None:
    started = time.time()
    worker = Worker(folder, may_keep, kept)
    try:
        outcome = worker.work()
    except (LabError, OSError) as error:
        worker.drop_kept()
        outcome = {"end": "failed", "error": without_passwords(str(error))}
    times = {"started": started, **worker.times, "ended": time.time()}
    host = os.environ.get("SLURMD_NODENAME", socket.gethostname())
    write_json(folder / OUTCOME, {**outcome, "host": host, **times})
    return worker.kept


def _next_folder(runner: int) -> Path | None:
    """Tells the runner that our job is done, and waits for another."""
    with suppress(ConnectionError):
        os.write(runner, b".")
        if name := os.read(runner, _PATH_MAX):
            folder = Path(os.fsdecode(name))
            with open(folder / LOG, "a") as log:
                os.dup2(log.fileno(), sys.stderr.fileno())
            return folder
    return None


def main() -> None:
    # What QEMU, its plugins and other simulators write reveals the guest's data.
    os.umask(0o077)
    runner = int(sys.argv[2]) if sys.argv[2:] else None
    kept = _do(Path(sys.argv[1]).absolute(), runner is not None, None)
    while kept and runner is not None and (folder := _next_folder(runner)):
        kept = _do(folder, True, kept)
    if kept:
        kept.close()


if __name__ == "__main__":
    main()
