# SPDX-License-Identifier: GPL-2.0-or-later
"""A worker keeps its QEMU and the translated code from one interval to the next."""

import os
import re
import shlex
import signal
from contextlib import closing

import pytest

from rig import lab
from rig.paths import PROGRAMS, QEMU
from rig.vm import VM
from rig.wait import wait_until
from test_lab_exact import recorded

ROUNDS = 5
TOP, ADD_UP = 0x100100, 0x101000
# Each round says its letter, and changes a function between two calls of it.
GUEST = """
        mov $'a', %bl; jmp top; .org 0x100
    top: call add_up; incl add_up + 2; call add_up
        mov $0x3f8, %dx; mov %bl, %al; out %al, %dx; inc %bl
        mov $0x200000, %esi; mov $2000, %ecx
    1:  add %edi, (%esi); add $64, %esi; loop 1b
        jmp top
        .org 0x1000
    add_up: add $1000, %edi; ret
"""
PLUGINS = [arg for name in lab.PLUGINS for arg in ("--plugin", name)]
ONE_EACH = "--", "-name", "a QEMU for each interval"


@pytest.fixture(scope="module")
def rounds(tmp_path_factory):
    """Interval 0 is the boot, and each later one a round.  Also QEMU's arguments."""
    folder = tmp_path_factory.mktemp("rounds")
    args = lab.assembled(folder, GUEST)
    with recorded(folder / "run.cp", [*args, "-S"], 0) as vm, closing(vm.debugger()) as gdb:
        for _ in range(ROUNDS + 1):
            lab.run_until(vm, gdb, TOP)
            vm.qmp("take-cp")
            lab.run_until(vm, gdb, ADD_UP)
    return folder / "run.cp", args


@pytest.fixture
def started(tmp_path, monkeypatch):
    """A function that lists the QEMUs that qemu-lab has started, by their pids."""
    programs, log = tmp_path / "programs", tmp_path / "started"
    programs.mkdir()
    log.touch()
    for name in "qemu-cp", "plugins":
        (programs / name).symlink_to(PROGRAMS / name)
    script = f'#!/bin/sh\necho $$ >>{shlex.quote(str(log))}\nexec {shlex.quote(str(QEMU))} "$@"\n'
    (programs / QEMU.name).write_text(script)
    (programs / QEMU.name).chmod(0o700)
    monkeypatch.setenv("QEMU_CP_PROGRAMS", str(programs))
    return lambda: list(map(int, log.read_text().split()))


def files(out):
    found = {str(path.relative_to(out)): path.read_bytes() for path in out.glob("intervals/*/*")}
    for name, data in found.items():
        if name.endswith("bbv.counts"):
            found[name] = sorted(data[at : at + 24] for at in range(0, len(data), 24))
    return {name: data for name, data in found.items() if not name.endswith("interval.json")}


@pytest.mark.parametrize(
    "choice",
    [[], ["--intervals", "1,3,5", "--warmup", 0], ["--intervals", "2,3,5", "--warmup", 1]],
    ids=["all", "some", "warm-ups"],
)
def test_one_qemu_writes_what_one_for_each_interval_would(rounds, started, choice, tmp_path, out):
    args = *PLUGINS, *choice, "-j", 1, "--retries", 0
    kept = lab.simulate(rounds[0], out, *args)
    assert len(started()) == 1
    assert not lab.processes_in(out)
    fresh = lab.simulate(rounds[0], tmp_path / "fresh", *args, *ONE_EACH)
    assert len(started()) > 1 + len(fresh["intervals"])
    assert (kept["ends"], kept["vcpus"]) == (fresh["ends"], fresh["vcpus"])
    assert files(out) == files(tmp_path / "fresh")
    assert lab.trace(out / "cpu0.champsim.xz") == lab.trace(tmp_path / "fresh/cpu0.champsim.xz")
    assert files(out)["intervals/3/serial.log"].endswith(b"c")


def test_a_kept_qemu_that_dies_is_replaced(store, started, out):
    args = "--json", "simulate", store, "--out", out, "--follow", "-j", 1, "--retries", 0
    with lab.started(*args) as process:
        with recorded(store, lab.ticks_args(length="endless"), 0) as vm:
            vm.qmp("take-cp")
            wait_until((out / "intervals/0").exists, "the first interval", 300)
            os.kill(started()[-1], signal.SIGKILL)
            vm.qmp("take-cp")
        assert process.wait(300) == 0
    assert set(lab.result(out)["ends"]) == {"exact"}


def test_a_load_after_a_replay_keeps_code_and_undoes_other_writes(rounds):
    def run_to(id):
        vm.qmp("run-to-cp", id=id)
        assert vm.wait_event("CP_REACHED")["data"]["end"] == "exact"
        return re.search(r"TB flush count +(\d+)", vm.hmp("info jit"))[1]

    store, args = rounds
    replay = "-icount", "shift=2,rr=replay", "-rtc", "clock=vm", "-S"
    with VM([*args, *replay, "-load-cp", f"store={store},id=1"]) as vm:
        flushes = run_to(2)
        vm.write_memory(15 << 20, b"x")
        vm.qmp("load-cp", id=4)
        assert vm.read_memory(15 << 20, 1) == b"\0"
        assert run_to(5) == flushes
