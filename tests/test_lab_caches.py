# SPDX-License-Identifier: GPL-2.0-or-later
"""Caches of any shape miss in jobs that start cold as they do in a serial run."""

import random
from contextlib import closing

import pytest

from rig import lab
from test_lab_exact import recorded

INTERVALS = 10


@pytest.fixture(scope="module")
def scattered(tmp_path_factory):
    """Two vCPUs that read the same 16 KiB at random, and its first lines most."""
    folder = tmp_path_factory.mktemp("scattered")
    read = """
        imul $1103515245, %edx; add $12345, %edx; mov %edx, %ebx; shr $18, %ebx
        mov %edx, %ecx; shr $14, %ecx; and $3, %cl; shr %cl, %ebx
    """
    code = f"""
        mov $second, %esi; mov $0x8000, %edi; mov $128, %ecx; rep movsb
        movl $0xc4500, 0xfee00300; movl $0xc4608, 0xfee00300
        jmp 1f; .org 0x100
    1:  mov $300, %esi
    2:  {read}
        mov 0x40000(%ebx), %al; dec %esi; jnz 2b; pause; jmp 1b
        .code16
    second: mov $0x4000, %ax; mov %ax, %ds; mov $77, %dx
    1:  mov $300, %si
    2:  {read}
        mov (%bx), %al; dec %si; jnz 2b; pause; jmp 1b
    """
    args = [*lab.assembled(folder, code), "-smp", "2", "-S"]
    with recorded(folder / "run.cp", args, 0) as vm, closing(vm.debugger()) as gdb:
        for address in (0x8008, 0x100100) * (INTERVALS // 2):
            lab.run_until(vm, gdb, address)
            vm.qmp("take-cp")
    return folder / "run.cp"


def geometry(pick, name):
    line = pick.choice([32, 64, 64])
    options = ["cache", f"name={name}", f"line={line}"]
    for level, most_sets in [("l1i", 2), ("l1d", 8), ("l2", 24), ("l3", 48)][: pick.choice([3, 4])]:
        sets, ways = pick.randint(1, most_sets), pick.choice([1, 2, 3, 4, 8])
        options += [f"{level}-size={line * sets * ways}", f"{level}-ways={ways}"]
    return ",".join(options)


@pytest.mark.parametrize("more", [[], ["--warmup", 1], ["--slice", 5003]], ids=str)
def test_every_level_has_the_serial_misses(scattered, tmp_path, out, more):
    pick = random.Random(len(str(more)))
    plugins = [arg for name in range(24) for arg in ("--plugin", geometry(pick, name))]
    span = "--checkpoints", f"0,{INTERVALS}"
    serial = lab.simulate(scattered, tmp_path / "serial", *plugins, *span)
    parts = lab.simulate(scattered, out, *plugins, "--to", INTERVALS, *more)
    assert all(vcpu["metrics"]["0.l2-misses"] for vcpu in serial["vcpus"])
    assert len(parts["intervals"]) >= INTERVALS
    assert (parts["metrics"], parts["vcpus"]) == (serial["metrics"], serial["vcpus"])


def test_a_serial_run_from_a_later_checkpoint_is_warmed_up(scattered, tmp_path, out):
    cache = "--plugin", "cache"
    span = "--checkpoints", f"2,{INTERVALS}"
    whole = lab.simulate(scattered, tmp_path / "whole", *cache, "--checkpoints", f"0,2,{INTERVALS}")
    later = lab.simulate(scattered, out, *cache, *span)
    assert later["metrics"] == whole["intervals"][1]["metrics"]
    cold = lab.simulate(scattered, tmp_path / "cold", *cache, *span, "--warmup", 0)
    assert cold["metrics"]["l2-misses"] > later["metrics"]["l2-misses"]
    assert cold["warm-up"]["doubt"] > later["warm-up"]["doubt"] == 0
