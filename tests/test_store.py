# SPDX-License-Identifier: GPL-2.0-or-later
"""Runs the cases of unit/test-store.c, with fixed seeds."""

import subprocess

import pytest

from rig.paths import BUILD


@pytest.mark.parametrize(
    ("case", "seed"),
    [("history", 1), ("history", 2), ("deduplication", 1), ("damage", 1), ("labels", 1)],
)
def test_store(case, seed, tmp_path):
    result = subprocess.run(
        [
            BUILD / "out/cp/tests/unit/test-store",
            "-p",
            f"/store/{case}",
            f"--seed=R02S{seed:032x}",
            tmp_path,
        ],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"ok 1 /store/{case}" in result.stdout
