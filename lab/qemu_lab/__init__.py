# SPDX-License-Identifier: GPL-2.0-or-later
"""Start VMs, checkpoint them, roll them back, clone them, and talk to their consoles.

docs/python.md is the guide.  The names here are the API; the other modules are the command
qemu-lab, and may change.
"""

import importlib
from typing import TYPE_CHECKING

from qemu_lab.errors import CommandError, GuestError, LabError, QemuDied

__version__ = "0.1"
__all__ = [
    "VM",
    "Checkpoint",
    "CommandError",
    "Console",
    "GuestError",
    "LabError",
    "QemuDied",
    "Result",
    "boot",
    "load",
]

if TYPE_CHECKING:
    from qemu_lab.serial import Console
    from qemu_lab.shell import Result
    from qemu_lab.vm import VM, Checkpoint, boot, load
else:
    # Every run of pytest imports this package for its plugin, and most need no more of it.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'qemu_lab' has no attribute '{name}'")
        return getattr(importlib.import_module("qemu_lab.vm"), name)

    def __dir__():
        return sorted({*globals(), *__all__})
