# SPDX-License-Identifier: GPL-2.0-or-later
"""A Slurm whose controller does not answer, played by scripts."""

import os
from types import SimpleNamespace

import pytest

from qemu_lab import slurm
from qemu_lab.errors import LabError


def test_squeue_may_fail_for_ten_minutes_on_end(tmp_path, monkeypatch):
    def install(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    def ask(minute, answers):
        install("squeue", "true" if answers else "echo timed out >&2; exit 1")
        clock.monotonic = lambda: 60.0 * minute
        runner.wait()

    for name in "sbatch", "scontrol", "scancel":
        install(name, "true")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    clock = SimpleNamespace(sleep=lambda seconds: None)
    monkeypatch.setattr(slurm, "time", clock)
    runner = slurm.Slurm(tmp_path, None, [])
    for minute in range(1, 20):
        ask(minute, answers=minute == 9)
    with pytest.raises(LabError, match="squeue failed: timed out"):
        ask(21, answers=False)
