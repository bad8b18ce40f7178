# SPDX-License-Identifier: GPL-2.0-or-later
"""Runs the cases of engine/, which need no VM, with a fixed seed."""

import pytest

from rig import unit
from rig.paths import BUILD

PROGRAM = BUILD / "out/cp/tests/engine/test-engine"


@pytest.mark.parametrize("case", unit.cases(PROGRAM))
def test_unit(case):
    unit.run(PROGRAM, case, seed=1)
