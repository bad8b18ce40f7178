# SPDX-License-Identifier: GPL-2.0-or-later
"""Checkpoints of Linux compiling C, beside stock snapshots and a chain of zstd patches."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import mean, median

from bench import stock
from bench.measure import HEADLINE_MS, target
from rig.bare import MIB
from rig.disks import allocated
from rig.host import kvm_boots_linux
from rig.linux import Linux, create_job_disk, drive_args, linux_args
from rig.oracle import completed, history
from rig.vm import VM

CHECKPOINTS = 20
INTERVAL_MS = 2000
RAM_MIB = 512
UNITS = 10_000  # more than it has time for
TARGET = 1.3


def zstd_size(file: Path, previous: Path | None = None) -> int:
    patch = [f"--patch-from={previous}"] if previous else []
    command: list[str | Path] = ["zstd", "-q", "-3", "--long=29", *patch, "-c", file]
    return len(subprocess.check_output(command))


@contextmanager
def compiling(args: list[str | Path]) -> Iterator[VM]:
    with VM(args) as vm:
        guest = Linux(vm)
        guest.wait_boot()
        guest.start_job(UNITS)
        yield vm
        vm.qmp("stop")


def record(vm: VM, store: Path, interval_ms: int, count: int) -> list[int]:
    vm.qmp("start-cp", store=str(store), interval=interval_ms, count=count)
    completed(vm, timeout=600, id=count - 1)
    return [info["stored-bytes"] for info in history(vm)]


def beside_stock(args: list[str | Path], folder: Path) -> None:
    """At the README's interval.  Each stock snapshot is of the next moment, without the disk."""
    file = folder / "stream"
    with compiling(args) as vm:
        sizes = record(vm, folder / "headline.cp", HEADLINE_MS, 4 * CHECKPOINTS)
        row(f"store, {HEADLINE_MS} ms", sizes)
        pages = mean(info["dirty-pages"] for info in history(vm)[1:])
        print(f"{pages:.0f} pages change in each")
        for method in stock.COMPRESSED, "mapped-ram":
            sizes = []
            for _ in range(stock.SNAPSHOTS):
                stock.migrate(vm, method, file)
                sizes.append(allocated(file))
                file.unlink()
            print(f"{method}: {median(sizes) / MIB:.1f} MiB each")


def patch_chain(args: list[str | Path], store: Path) -> list[int]:
    sizes: list[int] = []
    dump, previous = store.with_name("dump"), store.with_name("previous")
    with VM([*args, "-S"]) as vm:
        for id in range(CHECKPOINTS):
            vm.qmp("load-cp", store=str(store), id=id)
            vm.save_memory(0, RAM_MIB * MIB, dump)
            sizes.append(zstd_size(dump, previous if sizes else None))
            dump.rename(previous)
    return sizes


def row(name: str, sizes: list[int]) -> None:
    later = sum(sizes[1:]) / len(sizes[1:])
    print(f"{name:<14} first {sizes[0] / MIB:5.1f} MiB, each next {later / MIB:4.2f} MiB")


def bench(folder: Path) -> bool:
    store, disk = folder / "run.cp", create_job_disk(folder / "disk.qcow2")
    accel = "kvm" if kvm_boots_linux() else "tcg"
    args = [*linux_args(accel, ram=RAM_MIB), *drive_args(disk)]
    print(f"{CHECKPOINTS} checkpoints, {INTERVAL_MS} ms apart, of {RAM_MIB} MiB under {accel}")

    with compiling(args) as vm:
        row("store", record(vm, store, INTERVAL_MS, CHECKPOINTS))
    chain = patch_chain(args, store)
    row("zstd, RAM", chain)
    boot = sum(zstd_size(Path(args[args.index(flag) + 1])) for flag in ("-kernel", "-initrd"))
    # Only its last state, though the store has all of them.
    data = zstd_size(disk)
    print(f"zstd, boot files {boot / MIB:.1f} MiB, the disk's overlay {data / MIB:.1f} MiB")

    ours, theirs = sum(map(allocated, [store, *store.rglob("*")])), sum(chain) + boot + data
    print(f"In all, the store takes {ours / MIB:.1f} MiB on disk and zstd {theirs / MIB:.1f}")
    again = create_job_disk(folder / "again.qcow2")
    beside_stock([*linux_args(accel, ram=RAM_MIB), *drive_args(again)], folder)
    return target("Store / zstd", ours / theirs, TARGET)
