# SPDX-License-Identifier: GPL-2.0-or-later
"""State that lives in KVM, in TCG or in the main loop is saved, and a load replaces it."""

import struct
from contextlib import closing

import pytest

from rig import firmware, lab
from rig.firmware import STI_OFFSET, TIMER_HZ, TIMER_START, Order, order, report, wait_more
from rig.oracle import completed, load_args, needs_kvm, start, take
from rig.vm import VM
from rig.wait import wait_until

RIP, FLAGS = 16, 17
INTERRUPTS_ON = 0x202


def test_a_reset_that_the_guest_has_asked_for_is_in_the_checkpoint(accel, store):
    with VM(firmware.args(accel)) as vm:
        wait_more(vm)
        order(vm, Order.RESET)
        wait_more(vm, "boots")
        vm.qmp("start-cp", store=str(store), interval=1, count=20)
        ids = [completed(vm)["id"] for _ in range(20)]
        assert not wait_more(vm, "boots").stuck
    for id in ids[-3:]:
        with VM([*firmware.args(accel), "-S", *load_args(store, id)]) as vm:
            vm.qmp("cont")
            wait_until(lambda: vm.events("RESET") or report(vm).stuck, "a reset")
            assert not report(vm).stuck
    with VM([*firmware.args(accel), "-S", "-no-reboot", "-no-shutdown"]) as vm:
        for id in ids:
            vm.qmp("load-cp", store=str(store), id=id)
            assert vm.qmp("query-status")["status"] == "paused"
            boots = report(vm).boots
            vm.qmp("cont")
            vm.wait_event("SHUTDOWN", reason="guest-reset")
            wait_until(lambda: not vm.qmp("query-status")["running"], "the VM to stop")
            assert report(vm).boots <= boots + 1 and not report(vm).stuck


def test_a_reset_that_the_undone_run_has_asked_for_is_dropped(accel):
    with VM(firmware.args(accel)) as vm:
        wait_more(vm)
        start(vm, None)
        for _ in range(30):
            order(vm, Order.RESET)
            wait_more(vm, "boots")
            vm.qmp("load-cp")
            assert wait_more(vm).boots == 1


def test_a_write_that_kvm_has_queued_belongs_to_its_run(accel, store):
    with VM(firmware.args(accel)) as vm:
        wait_more(vm)
        start(vm, store)
        order(vm, Order.SELECT_OTHER)
        wait_more(vm, "stuck")
        take(vm)
    with VM([*firmware.args(accel), *load_args(store)]) as vm:
        assert vm.hmp("i/b 0x71").split()[-1] == hex(firmware.OTHER_CMOS_BYTE)


def step_over_sti(gdb):
    gdb.set_register(FLAGS, 2, size=4)
    gdb.set_register(RIP, STI_OFFSET)
    gdb.step()
    assert gdb.register(RIP) == STI_OFFSET + 1


def interrupted_at(vm):
    vm.qmp("cont")
    return wait_until(lambda: report(vm).interrupted_at, "the interrupt")


def raise_interrupt(vm):
    wait_more(vm)
    order(vm, Order.RAISE_INTERRUPT)
    wait_more(vm, "stuck")


@needs_kvm
def test_a_rollback_ends_the_interrupt_shadow_of_the_undone_run():
    with VM(firmware.args("kvm")) as vm:
        raise_interrupt(vm)
        with closing(vm.debugger()) as gdb:
            gdb.set_register(RIP, STI_OFFSET + 1)
            gdb.set_register(FLAGS, INTERRUPTS_ON, size=4)
            start(vm, None)
            step_over_sti(gdb)
        vm.qmp("load-cp")
        assert interrupted_at(vm) == STI_OFFSET + 1


@needs_kvm
def test_a_checkpoint_just_after_sti_has_the_interrupt_shadow(accel, store):
    with VM(firmware.args("kvm")) as vm:
        raise_interrupt(vm)
        with closing(vm.debugger()) as gdb:
            step_over_sti(gdb)
            start(vm, store)
    with VM([*firmware.args(accel), "-S", *load_args(store)]) as vm:
        assert interrupted_at(vm) == STI_OFFSET + 2


@needs_kvm
@pytest.mark.parametrize("timer", [Order.START_ONE_SHOT, Order.START_PERIODIC])
@pytest.mark.parametrize("saver", ["kvm", "tcg"])
def test_the_apic_timer_goes_on_from_its_count(saver, accel, timer, store):
    def count(vm):
        return wait_more(vm, "stuck").timer_count

    cpu = ["-cpu", "qemu64,x2apic=on,svm=off"]
    with VM([*firmware.args(saver), *cpu]) as vm:
        wait_more(vm)
        order(vm, timer)
        wait_until(lambda: count(vm) < TIMER_START - TIMER_HZ, "a second to pass")
        before = count(vm)
        start(vm, store)
        # It has neither started afresh nor run out.
        near = range(before - 120 * TIMER_HZ, before)
        vm.qmp("load-cp")
        assert count(vm) in near
    with VM([*firmware.args(accel), *cpu, *load_args(store, 0)]) as vm:
        assert count(vm) in near


GO, RESULTS = 0x300000, 0x300010
ZERO_DIVIDE = 4
FLOATING = f"""
    mov %cr4, %eax; or $0x200, %eax; mov %eax, %cr4
    mov $1, %eax; cvtsi2ss %eax, %xmm0; divss %xmm1, %xmm0
    fninit; flds {GO}
    movl $1, {GO}
1:  cmpl $1, {GO}; je 1b
    stmxcsr {RESULTS}; fnstenv {RESULTS + 4}
    movl $3, {GO}; hlt
"""


@pytest.mark.parametrize("options", [[], ["-icount", "shift=2,rr=record", "-rtc", "clock=vm"]])
def test_tcg_keeps_sse_flags_and_x87_selectors(options, tmp_path, store):
    def reach(vm, step):
        wait_until(lambda: vm.read_memory(GO, 1)[0] == step, f"step {step}")

    def results(vm):
        reach(vm, 1)
        vm.qmp("stop")
        vm.write_memory(GO, b"\2")
        vm.qmp("cont")
        reach(vm, 3)
        return struct.unpack("<8I", vm.read_memory(RESULTS, 32))

    args = [*lab.assembled(tmp_path, FLOATING), "-accel", "tcg", *options]
    with VM(args) as vm:
        mxcsr, *_, code_selector, _, data_selector = right = results(vm)
        assert mxcsr & ZERO_DIVIDE and code_selector and data_selector
    with VM(args) as vm:
        reach(vm, 1)
        start(vm, store)
        assert results(vm) == right
        vm.qmp("load-cp", id=0)
        assert results(vm) == right
    with VM([*args, *load_args(store, 0)]) as vm:
        assert results(vm) == right
