# SPDX-License-Identifier: GPL-2.0-or-later
"""A guess is never the result of a simulation, unless --estimate asks for one."""

from dataclasses import replace

import pytest

from qemu_lab.rate import GIVE_UP_AT, SEARCH_MIPS, Pace, Rate
from qemu_lab.task import Interval
from rig import lab, tool
from rig.bare import Bare
from rig.oracle import needs_kvm, start, take
from rig.vm import VM
from rig.wait import wait_until

READS_CLOCK = replace(lab.TIMELESS, timeless=False)


def record(store, workload, count):
    """The guest has run in every interval, however busy the host is."""
    with VM(workload.args("tcg")) as vm:
        Bare(vm).wait_rounds()
        start(vm, store)
        for _ in range(count):
            Bare(vm).wait_rounds()
            take(vm)
        vm.kill()


@pytest.fixture(scope="module")
def unmatched(tmp_path_factory):
    store = tmp_path_factory.mktemp("unmatched") / "run.cp"
    record(store, READS_CLOCK, GIVE_UP_AT + 3)
    return store


def test_a_guessed_budget_fails_until_it_is_asked_for(unmatched, out):
    args = "--to", 2, "--mips", 10, "--plugin", "bbv"
    done = lab.run("simulate", unmatched, "--out", out, *args, status=1)
    assert "--exact" in done.stderr and "--estimate" in done.stderr
    result = lab.result(out)
    assert (result["ends"], result["instructions"], result["complete"]) == ({"failed": 2}, 0, False)
    assert not (out / "vectors.bb").exists()

    estimated = lab.simulate(unmatched, out, *args, "--estimate")
    assert estimated["ends"] == {"bounded": 2}
    # Estimates that are there already are neither taken for results nor thrown away.
    assert "--estimate" in lab.simulate(unmatched, out, *args, status=1)["error"]
    assert lab.simulate(unmatched, out, *args, "--estimate") == estimated


def test_searches_that_keep_missing_are_given_up(unmatched, out):
    intervals = lab.simulate(unmatched, out, "--mips", 10, "-j", 1, status=1)["intervals"]
    assert {interval["end"] for interval in intervals} == {"failed"}
    assert [len(interval["attempts"]) for interval in intervals] == [1] * GIVE_UP_AT + [0] * 3


def test_searches_go_on_while_they_are_too_short_to_tell_or_mostly_match():
    rate = Rate(None, estimate=False)
    for _ in range(100):
        rate.note_miss(Pace(SEARCH_MIPS[0], "assumed"))
    for _ in range(2 * GIVE_UP_AT):
        rate.note_match(Interval(0, 1, 10**9, 10**9, None, None), 10**9, 0)
    for _ in range(2 * GIVE_UP_AT - 1):
        rate.note_miss(Pace(1000, "matched"))
    assert not rate.refusal("search", False)
    rate.note_miss(Pace(1000, "matched"))
    assert rate.refusal("search", False)


def test_a_vcpu_that_never_ran_is_not_matched(store, out, tmp_path):
    gdb = tmp_path / "gdb"
    args = [*replace(lab.TIMELESS, cpus=2).args("tcg"), "-gdb", f"unix:{gdb},server=on,wait=off"]
    with VM(args) as vm:
        Bare(vm).wait_rounds()
        with lab.stepper(gdb) as step:
            start(vm, store)
            for _ in range(20):
                step()
            take(vm)
            vm.kill()
    assert lab.simulate(store, out, status=1)["ends"] == {"failed": 1}
    (interval,) = lab.simulate(store, out, "--estimate")["intervals"]
    assert interval["end"] == "bounded" and "same registers" in interval["reason"]


def test_a_guest_that_spins_is_not_matched(store, out, tmp_path):
    with VM(lab.assembled(tmp_path, "incl 0x200000; jmp .")) as vm:
        wait_until(lambda: any(vm.read_memory(0x200000, 1)), "the guest to spin")
        vm.qmp("start-cp", store=str(store), interval=1000, count=3)
        vm.wait_event("CP_COMPLETED", id=2)
    assert lab.simulate(store, out, "--from", 1, "--mips", 10, status=1)["ends"] == {"failed": 1}


def test_run_records_exactly_whatever_its_arguments_say_of_kvm(out):
    args = *lab.ticks_args("kvm"), "-cpu", "host"
    done = lab.run("run", "--out", out, "--interval", 500, "--", *args)
    assert "-cpu max" in done.stderr
    assert set(lab.result(out)["ends"]) == {"exact"}


@needs_kvm
def test_run_keeps_to_kvm_for_an_estimate(out):
    args = "--out", out, "--interval", 0, "--estimate", "--mips", 10
    assert "exact" not in lab.query("run", *args, "--", *lab.ticks_args("kvm"))["ends"]
    assert tool.query("info", out / "run.cp")["machine"]["accel"] == "kvm"


@pytest.mark.parametrize("smp", ["2", "cores=2,sockets=1"])
def test_run_is_exact_with_several_vcpus(out, smp):
    result = lab.query("run", "--out", out, "--", *lab.ticks_args(), "-smp", smp)
    assert set(result["ends"]) == {"exact"}
