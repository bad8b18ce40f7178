# SPDX-License-Identifier: GPL-2.0-or-later
"""What it costs the writer to compare bytes and not just hashes, while Linux compiles C."""

import shutil
import statistics
from pathlib import Path

from bench.measure import target
from rig.host import kvm_boots_linux
from rig.linux import Linux, create_job_disk, drive_args, linux_args
from rig.oracle import completed, history, start
from rig.vm import VM
from rig.wait import wait_until

ROUNDS = 4
CHECKPOINTS = 10
INTERVAL_MS = 1000
UNITS = 10_000  # more than it has time for
TARGET = 1.1
# The second run with hashes alone is the control.
SETTINGS = {"hashes": False, "bytes": True, "hashes again": False}


def writer_ns(vm: VM) -> int:
    """The CPU time of the threads that compress, write and sync.  None ends before stop-cp."""
    return sum(
        int((task / "schedstat").read_text().split()[0])
        for task in Path(f"/proc/{vm.pid}/task").iterdir()
        if (task / "comm").read_text() in ("cp-worker\n", "cp-compress\n")
    )


def us_per_block(vm: VM, origin: Path, store: Path, *, compare: bool) -> float:
    vm.qmp("load-cp", store=str(origin))
    start(vm, store, INTERVAL_MS, **{"compare-bytes": compare})
    # The first checkpoint has all of memory, and makes the second late.
    completed(vm, id=1)
    vm.qmp("stop")
    completed(vm, id=vm.qmp("take-cp")["id"])
    seen, before = len(history(vm)), writer_ns(vm)
    vm.qmp("cont")
    wait_until(lambda: len(history(vm)) >= seen + CHECKPOINTS, "the checkpoints", 600)
    vm.qmp("stop")
    completed(vm, id=vm.qmp("take-cp")["id"])
    spent = writer_ns(vm) - before
    blocks = sum(int(info["dirty-pages"] + info["dirty-blocks"]) for info in history(vm)[seen:])
    vm.qmp("stop-cp")
    vm.qmp("cont")
    shutil.rmtree(store)
    return spent / 1000 / blocks


def bench(folder: Path) -> bool:
    origin, disk = folder / "origin.cp", create_job_disk(folder / "disk.qcow2")
    accel = "kvm" if kvm_boots_linux() else "tcg"
    args = [*linux_args(accel, ram=512), *drive_args(disk), "-name", "debug-threads=on"]
    costs: dict[str, list[float]] = {name: [] for name in SETTINGS}
    with VM(args) as vm:
        guest = Linux(vm)
        guest.wait_boot()
        guest.start_job(UNITS)
        wait_until(lambda: guest.output("job").count("\n") >= 1, "the compiler", 600, 1)
        start(vm, origin)
        vm.qmp("stop-cp")
        for _ in range(ROUNDS):
            for name, compare in SETTINGS.items():
                costs[name].append(us_per_block(vm, origin, folder / "run.cp", compare=compare))

    print(f"The writer's CPU time for a dirty block, {INTERVAL_MS} ms apart under {accel}:")
    for name, values in costs.items():
        each = " ".join(f"{value:.1f}" for value in values)
        print(f"{name:<14}{statistics.median(values):6.1f} us   ({each})")
    hashes = statistics.median(costs["hashes"] + costs["hashes again"])
    return target("Comparing bytes / hashes", statistics.median(costs["bytes"]) / hashes, TARGET)
