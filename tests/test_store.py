# SPDX-License-Identifier: GPL-2.0-or-later
"""Runs the cases of unit/, which are built with sanitizers, with fixed seeds."""

import pytest

from rig import unit
from rig.paths import BUILD

PROGRAMS = BUILD / "out/cp/tests/unit"
NAMES = "test-store", "test-store-faults", "test-store-races"


@pytest.mark.parametrize(
    ("program", "case"), [(name, case) for name in NAMES for case in unit.cases(PROGRAMS / name)]
)
def test_unit(program, case):
    unit.run(PROGRAMS / program, case, seed=1)


@pytest.mark.parametrize("seed", [2, 3, 4])
def test_the_store_follows_the_model_with_other_seeds(seed):
    unit.run(PROGRAMS / "test-store", "/random/store-follows-model", seed)
