# SPDX-License-Identifier: GPL-2.0-or-later
"""Loading a guest in a new process, beside mapped-ram and loadvm."""

import mmap
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple, TypeVar

from bench import stock
from bench.measure import elapsed_ms, reference_guest, target, verify
from bench.plots import plot
from rig.bare import MIB, PAGE, REFERENCE, Bare, Workload
from rig.deny import denying
from rig.linux import Linux, linux_args
from rig.oracle import completed, load_args, start
from rig.paths import BUILD
from rig.vm import VM

POSITIONS = (0, 1, 25, 50, 75, 100)
INTERVAL_MS = 300
ROUNDS = 5
FEW_ROUNDS = 3
# For mapped-ram; 0 is without multifd.  Its main thread spins while the channels read, so far more
# channels than cores can be the fastest.
CHANNELS = (0, 4, 64)
NOISE = replace(REFERENCE, pages=REFERENCE.mib * MIB // PAGE, noise=True, work_us=0)
EAGER = denying("userfaultfd")
ROW = "{:<52}{:>12}{:>12}"

Args = Sequence[str | Path]
Key = TypeVar("Key")
Value = TypeVar("Value")


class Times(NamedTuple):
    """Milliseconds from the command until the guest has written one page, and all."""

    runs: float
    rewritten: float


def writes_at(store: Path, id: int, workload: Workload = REFERENCE) -> int:
    with VM([*workload.args(), "-S", *load_args(store, id)]) as vm:
        return Bare(vm).mailbox().writes


def prepare_host(source: Path, cold: bool) -> None:
    """Put the file or store into the page cache, or out of it, and have free memory ready."""
    for path in filter(Path.is_file, [source, *source.rglob("*")]):
        with path.open("rb") as file, open(os.devnull, "wb") as null:
            os.fsync(file.fileno())
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            else:
                os.sendfile(null.fileno(), file.fileno(), 0, path.stat().st_size)
    prepare_memory()


def prepare_memory() -> None:
    """A host that is itself a VM may have given its free memory away, and gets it back slowly."""
    with mmap.mmap(-1, 2 * REFERENCE.mib * MIB, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        for at in range(0, len(memory), 2 * MIB):
            memory[at] = 1


def watch(vm: VM, restore: Callable[[], object], writes: int, workload: Workload) -> Times:
    guest = Bare(vm)

    def ms_until(more: int) -> float:
        # Each look takes a core from the load, so look only when the guest could be there.
        while (left := writes + more - guest.mailbox().writes) > 0:
            if time.monotonic() > started + 60:
                raise TimeoutError("The guest has not gone through its pages")
            time.sleep(max(0.0005, left * workload.work_us / 2e6))
        return (time.monotonic() - started) * 1000

    started = time.monotonic()
    restore()
    vm.qmp("cont")
    times = Times(ms_until(1), ms_until(workload.pages))
    verify(guest)
    return times


def load(
    store: Path,
    id: int,
    writes: int,
    wrapper: Sequence[str],
    cold: bool = False,
    workload: Workload = REFERENCE,
) -> Times:
    prepare_host(store, cold)
    with VM([*workload.args(), "-S"], wrapper=wrapper) as vm:
        return watch(vm, partial(vm.qmp, "load-cp", store=str(store), id=id), writes, workload)


def use_mapped_ram(vm: VM, channels: int, direct: bool = False) -> None:
    names = ["events", "mapped-ram", *(["multifd"] if channels else [])]
    vm.qmp(
        "migrate-set-capabilities", capabilities=[{"capability": n, "state": True} for n in names]
    )
    vm.qmp(
        "migrate-set-parameters",
        max_bandwidth=1 << 40,
        multifd_channels=channels or 1,
        direct_io=direct,
    )


def migrate(vm: VM, command: str, file: Path) -> None:
    vm.qmp(command, uri=f"file:{file}")
    vm.wait_event("MIGRATION", status="completed")


def as_mapped_ram(args: Args, store: Path, id: int) -> Path:
    """The same state, as a file beside the store."""
    file = store.with_suffix(".mapped")
    with VM([*args, "-S", *load_args(store, id)]) as vm:
        use_mapped_ram(vm, 0)
        migrate(vm, "migrate", file)
    return file


def load_mapped_ram(
    file: Path,
    writes: int,
    channels: int,
    direct: bool = False,
    cold: bool = False,
    workload: Workload = REFERENCE,
) -> Times:
    prepare_host(file, cold)
    with VM([*workload.args(), "-S", "-incoming", "defer"]) as vm:
        use_mapped_ram(vm, channels, direct)
        return watch(vm, partial(migrate, vm, "migrate-incoming", file), writes, workload)


def take_turns(ways: Mapping[Key, Callable[[], Value]], rounds: int) -> dict[Key, list[Value]]:
    turns = [{key: way() for key, way in ways.items()} for _ in range(rounds)]
    return {key: [turn[key] for turn in turns] for key in ways}


def table(title: str, ways: Mapping[str, Callable[[], Times]], rounds: int) -> dict[str, Times]:
    print(ROW.format(f"{title}, ms", "one page", "all pages"))
    medians = {}
    for name, samples in take_turns(ways, rounds).items():
        medians[name] = Times(*map(median, zip(*samples, strict=True)))
        print(ROW.format(f"  {name}", *(f"{ms:.1f}" for ms in medians[name])))
    return medians


def best_mapped_ram(times: Mapping[str, Times]) -> float:
    return min(each.runs for name, each in times.items() if name.startswith("mapped-ram"))


def record(store: Path, count: int) -> Path:
    with reference_guest() as guest:
        start(guest.vm, store, INTERVAL_MS, count=count)
        if count > 1:
            completed(guest.vm, id=count - 1)
    return store


def mislead(lone: Path, store: Path) -> Path:
    """Give a copy of `lone` two more checkpoints, whose changes are not the working set."""
    shutil.copytree(lone, store)
    numbers = REFERENCE.base // PAGE, REFERENCE.pages, 2, REFERENCE.pages
    program = BUILD / "out/cp/tests/bench/age-store"
    subprocess.check_output([str(program), str(store), "ram/pc.ram", *map(str, numbers)])
    return store


def warm(run: Path, file: Path, loadvm: float) -> list[bool]:
    lone = record(run.with_name("lone.cp"), 1)
    odd = {
        "the only checkpoint": (lone, 0),
        "misleading neighbours": (mislead(lone, run.with_name("misleading.cp")), 1),
    }
    usual = {f"checkpoint {id}": (run, id) for id in POSITIONS}
    last = writes_at(run, POSITIONS[-1])
    ways = {f"mapped-ram, {n} channels": partial(load_mapped_ram, file, last, n) for n in CHANNELS}
    for name, (store, id) in (usual | odd).items():
        writes = writes_at(store, id)
        ways[f"eager, {name}"] = partial(load, store, id, writes, EAGER)
        ways[f"lazy, {name}"] = partial(load, store, id, writes, [])
    times = table("The reference guest", ways, ROUNDS)

    curves = {
        f"{kind}: {until}": {id: times[f"{kind}, checkpoint {id}"][i] for id in POSITIONS}
        for kind in ("lazy", "eager")
        for i, until in enumerate(Times._fields)
    }
    curves["mapped-ram: runs"] = dict.fromkeys(POSITIONS, best_mapped_ram(times))
    curves["loadvm"] = dict.fromkeys(POSITIONS, loadvm)
    plot("load", curves, "Checkpoint", "ms", log="y")
    worst = {name: max(curve.values()) for name, curve in curves.items()}

    def lag(name: str) -> float:
        return times[f"lazy, {name}"].rewritten / times[f"eager, {name}"].rewritten

    return [
        target("Load until the guest runs / loadvm", worst["lazy: runs"] / loadvm, 1 / 30),
        target("Until it has rewritten its pages / loadvm", worst["lazy: rewritten"] / loadvm, 0.5),
        target("The same without userfaultfd / loadvm", worst["eager: rewritten"] / loadvm, 0.5),
        target("Lazy / eager, until it has rewritten them", median(map(lag, usual)), 1),
        *(target(f"The same, {name}", lag(name), 1) for name in odd),
        target("Slowest eager load / mapped-ram", worst["eager: runs"] / best_mapped_ram(times), 1),
    ]


def cold(run: Path, file: Path) -> bool:
    id = POSITIONS[-1]
    writes = writes_at(run, id)
    ways = {
        f"mapped-ram, {n} channels{', direct-io' * direct}": partial(
            load_mapped_ram, file, writes, n, direct, cold=True
        )
        for n in CHANNELS
        for direct in (False, True)
        if n or not direct
    }
    ways["eager"] = partial(load, run, id, writes, EAGER, cold=True)
    ways["lazy"] = partial(load, run, id, writes, [], cold=True)
    times = table("With a cold cache", ways, FEW_ROUNDS)
    return target("Eager load / mapped-ram, cold", times["eager"].runs / best_mapped_ram(times), 1)


def noise(folder: Path) -> bool:
    store = folder / "noise.cp"
    with reference_guest(workload=NOISE) as guest:
        guest.vm.qmp("stop")
        start(guest.vm, store, count=1)
        guest.vm.qmp("cont")
    file, writes = as_mapped_ram(NOISE.args(), store, 0), writes_at(store, 0, NOISE)
    ways = {
        f"mapped-ram, {n} channels": partial(load_mapped_ram, file, writes, n, workload=NOISE)
        for n in CHANNELS
    }
    ways["eager"] = partial(load, store, 0, writes, EAGER, workload=NOISE)
    times = table("A guest full of noise", ways, FEW_ROUNDS)
    return target("Eager load / mapped-ram, noise", times["eager"].runs / best_mapped_ram(times), 1)


def linux(folder: Path) -> bool:
    """Until the command has ended, since TCG would add the same long time to each."""
    args, store = linux_args(ram=512, nic=None), folder / "linux.cp"
    with VM(args) as vm:
        Linux(vm).wait_boot()
        start(vm, store, count=1)
    file = as_mapped_ram(args, store, 0)

    def checked(vm: VM, ms: float) -> float:
        vm.qmp("cont")
        Linux(vm).run("true")
        return ms

    def eager() -> float:
        prepare_host(store, cold=False)
        with VM([*args, "-S"]) as vm:
            return checked(vm, elapsed_ms(partial(vm.qmp, "load-cp", store=str(store), lazy=False)))

    def mapped_ram(channels: int) -> float:
        prepare_host(file, cold=False)
        with VM([*args, "-S", "-incoming", "defer"]) as vm:
            use_mapped_ram(vm, channels)
            return checked(vm, elapsed_ms(partial(migrate, vm, "migrate-incoming", file)))

    ways: dict[str, Callable[[], float]] = {
        f"mapped-ram, {n} channels": partial(mapped_ram, n) for n in CHANNELS
    }
    times = {name: median(ms) for name, ms in take_turns(ways | {"eager": eager}, ROUNDS).items()}
    print(ROW.format("Linux under TCG, just booted, ms", "loaded", ""))
    for name, ms in times.items():
        print(ROW.format(f"  {name}", f"{ms:.1f}", ""))
    best = min(times[name] for name in ways)
    return target("Eager load / mapped-ram, Linux", times["eager"] / best, 1)


def bench(folder: Path) -> bool:
    loadvm = median(stock.savevm(folder).load)
    print(f"loadvm, with a warm cache: {loadvm:.0f} ms\n")
    run = record(folder / "run.cp", POSITIONS[-1] + 1)
    file = as_mapped_ram(REFERENCE.args(), run, POSITIONS[-1])
    return all([*warm(run, file, loadvm), cold(run, file), noise(folder), linux(folder)])
