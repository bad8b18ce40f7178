# SPDX-License-Identifier: GPL-2.0-or-later
"""Rollbacks under AMD's KVM, with what only that can run."""

import os
import re
import time

import pytest

from rig import firmware, guests
from rig.bare import tsc_hz
from rig.firmware import DEADLINE_TICKS, Deadline, Order, order, report, wait_more
from rig.linux import Linux, linux_args
from rig.nested import nested
from rig.oracle import load_args, start
from rig.vm import VM
from rig.wait import wait_until

ROLLBACKS = int(os.environ.get("NESTED_ROLLBACKS", "100"))

# One outer guest serves them all.
pytestmark = pytest.mark.xdist_group("nested-rollback")


@pytest.fixture(scope="module")
def outer(tmp_path_factory):
    with nested(tmp_path_factory.mktemp("nested"), ram_mib=768) as place:
        yield place


def load_kvm(place, npt="Y"):
    place.outer.run(f"rmmod kvm_amd && insmod /lib/kvm-amd.ko npt={'NY'.index(npt)}")
    assert place.outer.run("cat /sys/module/kvm_amd/parameters/npt") == npt


def mapper_args(accel):
    return [
        *linux_args(accel, ram=128, nic=None),
        *("-initrd", guests.built("mapper") / "initrd.cpio", "-bios", "qboot.rom"),
    ]


@pytest.fixture(scope="module")
def mapping_linux(outer):
    """A store of Linux that runs the mapper.  It boots much sooner under plain TCG."""
    store = outer.folder / "mapper.cp"
    with VM(mapper_args("tcg")) as vm:
        guest = Linux(vm)
        guest.wait_boot()
        guest.run("mapper >/dev/ttyS0 2>&1 &")
        wait_until(lambda: "<right>" in vm.console.text(), "the mapper")
        start(vm, store)
    outer.push(store)
    return store


@pytest.mark.parametrize("npt", ["N", "Y"])
def test_linux_is_right_after_each_rollback_under_real_kvm(outer, mapping_linux, npt):
    load_kvm(outer, npt)
    with VM([*mapper_args("kvm"), *load_args(mapping_linux)], place=outer) as vm:

        def wait_verdicts():
            since = vm.console.position

            def right():
                text = vm.console.text(since)
                assert not re.search("<wrong|segfault|BUG|Oops|panic", text), text
                return text.count("<right>") >= 2

            wait_until(right, "the mapper's verdicts", 120)

        wait_verdicts()
        start(vm, None)
        for _ in range(ROLLBACKS):
            vm.qmp("load-cp")
            wait_verdicts()


def roll_back_without_a_reset(vm):
    vm.qmp("load-cp")
    assert not vm.qmp("query-cp")["load"]["reset"]


def test_a_rollback_takes_back_the_msrs_that_hyper_v_shares_among_vcpus(outer):
    load_kvm(outer)
    with VM([*firmware.args("kvm"), "-cpu", "qemu64,hv-time"], place=outer) as vm:
        wait_more(vm)
        order(vm, Order.READ_TSC_PAGE)
        start(vm, None)
        order(vm, Order.SET_TSC_PAGE)
        assert wait_more(vm).tsc_page
        roll_back_without_a_reset(vm)
        assert not wait_more(vm).tsc_page


def test_a_rollback_leads_out_of_a_guest_of_the_guest(outer):
    load_kvm(outer)
    with VM([*firmware.args("kvm"), "-cpu", "qemu64,+svm"], place=outer) as vm:
        wait_more(vm)
        order(vm, Order.ENABLE_SVM)
        wait_more(vm)
        start(vm, None)
        order(vm, Order.ENTER_GUEST)
        wait_more(vm, "stuck")
        roll_back_without_a_reset(vm)
        assert "DS =0000" in vm.hmp("info registers")
        assert not wait_more(vm).stuck


def test_a_deadline_of_the_tsc_does_not_pass_while_a_loaded_vm_is_paused(outer):
    load_kvm(outer)
    cpu = ["-cpu", "qemu64,x2apic=on,tsc-deadline=on"]
    with VM([*firmware.args("kvm"), *cpu], place=outer) as vm:
        wait_more(vm)
        order(vm, Order.SET_DEADLINE)
        wait_until(lambda: report(vm).deadline, "the guest to set it")
        vm.qmp("stop")
        start(vm, None)
        roll_back_without_a_reset(vm)
        time.sleep(DEADLINE_TICKS / tsc_hz())
        vm.qmp("cont")
        assert wait_more(vm, "stuck").deadline == Deadline.ON_TIME
