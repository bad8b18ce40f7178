# SPDX-License-Identifier: GPL-2.0-or-later
"""Jobs on one machine share RAM where that saves much of it, and get the same results."""

import shlex
from contextlib import closing

import pytest

from rig import lab
from rig.deny import denying
from rig.host import has_userfaultfd
from rig.paths import PROGRAMS, QEMU
from test_lab_exact import recorded
from test_lab_kept import ONE_EACH, files

TOP, END = 0x100100, 0x100200
ROUNDS = 5
# It numbers 160 MiB of pages once.  Then each round changes so many of them.
GUEST = """
        mov $0x1000000, %esi; mov $40960, %ecx
    1:  mov %esi, (%esi); add $4096, %esi; loop 1b
        jmp top; .org 0x100
    top: mov $0x1000000, %esi; mov ${pages}, %ecx
    1:  incl (%esi); add (%esi), %eax; add $4096, %esi; loop 1b
        mov $0x3f8, %dx; out %al, %dx
        jmp end; .org 0x200
    end: jmp top
"""
ARGS = "--plugin", "insn", "--plugin", "bbv", "--intervals", "1-5", "--warmup", 0, "--retries", 0


def record(folder, pages):
    args = [*lab.assembled(folder, GUEST.format(pages=pages)), "-m", "192", "-S"]
    with recorded(folder / "run.cp", args, 0) as vm, closing(vm.debugger()) as gdb:
        for _ in range(ROUNDS + 1):
            lab.run_until(vm, gdb, TOP)
            vm.qmp("take-cp")
            lab.run_until(vm, gdb, END)
    return folder / "run.cp"


@pytest.fixture(scope="module")
def steady(tmp_path_factory):
    return record(tmp_path_factory.mktemp("steady"), 100)


@pytest.fixture
def watch(tmp_path, monkeypatch):
    """Call it with a wrapper for QEMU.  Its result tells of each QEMU whether it shared RAM."""

    def watch(wrapper=()):
        programs, log = tmp_path / "programs", tmp_path / "started"
        programs.mkdir()
        for name in "qemu-cp", "plugins":
            (programs / name).symlink_to(PROGRAMS / name)
        command = shlex.join([*wrapper, str(QEMU)])
        script = f'#!/bin/sh\necho "$*" >>{shlex.quote(str(log))}\nexec {command} "$@"\n'
        (programs / QEMU.name).write_text(script)
        (programs / QEMU.name).chmod(0o700)
        monkeypatch.setenv("QEMU_CP_PROGRAMS", str(programs))
        return lambda: ["share-ram=on" in line for line in log.read_text().splitlines()]

    return watch


def test_kept_qemus_share_and_write_what_a_single_one_does(steady, watch, out, tmp_path):
    shared = watch()
    result = lab.simulate(steady, out, *ARGS, "-j", 2)
    assert shared() == [False, True, True], "the probe, and two workers"
    assert set(result["ends"]) == {"exact"}
    lab.simulate(steady, tmp_path / "alone", *ARGS, "-j", 1)
    assert shared()[3:] == [False]
    assert files(out) == files(tmp_path / "alone")


@pytest.mark.parametrize("lazy", [False, True])
def test_a_qemu_for_each_job_shares_only_if_it_cannot_load_lazily(steady, watch, out, lazy):
    if lazy and not has_userfaultfd():
        pytest.skip("no userfaultfd")
    shared = watch([] if lazy else denying("userfaultfd"))
    assert set(lab.simulate(steady, out, *ARGS, "-j", 2, *ONE_EACH)["ends"]) == {"exact"}
    assert shared() == [False] + [not lazy] * ROUNDS


def test_jobs_with_little_in_common_do_not_share(watch, out, tmp_path):
    store = record(tmp_path, 30_000)
    shared = watch()
    assert set(lab.simulate(store, out, *ARGS, "-j", 2)["ends"]) == {"exact"}
    assert shared() == [False, False]
