# SPDX-License-Identifier: GPL-2.0-or-later
"""The shortest intervals that are held for a minute, with 500 dirty pages."""

import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import median

from bench.measure import event_time, percentile, reference_guest, target
from rig.bare import REFERENCE
from rig.oracle import start

# It computes so little that it gets through all its pages in the shortest interval.
WORKLOAD = replace(REFERENCE, pages=500, work_us=0.5)
SECONDS = 60
SETTLING = 10  # the first, full checkpoint makes those after it late
TARGET = 1.02


def hold(store: Path | None, interval_ms: int, seconds: float = SECONDS) -> bool:
    with reference_guest(workload=WORKLOAD) as guest:
        vm = guest.vm
        start(vm, store, interval_ms)
        time.sleep(seconds)
        vm.qmp("stop-cp")
        events = vm.events("CP_COMPLETED")[SETTLING:-1]
        if vm.events("CP_FAILED"):
            raise RuntimeError("A checkpoint failed")

    gaps = [(b - a) * 1000 for a, b in pairwise(map(event_time, events))]
    pages, pause_us, write_us = (
        median(event["data"][key] for event in events)
        for key in ("dirty-pages", "pause-us", "write-us")
    )
    name = f"Every {interval_ms} ms, {'durable' if store else 'in memory'}"
    mean = sum(gaps) / len(gaps)
    print(
        f"{name}: {len(events)} checkpoints of {pages:.0f} pages; one completes every "
        f"{mean:.2f} ms, p99 {percentile(gaps, 99):.1f}; pause {pause_us / 1000:.2f} ms; "
        f"complete {write_us / 1000:.1f} ms after it"
    )
    return target(f"{name}: achieved / asked", mean / interval_ms, TARGET)


def bench(folder: Path) -> bool:
    return all([hold(None, 2), hold(folder / "run.cp", 5)])
