# SPDX-License-Identifier: GPL-2.0-or-later
"""Clones that share RAM, beside lazy loads of the same checkpoint."""

import itertools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from bench import load
from bench.measure import elapsed_ms, reference_guest, target, verify
from rig import disks, tool
from rig.bare import MIB, PAGE, REFERENCE, Bare
from rig.clones import clone_args, footprint_mib, written_mib
from rig.linux import Linux, drive_args, linux_args
from rig.oracle import completed, load_args, start
from rig.vm import VM

CLONES = 5
ROUNDS = 9
LINUX_CLONES = 64
WRITTEN_MIB = REFERENCE.pages * PAGE / MIB
OVERHEAD_MIB = 30


def record(store: Path, accel: str) -> Path:
    with reference_guest(accel=accel) as guest:
        start(guest.vm, store, count=1)
    return store


def memory(accel: str, more: Sequence[str]) -> tuple[float, float]:
    """MiB for the first VM, and the most for any further one, once each has rewritten its pages."""
    totals = [0.0]
    with ExitStack() as stack:
        vms = []
        for _ in range(CLONES):
            vms.append(vm := stack.enter_context(VM([*REFERENCE.args(accel), *more])))
            verify(Bare(vm))
            while vm.qmp("query-cp")["load"]["pending"]:
                time.sleep(0.01)
            vm.qmp("stop")
            totals.append(footprint_mib(vms))
    first, *further = (after - before for before, after in itertools.pairwise(totals))
    return first, max(further)


def timed(store: Path, accel: str, writes: int, share: bool) -> load.Times:
    load.prepare_host(store, cold=False)
    with VM([*REFERENCE.args(accel), "-S"]) as vm:
        restore = partial(vm.qmp, "load-cp", store=str(store), share_ram=share)
        return load.watch(vm, restore, writes, REFERENCE)


def timed_beside_another(store: Path, accel: str, writes: int) -> load.Times:
    with VM([*REFERENCE.args(accel), *clone_args(store)]) as other:
        verify(Bare(other))
        other.qmp("stop")
        return timed(store, accel, writes, share=True)


def first_checkpoint_ms(store: Path, accel: str, more: Sequence[str]) -> tuple[float, float]:
    """The first checkpoint of a loaded VM that has rewritten its pages, and the next."""
    with VM([*REFERENCE.args(accel), *more]) as vm:

        def after_work(command: str, **args: object) -> float:
            vm.qmp("cont")
            verify(Bare(vm))
            vm.qmp("stop")
            load.prepare_memory()
            return elapsed_ms(lambda: (vm.qmp(command, **args), completed(vm)))

        times = after_work("start-cp", store=str(store), interval=0), after_work("take-cp")
    # Or the next VM would find its pages in the store already.
    tool.run("prune", store, "--keep", 0)
    return times


def reference(folder: Path, accel: str) -> list[bool]:
    name, store = accel.upper(), record(folder / f"{accel}.cp", accel)
    writes = load.writes_at(store, 0)
    ways = {
        "lazy": partial(timed, store, accel, writes, share=False),
        "the first clone": partial(timed, store, accel, writes, share=True),
        "a further clone": partial(timed_beside_another, store, accel, writes),
    }
    times = load.table(f"The reference guest under {name}", ways, ROUNDS)

    loads = {"lazy": load_args(store, 0), "clones": clone_args(store)}
    print(load.ROW.format(f"Memory, MiB; it writes {WRITTEN_MIB:.0f}", "first", "further"))
    sizes = {way: memory(accel, more) for way, more in loads.items()}
    for way, each in sizes.items():
        print(load.ROW.format(f"  {way}", *(f"{mib:.0f}" for mib in each)))

    print(load.ROW.format("Checkpoints after the load, ms", "first", "second"))
    takes = {way: partial(first_checkpoint_ms, store, accel, more) for way, more in loads.items()}
    taken = {}
    for way, samples in load.take_turns(takes, load.ROUNDS).items():
        taken[way] = [median(column) for column in zip(*samples, strict=True)]
        print(load.ROW.format(f"  {way}", *(f"{ms:.0f}" for ms in taken[way])))

    allowed = OVERHEAD_MIB + WRITTEN_MIB
    lag = times["a further clone"].rewritten / times["lazy"].rewritten
    first, second = taken["clones"]
    return [
        target(f"{name}: a further clone / (30 MiB + written)", sizes["clones"][1] / allowed, 1),
        target(f"{name}: through its pages, clone / lazy load", lag, 1),
        target(f"{name}: a clone's first checkpoint / its second", first / second, 1.5),
    ]


def linux(folder: Path) -> bool:
    store, image = folder / "linux.cp", disks.create(folder / "linux.qcow2")
    args = [*linux_args(ram=1024, nic=None), *drive_args(image), "-device", "vmgenid"]
    with VM(args) as vm:
        Linux(vm).wait_boot()
        start(vm, store, count=1)

    def draw(vm: VM) -> str:
        write = "dd if=/dev/urandom bs=4k count=1 of=/tmp/n && dd if=/tmp/n of=/dev/vda conv=fsync"
        return Linux(vm).run(f"{{ {write}; }} 2>/dev/null && md5sum </tmp/n", 600)

    def read_back(vm: VM) -> str:
        return Linux(vm).run("dd if=/dev/vda bs=4k count=1 iflag=direct 2>/dev/null | md5sum", 600)

    with ExitStack() as stack, ThreadPoolExecutor(LINUX_CLONES) as pool:
        began = time.monotonic()
        vms = [stack.enter_context(VM([*args, *clone_args(store)])) for _ in range(LINUX_CLONES)]
        drawn = list(pool.map(draw, vms))
        seconds = time.monotonic() - began
        wrong = sum(a != b for a, b in zip(drawn, pool.map(read_back, vms), strict=True))
        mib = footprint_mib(vms)
        written = written_mib(vms[-1])
        vms.pop().close()
        last = mib - footprint_mib(vms)
    print(f"{LINUX_CLONES} clones of Linux under TCG: done after {seconds:.1f} s, in {mib:.0f} MiB")
    print(f"The last takes {last:.0f} MiB, of which {written:.0f} are pages that it has written")
    return all(
        [
            target(
                "Linux: a further clone / (30 MiB + written)", last / (OVERHEAD_MIB + written), 1
            ),
            target(
                "Linux clones that drew another's random numbers", len(drawn) - len(set(drawn)), 0
            ),
            target("Linux clones that did not read back their write", wrong, 0),
        ]
    )


def bench(folder: Path) -> bool:
    return all([*reference(folder, "kvm"), *reference(folder, "tcg"), linux(folder)])
