# SPDX-License-Identifier: GPL-2.0-or-later
"""The throughput that a guest loses, and the shortest interval."""

import shutil
import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

from bench.measure import event_time, percentile, reference_guest, target
from bench.plots import plot
from rig import tool
from rig.bare import REFERENCE, Bare, Workload
from rig.oracle import completed, history, start

SMALL = replace(REFERENCE, pages=500)
ROUNDS = 9
PLAIN_S = 0.4
SETTLING = 3
SHORTEST_MS = 10
ROW = "{:<26}{:>8}{:>18}{:>13}{:>10}"


@dataclass
class Case:
    name: str
    interval: int | None = None  # None is no checkpointing; 0 only has the log on
    max_pause: float = 2
    losses: list[float] = field(default_factory=list)
    achieved_ms: list[float] = field(default_factory=list)

    @property
    def loss(self) -> float:
        return median(self.losses)

    @property
    def seconds(self) -> float:
        """A checkpoint falls due as the VM resumes, so stop just short of the next."""
        return max(1000, self.interval or 0) / 1000 - 0.01


def throughput(guest: Bare, seconds: float) -> float:
    """Let a stopped guest run for that long.  Return its writes a second."""
    vm, before = guest.vm, guest.mailbox().writes
    vm.qmp("cont")
    time.sleep(seconds)
    vm.qmp("stop")
    ran = event_time(vm.events("STOP")[-1]) - event_time(vm.events("RESUME")[-1])
    return float((guest.mailbox().writes - before) / ran)


def prepare(stack: ExitStack, workload: Workload, case: Case, store: Path) -> Bare:
    guest = stack.enter_context(reference_guest(workload=workload))
    stack.callback(guest.vm.qmp, "cont")
    if case.interval is not None:
        start(guest.vm, store, case.interval, max_pause=case.max_pause)
        stack.callback(guest.vm.qmp, "stop-cp")
        if case.interval:
            completed(guest.vm, id=SETTLING)
        guest.wait_rounds()
    guest.vm.qmp("stop")
    return guest


def compare(workload: Workload, cases: list[Case], folder: Path) -> None:
    """Each case has a VM.  They take turns, with a plain one before and after each."""
    stores = folder / "stores"
    stores.mkdir()
    with ExitStack() as stack:
        plain = prepare(stack, workload, Case(""), stores)
        guests = [prepare(stack, workload, c, stores / str(i)) for i, c in enumerate(cases)]
        after = throughput(plain, PLAIN_S)
        for _ in range(ROUNDS):
            for case, guest in zip(cases, guests, strict=True):
                seen = len(history(guest.vm))
                own = throughput(guest, case.seconds)
                time.sleep(0.2)  # for its writer
                before, after = after, throughput(plain, PLAIN_S)
                case.losses.append(100 - 200 * own / (before + after))
                if taken := len(history(guest.vm)) - seen:
                    case.achieved_ms.append((case.seconds + 0.01) * 1000 / taken)

        print(ROW.format(f"{workload.pages} pages", "lost %", "quartiles", "every ms", "pause ms"))
        for case, guest in zip(cases, guests, strict=True):
            spread = f"{percentile(case.losses, 25):.1f} to {percentile(case.losses, 75):.1f}"
            pauses = [info["pause-us"] / 1000 for info in history(guest.vm)[SETTLING:]]
            rest = (f"{median(v):.1f}" if v else "-" for v in (case.achieved_ms, pauses))
            print(ROW.format(case.name, f"{case.loss:.1f}", spread, *rest), flush=True)
    print()
    shutil.rmtree(stores)


def shortest_interval(store: Path) -> float:
    """The mean over a minute.  Each checkpoint is durable before the next begins."""
    with reference_guest(workload=SMALL) as guest:
        start(guest.vm, store, SHORTEST_MS)
        time.sleep(61)
        guest.vm.qmp("stop-cp")
    rows = tool.query("stats", store)[SETTLING:-1]
    ms = [row["interval-us"] / 1000 for row in rows]
    print(
        f"Every {SHORTEST_MS} ms: {len(ms)} checkpoints of "
        f"{median(row['dirty-pages'] for row in rows):.0f} pages in {sum(ms) / 1000:.1f} s; "
        f"p99 of the interval {percentile(ms, 99):.1f} ms; durable after "
        f"{median(row['write-us'] for row in rows) / 1000:.1f} ms\n"
    )
    return float(sum(ms) / len(ms))


def bench(folder: Path) -> bool:
    def baselines() -> list[Case]:
        return [Case("nothing (control)"), Case("KVM's log alone", 0)]

    large = {ms: Case(f"every {ms} ms", ms) for ms in (50, 200, 500, 2000)}
    small = {ms: Case(f"every {ms} ms", ms) for ms in (10, 50, 200)}
    patient = Case("2000 ms, max-pause=20", 2000, 20)
    compare(REFERENCE, [*baselines(), *large.values(), patient], folder)
    compare(SMALL, [*baselines(), *small.values()], folder)
    shortest = shortest_interval(folder / "run.cp")

    curves = {
        f"{workload.pages:,} pages": {ms: case.loss for ms, case in cases.items()}
        for workload, cases in ((REFERENCE, large), (SMALL, small))
    }
    plot("slowdown", curves, "Interval asked for, ms", "Throughput lost, %", log="x")
    return all(
        [
            target("Reference every 2 s: % lost", large[2000].loss, 18),
            target("The same with max-pause=20: % lost", patient.loss, 10),
            target("500 pages every 50 ms: % lost", small[50].loss, 7),
            target("Reference every 50 ms: % lost", large[50].loss, 50),
            target("Reference every 50 ms: ms achieved", median(large[50].achieved_ms), 250),
            target("500 pages every 10 ms: achieved / asked", shortest / SHORTEST_MS, 1.02),
        ]
    )
