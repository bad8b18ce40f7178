# SPDX-License-Identifier: GPL-2.0-or-later
"""The reference guest under KVM, beside QEMU's stock snapshots."""

import statistics
from pathlib import Path

from bench import checkpoints, stock
from bench.measure import Result, memcpy_ms, target
from rig.bare import MIB, REFERENCE
from rig.qmp import CommandError

CHECKPOINTS = 30
INTERVAL_S = 2
PAUSE_TARGET = 0.5  # of a memcpy of the dirty pages
MEMORY_TARGET_MIB = 330

ROW = "{:<22}{:>10}{:>10}{:>10}{:>10}{:>10}{:>10}"


def median(values: list[float], unit: float = 1) -> str:
    return f"{statistics.median(values) / unit:.1f}" if values else "-"


def show(result: Result, memcpy: float) -> None:
    ratio = f"{statistics.median(result.felt) / memcpy:.2f}"
    felt = median(result.felt), f"{max(result.felt):.1f}", ratio
    rest = median(result.takes), median(result.size, MIB), median(result.load)
    print(ROW.format(result.name, *felt, *rest), flush=True)


def bench(folder: Path) -> bool:
    memcpy = memcpy_ms(folder)
    print(f"Reference guest under KVM: {REFERENCE.ram_mib} MiB, {REFERENCE.pages} pages rewritten")
    print(f"memcpy of those pages: {memcpy:.1f} ms\n")
    print(ROW.format("", "felt", "felt", "felt /", "takes", "stores", "loads"))
    print(ROW.format("", "ms", "worst ms", "memcpy", "ms", "MiB", "ms"))

    show(stock.control(10, INTERVAL_S), memcpy)
    bitmap = checkpoints.run(folder, "checkpoint", "kvm", CHECKPOINTS, INTERVAL_S)
    ring = checkpoints.run(folder, "dirty ring", "kvm,dirty-ring-size=65536", 10, INTERVAL_S)
    for result in bitmap.first, bitmap.later, ring.first, ring.later, stock.savevm(folder):
        show(result, memcpy)
    show(stock.migration(folder, "mapped-ram"), memcpy)
    try:
        show(stock.migration(folder, "background-snapshot"), memcpy)
    except CommandError as error:
        print(f"background-snapshot cannot run here: {error.desc}")

    print("\nFigures are medians.  'felt' is the longest gap that the guest saw in its TSC.")
    print(
        f"pause-us as reported: {median(bitmap.pause_ms)} ms, worst {max(bitmap.pause_ms):.1f} ms"
    )
    felt = statistics.median(bitmap.later.felt)
    return all(
        [
            target("Felt pause / memcpy", felt / memcpy, PAUSE_TARGET),
            target("Extra MiB, first checkpoint", bitmap.first_extra_mib, MEMORY_TARGET_MIB),
            target("Extra MiB, whole run", bitmap.extra_mib, MEMORY_TARGET_MIB),
        ]
    )
