# SPDX-License-Identifier: GPL-2.0-or-later
"""One workload from boot to result, timed from the host: in one QEMU, and with qemu-lab."""

import json
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from rig import exact, lab
from rig.linux import Linux
from rig.paths import PROGRAMS, QEMU, QEMU_LAB, escape
from rig.place import Place
from rig.vm import VM
from rig.workloads import InGuest, Workload, expected

_TIMEOUT = 3600


class Simulated(NamedTuple):
    seconds: float
    accesses: int  # to data, which shows that both ways simulate about the same work


def _timed(
    folder: Path, workload: Workload, program: list[str | Path], accel: str
) -> tuple[float, InGuest]:
    """From the program's start to its end, which follows the guest's power-off."""
    expected(workload)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        args = exact.machine(Path(scratch, "disk.qcow2"), accel)
        started = time.monotonic()
        with VM(args, program=program, place=Place(folder)) as vm:
            guest = Linux(vm)
            guest.wait_boot(_TIMEOUT)
            run = InGuest(guest, workload, _TIMEOUT)
            run.start()
            run.wait()
            run.check()
            vm.console.send("poweroff -f\n")
            status = vm.wait(_TIMEOUT)
            seconds = time.monotonic() - started
            assert not status, f"{program[0]} exited with status {status}"
    return seconds, run


def plain(folder: Path, workload: Workload) -> Simulated:
    """With the cache plugin, and neither icount nor checkpoints."""
    plugin = escape(PROGRAMS / "plugins" / "cache.so")
    seconds, _ = _timed(folder, workload, [QEMU, "-plugin", plugin], "tcg")
    metrics = json.loads((folder / "cache.metrics.json").read_text())
    return Simulated(seconds, metrics["l1d-accesses"])


def parallel(out: Path, workload: Workload, accel: str, jobs: int) -> Simulated:
    """Under qemu-lab run with the cache plugin.  `out` must not exist yet."""
    options = ["--plugin", "cache", "-j", str(jobs)]
    program: list[str | Path] = [QEMU_LAB, "run", "--out", out, *options, "--"]
    seconds, run = _timed(out.parent, workload, program, accel)
    result = lab.result(out)
    exact.assert_exact(out / "run.cp", result, [run])
    return Simulated(seconds, result["metrics"]["l1d-accesses"])


def recording(store: Path, workload: Workload) -> float:
    """The seconds of a native recording that has the host to itself."""
    program: list[str | Path] = [QEMU_LAB, "record", store, "--exact", "--native", "--"]
    return _timed(store.parent, workload, program, "tcg")[0]
