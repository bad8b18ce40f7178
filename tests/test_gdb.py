# SPDX-License-Identifier: GPL-2.0-or-later
"""Checkpoints and gdb leave each other alone."""

from contextlib import closing

from rig.bare import Bare, Workload
from rig.oracle import load_args, needs_kvm, start, take
from rig.vm import VM
from rig.wait import wait_until

TWO = Workload(mib=1, pages=20, cpus=2, ram_mib=32)
ENTRY = 0x10000C  # the guest's first instruction, which does not run again
INT3 = b"\xcc"


@needs_kvm
def test_a_software_breakpoint_is_in_no_checkpoint_and_outlasts_loads(store):
    with VM(TWO.args("kvm")) as vm:
        Bare(vm).wait_running()
        own = vm.read_memory(ENTRY, 1)
        before = start(vm, store)["id"]
        with closing(vm.debugger()) as gdb:
            gdb.set_breakpoint(ENTRY)
            gdb.resume()
            during = take(vm)["id"]
            assert vm.read_memory(ENTRY, 1) == INT3 != own
            for id in before, during, during:
                vm.qmp("load-cp", id=id)
                assert vm.read_memory(ENTRY, 1) == INT3
            after = take(vm)["id"]
            vm.qmp("stop")
            gdb.remove_breakpoint(ENTRY)
            assert vm.read_memory(ENTRY, 1) == own
            vm.qmp("load-cp", id=during)
            assert vm.read_memory(ENTRY, 1) == own
    for id in during, after:
        with VM([*TWO.args("kvm"), "-S", *load_args(store, id)]) as vm:
            assert vm.read_memory(ENTRY, 1) == own


def test_a_vcpu_that_gdb_has_not_resumed_stays_stopped(accel):
    with VM(TWO.args(accel)) as vm:
        guest = Bare(vm)
        guest.wait_rounds()
        with closing(vm.debugger()) as gdb:
            before = guest.mailbox().cpus

            def moved():
                return [i for i, cpu in enumerate(guest.mailbox().cpus) if cpu != before[i]]

            gdb.resume(thread=1)
            # The guest numbers its vCPUs in the order in which they come up.
            (runner,) = wait_until(moved, "a vCPU to run")
            start(vm, None)
            for command in "take-cp", "load-cp", "take-cp":
                vm.qmp(command)
                goal = guest.mailbox().cpus[runner].rounds + 500
                wait_until(lambda goal=goal: guest.mailbox().cpus[runner].rounds > goal, "rounds")
                assert moved() == [runner]
            vm.qmp("stop")
            gdb.resume()
            assert not guest.wait_rounds().mismatches
