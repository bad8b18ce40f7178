# SPDX-License-Identifier: GPL-2.0-or-later
"""Whether one core keeps up with 22,000 changed pages every 250 ms."""

import os
import shutil
import statistics
import time
from dataclasses import replace
from pathlib import Path

from bench.measure import percentile, reference_guest, target
from rig.bare import MIB, REFERENCE, Workload
from rig.oracle import completed, history, start
from rig.vm import VM

INTERVAL_MS = 250
CHECKPOINTS = 60
SETTLING = 4  # the first, full checkpoint makes those after it late
TARGET = 1.02  # for the jitter of the first and the last


def share_one_core(vm: VM) -> None:
    """Give the vCPU a core, and another to all other threads, present and future."""
    cores = sorted(os.sched_getaffinity(0))
    vcpu = vm.qmp("query-cpus-fast")[0]["thread-id"]
    for thread in map(int, os.listdir(f"/proc/{vm.pid}/task")):
        os.sched_setaffinity(thread, [cores[0] if thread == vcpu else cores[-1]])


def run(name: str, workload: Workload, store: Path) -> bool:
    with reference_guest(workload=workload) as guest:
        vm = guest.vm
        share_one_core(vm)
        start(vm, store, INTERVAL_MS)
        completed(vm, id=SETTLING)
        started = time.monotonic()
        completed(vm, id=SETTLING + CHECKPOINTS)
        interval = (time.monotonic() - started) * 1000 / CHECKPOINTS
        infos = history(vm)[SETTLING + 1 :]
    shutil.rmtree(store)

    write_ms = [info["write-us"] / 1000 for info in infos]
    pages, size = (statistics.median(i[k] for i in infos) for k in ("dirty-pages", "stored-bytes"))
    print(
        f"{name}: {pages:.0f} pages and {size / MIB:.1f} MiB every {interval:.0f} ms; durable "
        f"after {statistics.median(write_ms):.0f} ms, p99 {percentile(write_ms, 99):.0f} ms"
    )
    return target("Interval achieved / asked", interval / INTERVAL_MS, TARGET)


def bench(folder: Path) -> bool:
    store = folder / "run.cp"
    return all(
        [
            run("Three new words a page", REFERENCE, store),
            run("2 KiB of new noise a page", replace(REFERENCE, churn=True), store),
        ]
    )
