# SPDX-License-Identifier: GPL-2.0-or-later
"""Record VMs with qemu-cp, and simulate their intervals in parallel."""

__version__ = "0.1"
