# SPDX-License-Identifier: GPL-2.0-or-later
"""run-to-cp: where it may start, cancelling it, and what counts as an instruction."""

import pytest

from rig import lab, tool
from rig.bare import Bare
from rig.oracle import load_args, needs_kvm, start, take
from rig.qmp import CommandError
from rig.vm import VM
from rig.wait import wait_until

FREELY = ["-icount", "shift=0,rr=record", "-S"]


def run_to(vm, id, **more):
    vm.qmp("run-to-cp", id=id, **more)
    reached = vm.wait_event("CP_REACHED")["data"]
    return reached["end"], reached["instructions"]


def run_a_little(vm):
    vm.qmp("cont")
    Bare(vm).wait_rounds(1)
    vm.qmp("stop")


def reset(vm):
    vm.qmp("system_reset")
    vm.wait_event("RESET")


def run_out(vm):
    assert run_to(vm, 6, max_instructions=100) == ("bounded", 100)


@pytest.mark.parametrize("move", [run_a_little, reset, run_out])
def test_a_run_starts_only_at_a_checkpoint(timeless, serial, move):
    with VM([*lab.TIMELESS.args("tcg"), *FREELY, *load_args(timeless, 0)]) as vm:
        move(vm)
        with pytest.raises(CommandError, match="use load-cp"):
            vm.qmp("run-to-cp", id=6, max_instructions=100)
        vm.qmp("load-cp", id=0)
        assert run_to(vm, 6) == ("matched", lab.result(serial)["instructions"])


@pytest.fixture(scope="module")
def copying(tmp_path_factory):
    """A guest that moves strings for ever, and a checkpoint that it can never reach."""
    folder = tmp_path_factory.mktemp("copying")
    code = "1: mov $0x200000, %edi; mov $100, %ecx; rep stosb; incl 0x300000; jmp 1b"
    guest = lab.assembled(folder, code)
    with VM(guest) as vm:
        wait_until(lambda: any(vm.read_memory(0x300000, 4)), "the guest to run")
        vm.qmp("stop")
        start(vm, folder / "run.cp")
        vm.write_memory(0x400000, b"x")
        take(vm)
        vm.kill()
    return [*guest, *FREELY, *load_args(folder / "run.cp", 0)]


@pytest.mark.parametrize("paused", [False, True])
def test_a_run_can_be_cancelled(copying, paused):
    with VM(copying) as vm:
        vm.qmp("run-to-cp", id=1)
        wait_until(lambda: vm.qmp("query-cp")["instructions"], "the run to get on")
        if paused:
            vm.qmp("stop")
        assert vm.hmp("cancel-run-to-cp") == ""
        reached = vm.wait_event("CP_REACHED")["data"]
        assert (reached["end"], reached["reason"]) == ("failed", "it was cancelled")
        assert not vm.qmp("query-status")["running"]
        with pytest.raises(CommandError, match="No run-to-cp"):
            vm.qmp("cancel-run-to-cp")
        vm.qmp("load-cp", id=0)
        assert run_to(vm, 1, max_instructions=1000) == ("bounded", 1000)


def test_a_budget_can_count_a_string_instruction_once_as_a_pmu_does(copying):
    def turns(**more):
        vm.qmp("load-cp", id=0)
        before = int.from_bytes(vm.read_memory(0x300000, 4), "little")
        assert run_to(vm, 1, max_instructions=5250, **more)[0] == "bounded"
        return (int.from_bytes(vm.read_memory(0x300000, 4), "little") - before) % 2**32

    with VM(copying) as vm:
        assert turns(rep_once=True) == pytest.approx(5250 / 5, abs=1)
        assert turns() == pytest.approx(5250 / 105, abs=1)


@needs_kvm
def test_a_checkpoint_has_a_count_or_the_status_says_why_not(store):
    with VM(lab.TIMELESS.args("kvm")) as vm:
        Bare(vm).wait_rounds()
        start(vm, store)
        Bare(vm).wait_rounds()
        take(vm)
        why = vm.qmp("query-cp").get("no-count")
        assert bool(why) != bool(tool.query("list", store)[1].get("instructions"))
        assert (why or "") in vm.hmp("info cp")
