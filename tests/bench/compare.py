# SPDX-License-Identifier: GPL-2.0-or-later
"""22,000 pages of new data under KVM, at the README's interval, beside QEMU's stock snapshots."""

import statistics
from pathlib import Path

from bench import checkpoints, stock
from bench.measure import CHURNING, HEADLINE_MS, Result, memcpy_ms, target
from rig.bare import MIB
from rig.qmp import CommandError

MEMORY_TARGET_MIB = 330
ROW = "{:<26}{:>10}{:>10}{:>10}{:>10}{:>10}"


def median(values: list[float], unit: float = 1) -> str:
    return f"{statistics.median(values) / unit:.1f}" if values else "-"


def show(result: Result) -> None:
    felt = median(result.felt), f"{max(result.felt):.1f}"
    rest = median(result.lost), median(result.takes), median(result.size, MIB)
    print(ROW.format(result.name, *felt, *rest), flush=True)


def bench(folder: Path) -> bool:
    memcpy = memcpy_ms(folder)
    print(f"memcpy of those pages: {memcpy:.1f} ms\n")
    print(ROW.format("", "felt", "felt", "lost", "durable", "stores"))
    print(ROW.format("", "ms", "worst ms", "%", "after ms", "MiB"))

    show(stock.control(CHURNING, 10, HEADLINE_MS / 1000))
    show(stock.busy_control(folder, CHURNING, 10, HEADLINE_MS / 1000))
    default = checkpoints.run(folder, "checkpoint")
    short = checkpoints.run(folder, "max-pause=2", max_pause=2)
    ring = checkpoints.run(folder, "dirty ring", "kvm,dirty-ring-size=65536")
    for result in default.first, default.later, short.later, ring.later:
        show(result)
    show(stock.savevm(folder, CHURNING))
    show(stock.migration(folder, CHURNING, "mapped-ram"))
    try:
        show(stock.migration(folder, CHURNING, "background-snapshot"))
    except CommandError as error:
        print(f"background-snapshot cannot run here: {error.desc}")

    print("\nFigures are medians.  'felt' is the longest gap that the guest saw in its TSC.")
    return all(
        [
            target("Felt pause / memcpy", statistics.median(default.later.felt) / memcpy, 1),
            target("The same with max-pause=2", statistics.median(short.later.felt) / memcpy, 0.5),
            target("Extra MiB, first checkpoint", default.first_extra_mib, MEMORY_TARGET_MIB),
            target("Extra MiB, whole run", default.extra_mib, MEMORY_TARGET_MIB),
        ]
    )
