# SPDX-License-Identifier: GPL-2.0-or-later
"""The baselines: QEMU's own ways to save a VM, and doing nothing."""

import subprocess
import time
from functools import partial
from pathlib import Path

from bench.measure import Result, elapsed_ms, longest_gap, reference_guest, verify
from rig.bare import REFERENCE, Bare
from rig.disks import allocated
from rig.linux import drive_args
from rig.oracle import status
from rig.paths import QEMU_IMG
from rig.vm import VM
from rig.wait import wait_until

SNAPSHOTS = 3


def control(windows: int, seconds: float) -> Result:
    result = Result("nothing (control)")
    with reference_guest() as guest:
        for _ in range(windows):
            with longest_gap(guest, result.felt):
                time.sleep(seconds)
    return result


def _hmp(vm: VM, line: str) -> None:
    if output := vm.hmp(line):
        raise RuntimeError(f"{line}: {output}")


def savevm(folder: Path) -> Result:
    result = Result("savevm")
    image = folder / "snapshots.qcow2"
    subprocess.run([QEMU_IMG, "create", "-q", "-f", "qcow2", image, "1M"], check=True)
    drive = drive_args(image, options="if=none")
    with reference_guest(*drive) as guest:
        for n in range(SNAPSHOTS):
            before = allocated(image)
            with longest_gap(guest, result.felt):
                result.takes.append(elapsed_ms(partial(_hmp, guest.vm, f"savevm s{n}")))
            result.size.append(allocated(image) - before)
    for n in range(SNAPSHOTS):
        with VM([*REFERENCE.args(), *drive, "-S"]) as vm:
            result.load.append(elapsed_ms(partial(_hmp, vm, f"loadvm s{n}")))
            vm.qmp("cont")
            verify(Bare(vm))
    image.unlink()
    return result


def _migrate(vm: VM, command: str, capability: str, file: Path) -> None:
    vm.qmp("migrate-set-capabilities", capabilities=[{"capability": capability, "state": True}])
    vm.qmp("migrate-set-parameters", max_bandwidth=1 << 40)
    vm.qmp(command, uri=f"file:{file}")

    def ended() -> bool:
        status = vm.qmp("query-migrate")
        if status.get("status") == "failed":
            raise RuntimeError(f"{capability}: {status.get('error-desc')}")
        return bool(status.get("status") == "completed")

    # Often, because a live migration leaves the guest stopped until we resume it.
    wait_until(ended, capability, 300, interval=0.002)


def migration(folder: Path, capability: str) -> Result:
    result = Result(capability)
    file = folder / "stream"
    for _ in range(SNAPSHOTS):
        with reference_guest() as guest, longest_gap(guest, result.felt):
            result.takes.append(
                elapsed_ms(partial(_migrate, guest.vm, "migrate", capability, file))
            )
            wait_until(lambda: status(guest.vm) != "finish-migrate", "its end", interval=0.001)
            guest.vm.qmp("cont")
        result.size.append(allocated(file))
        # Only the writer of a background snapshot needs that capability.
        needed = capability if capability == "mapped-ram" else "events"
        with VM([*REFERENCE.args(), "-incoming", "defer"]) as vm:
            result.load.append(elapsed_ms(partial(_migrate, vm, "migrate-incoming", needed, file)))
            vm.qmp("cont")
            verify(Bare(vm))
        file.unlink()
    return result
