# SPDX-License-Identifier: GPL-2.0-or-later
"""Where the programs and the guests are."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
GUEST_SOURCES = ROOT / "tests" / "guests"
PROGRAMS = Path(os.environ.get("QEMU_CP_PROGRAMS", BUILD)).absolute()
QEMU = PROGRAMS / "qemu-system-x86_64"
STOCK_QEMU = BUILD / "stock" / "out" / "qemu-system-x86_64"
QEMU_IMG = BUILD / "qemu-img"
QEMU_CP = PROGRAMS / "qemu-cp"
QEMU_LAB = BUILD / "qemu-lab"


def emulator(arch: str) -> Path:
    return PROGRAMS / f"qemu-system-{arch}"


def escape(path: str | Path) -> str:
    """Quote a path for use in a QEMU option such as -drive."""
    return str(path).replace(",", ",,")
