# SPDX-License-Identifier: GPL-2.0-or-later
"""TCG does what the host's CPU does, for random instructions that the scanner lets run.

INSNS_COUNT and INSNS_SEED make a longer run, or another.
"""

import os

import pytest

from rig import insns
from rig.oracle import needs_kvm

COUNT = int(os.environ.get("INSNS_COUNT", 5000))
SEED = int(os.environ.get("INSNS_SEED", 1))


@needs_kvm
@pytest.mark.parametrize("cpu", ["max", "qemu64"])
def test_tcg_follows_the_hardware(cpu, tmp_path):
    with insns.pair(tmp_path, cpu) as pair:
        if differences := pair.compare(SEED, COUNT):
            lines = [f"{d.code.hex()} ({pair.name(d)}): {', '.join(d.parts)}" for d in differences]
            pytest.fail("\n".join([*lines, "The first:", pair.explain(SEED, differences[0])]))
        assert pair.completed > 0.8 * COUNT * insns.TRIALS


def test_tcg_keeps_its_results_for_older_logs(tmp_path):
    """This also shows that the comparison finds a difference."""
    with insns.pair(tmp_path, "qemu64", follow=False) as pair:
        differing = {pair.name(d): d.parts for d in pair.compare(1, 1500)}
    for name, part in ("addp", "vectors"), ("mulp", "mxcsr"), ("tzcnt", "regs"):
        assert any(name in text and part in parts for text, parts in differing.items()), name
