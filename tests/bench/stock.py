# SPDX-License-Identifier: GPL-2.0-or-later
"""The baselines: QEMU's own ways to save a VM, and doing nothing."""

import hashlib
import os
import shlex
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from bench.measure import Result, elapsed_ms, longest_gap, reference_guest, speed, verify
from rig.bare import REFERENCE, Bare, Workload
from rig.disks import allocated
from rig.linux import drive_args
from rig.oracle import status
from rig.paths import QEMU_IMG
from rig.vm import VM
from rig.wait import wait_until

SNAPSHOTS = 3
# About as much as a checkpoint in the comparison stores
BUSY_BYTES = 45 << 20
COMPRESSED = "migration through zstd"


def control(workload: Workload, windows: int, seconds: float) -> Result:
    result = Result("nothing (control)")
    with reference_guest(workload=workload) as guest:
        for _ in range(windows):
            _observe(result, guest, partial(time.sleep, seconds))
    return result


def busy_control(folder: Path, workload: Workload, windows: int, seconds: float) -> Result:
    """Beside a program that keeps a core busy while the disk writes, as a checkpoint does."""
    result, file = Result("nothing, on a busy host"), folder / "busy"
    data = os.urandom(BUSY_BYTES)

    def write() -> None:
        with file.open("wb") as out:
            out.write(data)
            os.fdatasync(out.fileno())

    def be_busy() -> None:
        end = time.monotonic() + seconds
        writing = pool.submit(write)
        while time.monotonic() < end:
            hashlib.sha256(data)
        writing.result()

    with reference_guest(workload=workload) as guest, ThreadPoolExecutor(1) as pool:
        for _ in range(windows):
            _observe(result, guest, be_busy)
            file.unlink()
    return result


def _observe(result: Result, guest: Bare, save: Callable[[], object]) -> None:
    plain = speed(guest, partial(time.sleep, 0.5))
    with longest_gap(guest, result.felt):
        own = speed(guest, lambda: result.takes.append(elapsed_ms(save)))
    result.lost.append(100 - 100 * own / plain)


def _hmp(vm: VM, line: str) -> None:
    if output := vm.hmp(line):
        raise RuntimeError(f"{line}: {output}")


def savevm(folder: Path, workload: Workload = REFERENCE) -> Result:
    result = Result("savevm")
    image = folder / "snapshots.qcow2"
    subprocess.run([QEMU_IMG, "create", "-q", "-f", "qcow2", image, "1M"], check=True)
    drive = drive_args(image, options="if=none")
    with reference_guest(*drive, workload=workload) as guest:
        for n in range(SNAPSHOTS):
            before = allocated(image)
            _observe(result, guest, partial(_hmp, guest.vm, f"savevm s{n}"))
            result.size.append(allocated(image) - before)
    for n in range(SNAPSHOTS):
        with VM([*workload.args(), *drive, "-S"]) as vm:
            result.load.append(elapsed_ms(partial(_hmp, vm, f"loadvm s{n}")))
            vm.qmp("cont")
            verify(Bare(vm))
    image.unlink()
    return result


def migrate(vm: VM, method: str, file: Path) -> None:
    """Save the VM with that capability, or COMPRESSED, and let it go on.  Sync the file."""
    capabilities = ["events"] if method == COMPRESSED else ["events", method]
    uri = f"exec:zstd -q -3 --long=29 >{shlex.quote(str(file))}"
    vm.qmp(
        "migrate-set-capabilities",
        capabilities=[{"capability": name, "state": True} for name in capabilities],
    )
    vm.qmp("migrate-set-parameters", max_bandwidth=1 << 40)
    vm.qmp("migrate", uri=uri if method == COMPRESSED else f"file:{file}")
    vm.wait_event("MIGRATION", 120, status="completed")
    wait_until(lambda: status(vm) != "finish-migrate", "its end", interval=0.001)
    vm.qmp("cont")
    with file.open("rb") as written:
        os.fsync(written.fileno())


def migration(folder: Path, workload: Workload, capability: str) -> Result:
    result = Result(capability)
    file = folder / "stream"
    for _ in range(SNAPSHOTS):
        with reference_guest(workload=workload) as guest:
            _observe(result, guest, partial(migrate, guest.vm, capability, file))
        result.size.append(allocated(file))
        file.unlink()
    return result
