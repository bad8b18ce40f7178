# SPDX-License-Identifier: GPL-2.0-or-later
"""`python -m qemu_lab`."""

from qemu_lab.cli import main

main()
