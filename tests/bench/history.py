# SPDX-License-Identifier: GPL-2.0-or-later
"""A simulated week of checkpoints a second apart, thinned by age."""

import subprocess
from pathlib import Path

from bench.measure import target
from rig.paths import BUILD

DAYS = 7
PER_DAY = 24 * 60 * 60
TARGET = 1.25


def bench(folder: Path) -> bool:
    argv = [str(BUILD / "out/cp/tests/bench/thin-store"), str(folder / "week.cp"), str(DAYS)]
    costs = []
    print("CPU time for each checkpoint, in microseconds")
    print("Day   Rules   Drops  Collections  Checkpoints left")
    for day, line in enumerate(subprocess.check_output(argv, text=True).splitlines(), 1):
        *parts, left = map(int, line.split())
        rules, drops, collections = (us / PER_DAY for us in parts)
        print(f"{day:3}{rules:8.1f}{drops:8.1f}{collections:13.1f}{left:18}")
        costs.append(sum(parts))
    # The first day has fewer checkpoints to keep.
    return target("Retention for each checkpoint, day 7 / day 2", costs[-1] / costs[1], TARGET)
