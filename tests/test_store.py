# SPDX-License-Identifier: GPL-2.0-or-later
"""Runs the cases of unit/, which are built with sanitizers, with fixed seeds."""

import re
import subprocess

import pytest

from rig.paths import BUILD

PROGRAMS = BUILD / "out/cp/tests/unit"
# GCC 12's TSan cannot start where a newer kernel puts libraries, nor see into GLib's allocator.
WRAPPER = ["setarch", "--addr-no-randomize", "env", "G_SLICE=always-malloc"]


def cases(program):
    listing = subprocess.check_output([*WRAPPER, PROGRAMS / program, "-l"], text=True)
    # Newer GLib lists them as comments.
    found = re.findall(r"^(?:# )?(/\S+)$", listing, re.MULTILINE)
    assert found, listing
    return [(program, case) for case in found]


def run(program, case, seed):
    result = subprocess.run(
        [*WRAPPER, PROGRAMS / program, "-p", case, f"--seed=R02S{seed:032x}"],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"ok 1 {case}\n" in result.stdout


@pytest.mark.parametrize(
    ("program", "case"),
    [case for kind in ("", "-faults", "-races") for case in cases(f"test-store{kind}")],
)
def test_unit(program, case):
    run(program, case, seed=1)


@pytest.mark.parametrize("seed", [2, 3, 4])
def test_the_store_follows_the_model_with_other_seeds(seed):
    run("test-store", "/random/store-follows-model", seed)
