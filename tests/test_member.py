# SPDX-License-Identifier: GPL-2.0-or-later
"""A member of a group loads its checkpoints while it is one."""

from contextlib import ExitStack

import pytest

from rig import group
from rig.bare import MIB, Bare, Workload
from rig.oracle import assert_state, state
from rig.vm import VM

WORK = Workload(mib=4, pages=100, work_us=200)


@pytest.fixture
def members(store, accel):
    """Two stopped VMs with like hardware, and the state() that each has in checkpoint 1."""
    with ExitStack() as stack:
        vms = {name: stack.enter_context(VM(WORK.args(accel))) for name in "ab"}
        for name, vm in vms.items():
            Bare(vm).wait_rounds()
            vm.qmp("stop")
            vm.qmp("start-cp", store=str(store), member=name)
        group.checkpoint(vms.values())
        for name, vm in vms.items():
            vm.write_memory(MIB // 2, name.encode())
        assert group.checkpoint(vms.values()) == 1
        yield vms, {name: state(vm) for name, vm in vms.items()}


def test_loads_of_different_members_do_not_mix(members):
    vms, states = members
    for name in "abbaab":
        vms["a"].qmp("load-cp", id=1, member=name)
        assert_state(vms["a"], states[name])


def test_writes_before_its_first_checkpoint_are_undone(members, store):
    vms, states = members
    vm = vms["a"]
    vm.qmp("stop-cp")
    vm.qmp("start-cp", store=str(store), member="a")
    for _ in range(2):
        # QEMU puts off the end of a dirty log until the VM runs.
        vm.qmp("cont")
        vm.qmp("stop")
        vm.write_memory(MIB // 2, b"later")
        vm.qmp("load-cp", id=1)
        assert_state(vm, states["a"])
