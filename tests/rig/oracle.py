# SPDX-License-Identifier: GPL-2.0-or-later
"""Taking checkpoints, and reading a paused VM's state by stock means alone."""

import hashlib
import re
import tempfile
from pathlib import Path
from typing import Any

from rig.paths import escape
from rig.vm import VM

Info = dict[str, Any]

_RANGE = re.compile(r"([0-9a-f]{16})-([0-9a-f]{16}) \(prio -?\d+, (?:nv-)?(?:ram|rom|romd)\): (\S+)")


def load_args(store: Path, id: int | None = None) -> list[str]:
    return ["-load-cp", f"store={escape(store)}" + ("" if id is None else f",id={id}")]


def completed(vm: VM, timeout: float = 120, **data: Any) -> Info:
    """Wait for the next checkpoint to be durable."""
    info: Info = vm.wait_event("CP_COMPLETED", timeout, **data)["data"]
    return info


def take(vm: VM, **args: Any) -> Info:
    """Take a checkpoint and wait until it is durable."""
    return completed(vm, id=vm.qmp("take-cp", **args)["id"])


def memory(vm: VM) -> dict[str, str]:
    """A digest of each range of RAM or ROM that the guest can address."""
    views = vm.hmp("info mtree -f").split("FlatView")
    system = next(view for view in views if 'AS "memory"' in view)
    return {
        f"{name}@{first}": vm.memory_digest(int(first, 16), int(last, 16) - int(first, 16) + 1)
        for first, last, name in _RANGE.findall(system)
    }


def devices(vm: VM) -> bytes:
    """The device sections of a migration stream."""
    with tempfile.NamedTemporaryFile() as file:
        # Despite its name this needs no Xen; "live" would hand the disks over.
        vm.qmp("xen-save-devices-state", filename=file.name, live=False)
        return file.read()


def state(vm: VM) -> dict[str, str]:
    """Memory and devices, of a paused VM on the host."""
    return {"devices": hashlib.sha256(devices(vm)).hexdigest(), **memory(vm)}
