# SPDX-License-Identifier: GPL-2.0-or-later
"""The libraries of tests/ that are preloaded into a program, and steered through a shared file."""

import mmap
import subprocess
from pathlib import Path

from rig.paths import ROOT


def preload(name: str, folder: Path, numbers: int) -> tuple[list[str], memoryview]:
    """A wrapper that preloads NAME.c, and the 64-bit numbers that it shares with the test."""
    library, shared = folder / f"{name}.so", folder / f"{name}.shared"
    source = ROOT / f"tests/{name}.c"
    subprocess.run(["gcc", "-Wall", "-shared", "-fPIC", "-o", library, source], check=True)
    shared.write_bytes(bytes(8 * numbers))
    with shared.open("r+b") as file:
        view = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
    variable = name.upper().replace("-", "_")
    return ["env", f"LD_PRELOAD={library}", f"{variable}={shared}"], view
