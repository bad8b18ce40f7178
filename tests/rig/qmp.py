# SPDX-License-Identifier: GPL-2.0-or-later
"""The names of QMP that tests use."""

from qemu_lab.errors import CommandError
from qemu_lab.qmp import Event, Monitor

__all__ = ["CommandError", "Event", "Monitor"]
