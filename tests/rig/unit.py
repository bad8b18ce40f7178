# SPDX-License-Identifier: GPL-2.0-or-later
"""The cases of a C test program that is built with sanitizers."""

import re
import subprocess
from pathlib import Path

# GCC 12's TSan cannot start where a newer kernel puts libraries, nor see into GLib's allocator.
WRAPPER = ["setarch", "--addr-no-randomize", "env", "G_SLICE=always-malloc"]


def cases(program: Path) -> list[str]:
    listing = subprocess.check_output([*WRAPPER, program, "-l"], text=True)
    # Newer GLib lists them as comments.
    found = re.findall(r"^(?:# )?(/\S+)$", listing, re.MULTILINE)
    assert found, listing
    return found


def run(program: Path, case: str, seed: int) -> None:
    argv = [*WRAPPER, str(program), "-p", case, f"--seed=R02S{seed:032x}"]
    result = subprocess.run(argv, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"ok 1 {case}\n" in result.stdout
