# SPDX-License-Identifier: GPL-2.0-or-later
"""Runs the cases of block/test-sealed.c, the encryption of overlays, with fixed seeds."""

import re
import subprocess

import pytest

from rig.paths import BUILD, ROOT

PROGRAM = BUILD / "out/cp/tests/block/test-sealed"
CASES = re.findall(r'"(/sealed/\S+)"', (ROOT / "tests/block/test-sealed.c").read_text())


@pytest.mark.parametrize("case", CASES)
def test_sealed(case):
    command = [PROGRAM, "-p", case, f"--seed=R02S{1:032x}"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"ok 1 {case}\n" in result.stdout
