# SPDX-License-Identifier: GPL-2.0-or-later
"""Groups: pauses and their spread, a link's throughput, shared pages, and the guests' clocks."""

import shutil
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from bench import group_clocks
from bench.measure import elapsed_ms, target
from rig import disks, group, lab, network, oracle, tool
from rig.bare import REFERENCE, Bare, Workload
from rig.linux import Linux
from rig.vm import VM
from rig.wait import wait_until

COUNT = 30
SETTLING = 3
INTERVAL_MS = 1000
STREAM_MIB = 128


def settled(store: Path, count: int = COUNT) -> list[Any]:
    time.sleep(count * INTERVAL_MS / 1000)
    first = SETTLING + 1
    wait_until(lambda: len(tool.ids(store)) >= first + count, "the checkpoints", 300, 1)
    return list(tool.query("list", store)[first : first + count])


def pauses(folder: Path, name: str, args: group.Args, names: str, bare: bool) -> bool:
    """The VM alone has the same NIC, and aims for as short a pause as members do."""

    def ready(vm: VM) -> None:
        if bare:
            Bare(vm).wait_rounds()
        else:
            Linux(vm).wait_boot()

    store = folder / "run.cp"
    with VM([*args, *group.link_args(0)]) as vm:
        ready(vm)
        oracle.start(vm, store, INTERVAL_MS, max_pause=2)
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
        # A Unix socket, as for a link on one host.
        where = f"stream,addr.type=unix,addr.abstract=on,addr.path={group.new_address()['path']}"
        plain = network.boot(pair([f"{where},server=on", f"{where},server=off"]))
        group.wire(linked := pair(["cp-link"] * 2))
        ours = network.boot(linked)
        rates = [(stream(*plain), stream(*ours)) for _ in range(7)]
    theirs, mine = map(median, zip(*rates, strict=True))
    print(f"TCP: {theirs:.1f} MiB/s over -netdev stream, {mine:.1f} over a link")
    return target("Throughput: stream link / ours", theirs / mine, 1 / 0.8)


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


def bench(folder: Path) -> bool:
    busy: Workload = replace(REFERENCE, ram_mib=512, mib=256)
    return all(
        [
            pauses(folder, "2 busy guests", busy.args(lab.best_accel()), "ab", True),
            pauses(folder, "4 idle Linux guests", network.member_args(), "abcd", False),
            throughput(),
            space(folder),
            group_clocks.sleeps(folder),
            group_clocks.tsc_steps(folder),
        ]
    )
