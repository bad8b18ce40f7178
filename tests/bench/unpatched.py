# SPDX-License-Identifier: GPL-2.0-or-later
"""With checkpointing off, beside the same QEMU without our patches."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from bench.measure import elapsed_ms, target
from rig.bare import REFERENCE, Bare
from rig.linux import Linux, create_job_disk, drive_args, linux_args
from rig.paths import QEMU, STOCK_QEMU
from rig.vm import VM

ROUNDS = 5


def reference(program: Path, folder: Path) -> float:
    with VM(REFERENCE.args(), program=[program]) as vm:
        guest = Bare(vm)
        first, began = guest.wait_rounds().writes, time.monotonic()
        time.sleep(2)
        return (time.monotonic() - began) * 1e9 / (guest.mailbox().writes - first)


def linux(program: Path, folder: Path) -> float:
    disk = create_job_disk(folder / "disk.qcow2")
    with VM([*linux_args(), *drive_args(disk)], program=[program]) as vm:
        guest = Linux(vm)

        def work() -> None:
            guest.wait_boot()
            guest.start_job(2)
            guest.job_checksum()

        return elapsed_ms(work)


def compare(what: str, measure: Callable[[Path, Path], float], folder: Path) -> bool:
    pairs = [(measure(STOCK_QEMU, folder), measure(QEMU, folder)) for _ in range(ROUNDS)]
    theirs, ours = map(median, zip(*pairs, strict=True))
    print(f"{what}: {theirs:.0f} without our patches, {ours:.0f} with them")
    return target(f"{what}: ours / stock's", median(b / a for a, b in pairs), 1.05)


def bench(folder: Path) -> bool:
    return all(
        [
            compare("KVM, ns a write", reference, folder),
            compare("TCG, ms to boot and compile", linux, folder),
        ]
    )
