# SPDX-License-Identifier: GPL-2.0-or-later
"""The throughput that a guest loses, and the pause that it has for that."""

import shutil
import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

from bench.measure import CHURNING, event_time, memcpy_ms, percentile, reference_guest, target
from bench.plots import plot
from rig.bare import REFERENCE, Bare, Workload
from rig.oracle import completed, history, start

SMALL = replace(REFERENCE, pages=500)
ROUNDS = 9
PLAIN_S = 0.4
SETTLING = 3
INTERVALS_MS = 50, 200, 500, 2000
MAX_PAUSE_MS = 2
ROW = "{:<26}{:>8}{:>18}{:>13}{:>10}{:>8}{:>8}"


@dataclass
class Case:
    name: str
    interval: int | None = None  # None is no checkpointing; 0 only has the log on
    options: dict[str, float] = field(default_factory=dict)
    losses: list[float] = field(default_factory=list)
    achieved_ms: list[float] = field(default_factory=list)
    pauses_ms: list[float] = field(default_factory=list)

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
        start(guest.vm, store, case.interval, **case.options)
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
                time.sleep(0.3)  # for its writer
                before, after = after, throughput(plain, PLAIN_S)
                case.losses.append(100 - 200 * own / (before + after))
                if taken := history(guest.vm)[seen:]:
                    case.achieved_ms.append((case.seconds + 0.01) * 1000 / len(taken))
                    case.pauses_ms += [info["pause-us"] / 1000 for info in taken]

    shutil.rmtree(stores)

    titles = "lost %", "quartiles", "every ms", "pause ms", "p90", "most"
    print(ROW.format(f"{workload.pages} pages", *titles))
    for case in cases:
        spread = f"{percentile(case.losses, 25):.1f} to {percentile(case.losses, 75):.1f}"
        columns = (case.achieved_ms, 50), *((case.pauses_ms, at) for at in (50, 90, 100))
        rest = (f"{percentile(values, at):.1f}" if values else "-" for values, at in columns)
        print(ROW.format(case.name, f"{case.loss:.1f}", spread, *rest))
    print(flush=True)


def bench(folder: Path) -> bool:
    log = Case("KVM's log alone", 0)
    default = {ms: Case(f"every {ms} ms", ms) for ms in INTERVALS_MS}
    limited = {
        ms: Case(f"{ms} ms, max-pause={MAX_PAUSE_MS}", ms, {"max_pause": MAX_PAUSE_MS})
        for ms in INTERVALS_MS
    }
    small = {ms: Case(f"every {ms} ms", ms) for ms in (10, 50, 200)}
    compare(
        CHURNING, [Case("nothing (control)"), log, *default.values(), *limited.values()], folder
    )
    compare(SMALL, [Case("nothing (control)"), Case(log.name, 0), *small.values()], folder)
    memcpy = memcpy_ms(folder)
    print(f"memcpy of {CHURNING.pages} pages: {memcpy:.1f} ms\n")

    curves = {
        name: {ms: case.loss for ms, case in cases.items()}
        for name, cases in (
            (f"{CHURNING.pages:,} pages", default),
            (f"The same with max-pause={MAX_PAUSE_MS}", limited),
            (f"{SMALL.pages} pages", small),
        )
    }
    plot("slowdown", curves, "Interval asked for, ms", "Throughput lost, %", log="x")

    verdicts = []
    for ms, case in default.items():
        pause, kept = median(case.pauses_ms), percentile(limited[ms].pauses_ms, 90)
        verdicts += [
            target(f"Every {ms} ms: points lost beyond the log's", case.loss - log.loss, 10),
            target(f"Every {ms} ms: pause / memcpy", pause / memcpy, 1),
            target(f"Every {ms} ms: p90 of the pause / max-pause", kept / MAX_PAUSE_MS, 1),
        ]
    return all(
        [
            *verdicts,
            target("Every 2000 ms with max-pause: % lost", limited[2000].loss, 18),
            target("Every 50 ms: ms achieved", median(default[50].achieved_ms), 250),
            target("500 pages every 50 ms: % lost", small[50].loss, 7),
        ]
    )
