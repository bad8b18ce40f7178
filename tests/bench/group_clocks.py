# SPDX-License-Identifier: GPL-2.0-or-later
"""What a member's clocks show of a checkpoint, and of a minute in the store."""

import shutil
import time
from bisect import bisect
from pathlib import Path
from statistics import median

from bench.measure import longest_gaps, percentile, target
from bench.pause import IDLE
from rig import group, network, tool
from rig.bare import Bare
from rig.host import kvm_boots_linux
from rig.linux import Linux

ROUNDS = 5
SLEEP_S = 20
WATCH_S = 20
STORED_S = 60
LOADS = 10
INTERVAL_MS = 100


class Run:
    """By how many ms each sleep exceeds the usual one, on the clock that says most."""

    def __init__(self, sleeps: list[network.Sleep]) -> None:
        if min(min(sleep.steps) for sleep in sleeps) <= 0:
            raise RuntimeError("A clock has stepped back")
        self._starts = [sleep.began for sleep in sleeps]
        usual = median(sleep.monotonic for sleep in sleeps)
        self.excess = [max(sleep.steps) - usual for sleep in sleeps]

    def at(self, instants: list[float]) -> list[float]:
        first, last = self._starts[0], self._starts[-1]
        return [self.excess[bisect(self._starts, at) - 1] for at in instants if first < at < last]


def instants(store: Path) -> dict[int, float]:
    return {row["id"]: row["members"][0]["guest-ns"] / 1e6 for row in tool.query("list", store)}


def sleeps(folder: Path) -> bool:
    """Under TCG, a Linux guest that sleeps 10 ms in a loop."""
    store, topology = folder / "clocks.cp", (folder, {"a": network.member_args()}, "")

    def run(seconds: int, interval_ms: int) -> Run:
        shutil.rmtree(store, ignore_errors=True)
        with group.started(*topology, "run", store, "--interval", interval_ms) as running:
            guest = Linux(running.vms["a"])
            guest.wait_boot()
            network.start_clocks(guest, seconds)
            result = Run(network.sleeps(guest.vm))
            running.stop()
        return result

    def load(id: int) -> Run:
        with group.started(*topology, "load", store, id, "--interval", 0) as running:
            return Run(network.sleeps(running.vms["a"]))

    control, live, paused = [], [], []
    # In turn, since the host's noise comes and goes.
    for _ in range(ROUNDS):
        control += run(SLEEP_S, 0).excess
        checkpointed = run(SLEEP_S, INTERVAL_MS)
        live += checkpointed.excess
        paused += checkpointed.at(list(instants(store).values()))

    short = run(3, INTERVAL_MS)
    midway = [(id, at) for id, at in instants(store).items() if short.at([at])][::2][:LOADS]
    time.sleep(STORED_S)
    stored = [excess for id, at in midway for excess in load(id).at([at])]

    print("A sleep exceeds the usual one by so many ms, at p50, p99 and most:")
    for name, values in {
        "Control": control,
        f"A checkpoint every {INTERVAL_MS} ms": live,
        "  those with a checkpoint": paused,
        f"Those with {STORED_S} s in the store": stored,
    }.items():
        figures = "".join(f"{percentile(values, p):8.3f}" for p in (50, 99, 100))
        print(f"  {name:<32}{len(values):6} sleeps{figures}")
    jitter, most = percentile(control, 99), max(control)
    return all(
        [
            target("Step at a checkpoint / control's, p99", percentile(paused, 99) / jitter, 1),
            target("Step at a checkpoint / control's, longest", max(paused) / most, 1),
            target("Longest step across the store / control's p99", max(stored) / jitter, 1),
        ]
    )


def tsc_steps(folder: Path) -> bool:
    """Under KVM, a guest that reads its TSC every 50 µs."""
    if not kvm_boots_linux():
        print("KVM's clocks: skipped, since software KVM gives a guest the host's TSC")
        return True
    store, topology = folder / "tsc.cp", (folder, {"a": IDLE.args()}, "")
    longest = []
    for interval in 0, 200:
        shutil.rmtree(store, ignore_errors=True)
        with group.started(*topology, "run", store, "--interval", interval) as running:
            guest = Bare(running.vms["a"])
            guest.wait_rounds()
            time.sleep(3)
            times = [time.time() + n / 5 for n in range(WATCH_S * 5 + 1)]
            time.sleep(WATCH_S + 0.1)
            longest.append(median(longest_gaps(guest, times)))
            guest.vm.qmp("stop")
            stopped_at = guest.mailbox().cpus[0].tsc
            running.stop()
    time.sleep(STORED_S)
    with group.started(*topology, "load", store, "--interval", 0) as running:
        guest = Bare(running.vms["a"])
        if guest.wait_rounds(1000).tsc_backwards:
            raise RuntimeError("The TSC has stepped back")
        across = guest.gaps(since=stopped_at)[0].us / 1000
    print(f"KVM: the longest step in 200 ms is {longest[0]:.3f} ms, and {longest[1]:.3f} with a")
    print(f"checkpoint; that across {STORED_S} s in the store is {across:.3f} ms")
    return target("KVM: longest step with a checkpoint / control's", longest[1] / longest[0], 1)
