# SPDX-License-Identifier: GPL-2.0-or-later
"""Groups: pauses and their spread, a link's throughput, shared pages, and the guests' clocks."""

import shutil
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from bench.measure import elapsed_ms, percentile, target
from bench.pause import IDLE, longest_gaps
from rig import disks, group, lab, network, oracle, tool
from rig.bare import REFERENCE, Bare, Workload
from rig.host import free_port, kvm_boots_linux
from rig.linux import Linux
from rig.vm import VM
from rig.wait import wait_until

COUNT = 30
SETTLING = 3
INTERVAL_MS = 1000
STREAM_MIB = 128
SLEEP_S = 20
STORED_S = 60


def settled(store: Path, count: int = COUNT) -> list[Any]:
    time.sleep(count * INTERVAL_MS / 1000)
    first = SETTLING + 1
    wait_until(lambda: len(tool.ids(store)) >= first + count, "the checkpoints", 300, 1)
    return list(tool.query("list", store)[first : first + count])


def pauses(folder: Path, name: str, args: group.Args, names: str, bare: bool) -> bool:
    """The VM alone has the same NIC."""

    def ready(vm: VM) -> None:
        if bare:
            Bare(vm).wait_rounds()
        else:
            Linux(vm).wait_boot()

    store = folder / "run.cp"
    with VM([*args, *group.link_args(0)]) as vm:
        ready(vm)
        oracle.start(vm, store, INTERVAL_MS)
        alone = median(row["pause-us"] for row in settled(store)) / 1000
    shutil.rmtree(store)

    topology = folder, dict.fromkeys(names, args), group.link(names)
    with group.started(*topology, "run", store, "--interval", INTERVAL_MS) as running:
        for vm in running.vms.values():
            ready(vm)
        before = len(tool.ids(store))
        rows = [row["members"] for row in settled(store, before + COUNT)[before:]]
    shutil.rmtree(store)

    each = [median(part["pause-us"] for part in own) / 1000 for own in zip(*rows, strict=True)]
    instants = [[part["time-us"] / 1000 for part in row] for row in rows]
    spreads = [max(row) - min(row) for row in instants]
    print(f"{name}: pause alone {alone:.2f} ms; as members {', '.join(f'{ms:.2f}' for ms in each)}")
    print(f"  spread {median(spreads):.2f} ms, at worst {max(spreads):.2f}")
    return all(
        [
            target(f"{name}: longest member's pause / alone", max(each) / alone, 1.5),
            target(f"{name}: spread of the instants, ms", median(spreads), 1),
        ]
    )


def throughput() -> bool:
    """TCP between Linux guests, the two kinds of link in turn."""

    def pair(netdevs: list[str]) -> list[VM]:
        vms = []
        for index, netdev in enumerate(netdevs):
            args = [word.replace("cp-link", netdev) for word in group.link_args(index)]
            vms.append(stack.enter_context(VM([*network.member_args(), *args])))
        return vms

    def stream(sender: Linux, receiver: Linux) -> float:
        receiver.start("nc -l -p 7000 -e dd of=/dev/null bs=64k")
        receiver.run("until grep -q ':1B58 0*:0000' /proc/net/tcp; do sleep 0.1; done")
        command = f"nc {network.address(1)} 7000 -e dd if=/dev/zero bs=1M count={STREAM_MIB}"
        return STREAM_MIB * 1000 / elapsed_ms(lambda: sender.run(command, 600))

    with ExitStack() as stack:
        where = f"127.0.0.1:{free_port()}"
        plain = network.boot(pair([f"socket,listen={where}", f"socket,connect={where}"]))
        group.wire(linked := pair(["cp-link"] * 2))
        ours = network.boot(linked)
        rates = [(stream(*plain), stream(*ours)) for _ in range(7)]
    theirs, mine = map(median, zip(*rates, strict=True))
    print(f"TCP: {theirs:.1f} MiB/s over -netdev socket, {mine:.1f} over a link")
    return target("Throughput: socket link / ours", theirs / mine, 1 / 0.8)


def space(folder: Path) -> bool:
    """Of Linux guests that have booted each by itself."""
    sizes = []
    for count in 1, 4:
        store = folder / f"{count}.cp"
        with ExitStack() as stack:
            vms = [
                stack.enter_context(VM([*network.member_args(), *group.link_args(index)]))
                for index in range(count)
            ]
            group.wire(vms)
            network.boot(vms)
            for index, vm in enumerate(vms):
                vm.qmp("start-cp", store=str(store), member=str(index))
            group.checkpoint(vms)
        sizes.append(disks.usage(store) / 2**20)
    print(f"The first checkpoint: {sizes[0]:.1f} MiB for one guest, {sizes[1]:.1f} for four")
    return target("Space of four like guests / one", sizes[1] / sizes[0], 1.5)


def clocks(folder: Path) -> bool:
    """Under TCG, a Linux guest that sleeps 10 ms in a loop."""

    def show(name: str, sleeps: list[network.Sleep]) -> float:
        steps = list(zip(*(sleep.steps for sleep in sleeps), strict=True))
        usual = median(steps[0])
        off = [step - usual for clock in steps for step in clock]
        if min(map(min, steps)) <= 0:
            raise RuntimeError("A clock has stepped back")
        figures = (percentile(off, 99), percentile(off, 99.9), max(off))
        print(f"{name}: a sleep takes {usual:.3f} ms; longer by, at p99, p99.9 and most: ", end="")
        print(", ".join(f"{ms:.3f}" for ms in figures))
        return max(off)

    store, topology = folder / "clocks.cp", (folder, {"a": network.member_args()}, "")
    worst = {}
    for name, interval in ("Control", 0), ("Checkpoints every 200 ms", 200):
        with group.started(*topology, "run", store, "--interval", interval) as running:
            guest = Linux(running.vms["a"])
            guest.wait_boot()
            network.start_clocks(guest, SLEEP_S)
            worst[name] = show(name, network.sleeps(guest.vm))
        shutil.rmtree(store)

    with group.started(*topology, "run", store, "--interval", 0) as running:
        guest = Linux(running.vms["a"])
        guest.wait_boot()
        network.start_clocks(guest, SLEEP_S)
        time.sleep(SLEEP_S / 2)
        running.stop()
    time.sleep(STORED_S)
    with group.started(*topology, "load", store, "--interval", 0) as running:
        name = f"{STORED_S} s in the store"
        worst[name] = show(name, network.sleeps(running.vms["a"]))
    control = worst.pop("Control")
    return all([target(f"{k}: longest step / control's", v / control, 1) for k, v in worst.items()])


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
            times = [time.time() + n / 5 for n in range(SLEEP_S * 5 + 1)]
            time.sleep(SLEEP_S + 0.1)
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


def bench(folder: Path) -> bool:
    busy: Workload = replace(REFERENCE, ram_mib=512, mib=256)
    return all(
        [
            pauses(folder, "2 busy guests", busy.args(lab.best_accel()), "ab", True),
            pauses(folder, "4 idle Linux guests", network.member_args(), "abcd", False),
            throughput(),
            space(folder),
            clocks(folder),
            tsc_steps(folder),
        ]
    )
