# SPDX-License-Identifier: GPL-2.0-or-later
"""Where the programs and the guests are."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
GUEST_SOURCES = ROOT / "tests" / "guests"
QEMU = Path(os.environ.get("QEMU_CP_BINARY", BUILD / "qemu-system-x86_64")).absolute()
QEMU_IMG = BUILD / "qemu-img"
QEMU_CP = BUILD / "qemu-cp"
QEMU_LAB = BUILD / "qemu-lab"


def escape(path: str | Path) -> str:
    """Quote a path for use in a QEMU option such as -drive."""
    return str(path).replace(",", ",,")
