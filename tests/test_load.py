# SPDX-License-Identifier: GPL-2.0-or-later
"""A load gives the checkpoint's VM, or else changes nothing."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from rig import guests, oracle
from rig.bare import Bare, Workload, tsc_hz
from rig.disks import flip
from rig.linux import Linux, linux_args
from rig.oracle import (
    SLOW_SWEEP,
    advance,
    assert_loads,
    assert_restores,
    assert_state,
    completed,
    each_dirty_log,
    history,
    load_args,
    needs_kvm,
    start,
    status,
    take,
)
from rig.qmp import CommandError
from rig.vm import VM, QemuDied
from rig.wait import wait_until

BUSY = Workload(mib=2, pages=200, ram_mib=32)
ARGS = SLOW_SWEEP.args("tcg")


def record(args, store):
    """Make checkpoint 0, of a guest that is at work."""
    with VM(args) as vm:
        advance(vm)
        start(vm, store)


def assert_refused(vm, message, **load):
    """The load fails, paused or running, and the VM is none the worse."""
    advance(vm)
    vm.qmp("stop")
    before = oracle.state(vm)
    with pytest.raises(CommandError, match=message):
        vm.qmp("load-cp", **load)
    assert status(vm) == "paused"
    assert_state(vm, before)
    vm.qmp("cont")
    with pytest.raises(CommandError, match=message):
        vm.qmp("load-cp", **load)
    assert status(vm) == "running"
    advance(vm)


@each_dirty_log
def test_checkpoints_load_in_any_order(accel, store):
    with VM(SLOW_SWEEP.args(accel)) as vm:
        advance(vm)
        start(vm, store)
        states = {}
        for _ in range(3):
            vm.qmp("cont")
            advance(vm)
            vm.qmp("stop")
            id = take(vm)["id"]
            states[id] = oracle.state(vm)
        for id in 1, 3, 2, 2:
            vm.qmp("load-cp", id=id)
            assert_state(vm, states[id])
            vm.qmp("cont")
            advance(vm)
            vm.qmp("stop")


def test_many_processes_load_from_a_store_being_written(store):
    args = replace(BUSY, work_us=20).args("tcg")

    def reader(id):
        with VM([*args, *load_args(store, id)]) as vm:
            return Bare(vm).wait_rounds().mismatches

    with VM(args) as writer, ThreadPoolExecutor(4) as pool:
        advance(writer)
        start(writer, store, interval=5)
        completed(writer, id=2)
        assert list(pool.map(reader, [0, 2, None, None])) == [0] * 4
        assert writer.events("CP_FAILED") == []


def test_two_writers_branch_in_one_store_with_distinct_ids(store):
    record(ARGS, store)
    with VM([*ARGS, *load_args(store)]) as one, VM([*ARGS, *load_args(store)]) as other:
        for vm in one, other:
            start(vm, store, interval=1)
        for vm in one, other:
            advance(vm, 10)
        for vm in one, other:
            vm.qmp("stop")
        ids = []
        for vm in one, other:
            assert_loads(ARGS, store, take(vm)["id"], oracle.state(vm))
            own = [info["id"] for info in history(vm)]
            assert [info["parent"] for info in history(vm)] == [0, *own[:-1]]
            ids += own
    assert sorted(ids) == list(range(1, len(ids) + 1))


@pytest.mark.parametrize(
    ("saved", "loading", "message"),
    [
        (["-m", "1024"], [], "the checkpoint has 1024 MiB of RAM; start with -m 1024"),
        ([], ["-m", "64"], "the checkpoint has 32 MiB of RAM; start with -m 32"),
        (["-machine", "q35"], [], "start with -machine pc-q35-10.0"),
        ([], ["-machine", "pc-i440fx-9.0"], "start with -machine pc-i440fx-10.0"),
        (["-smp", "2"], [], "2 vCPUs; start with -smp 2"),
        ([], ["-smp", "2"], "1 vCPU; start with -smp 1"),
        (["-cpu", "Nehalem"], [], r"start with -cpu Nehalem.*\+sse4.2"),
        (["-device", "virtio-rng-pci"], [], "checkpoint has a device '.*virtio-rng' that this VM"),
        ([], ["-device", "virtio-rng-pci"], "this VM has a device '.*virtio-rng'.*without it"),
        ([], ["-bios", "bios.bin"], "'pc.bios' has 65536 bytes.*same ROM file"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_another_machine_is_refused_with_advice(saved, loading, message, store):
    record([*ARGS, *saved], store)
    with VM([*ARGS, *loading]) as vm:
        assert_refused(vm, message, store=str(store))


def test_option_rom_of_another_size_is_refused(store, tmp_path):
    def with_rom(size):
        rom = tmp_path / f"{size}.rom"
        rom.write_bytes(bytes(size))
        return [*ARGS, "-device", f"virtio-rng-pci,romfile={rom}"]

    record(with_rom(8192), store)
    with VM(with_rom(16384)) as vm:
        assert_refused(vm, "8192 bytes in the checkpoint and 16384", store=str(store))


def test_failed_load_on_the_command_line_ends_qemu(store):
    record(ARGS, store)
    with pytest.raises(QemuDied, match="start with -m 32") as died:
        VM([*ARGS, "-m", "64", *load_args(store)])
    assert died.value.status == 1


def flip_bit(segment):
    # The guest's area is most of the file, so the pages before this one load.
    flip(segment, segment.stat().st_size * 2 // 3)


def cut(segment):
    os.truncate(segment, segment.stat().st_size * 2 // 3)


@each_dirty_log
@pytest.mark.parametrize("damage", [flip_bit, cut])
def test_damaged_ram_data_leaves_the_vm_as_it_was(accel, damage, store, tmp_path):
    damaged = tmp_path / "damaged.cp"
    # Other contents everywhere, so that whatever is loaded has to be undone.
    with VM(replace(SLOW_SWEEP, base=SLOW_SWEEP.base + 4096).args(accel)) as vm:
        advance(vm)
        start(vm, damaged)
        (segment,) = (damaged / "segments").iterdir()
        vm.qmp("stop-cp")
        # A second session has a segment of its own, with the devices in it.
        advance(vm)
        start(vm, damaged)
    damage(segment)
    args = SLOW_SWEEP.args(accel)
    with VM(args) as vm:
        advance(vm)
        start(vm, store)
        assert_refused(vm, "damaged", store=str(damaged))
        assert assert_restores(vm, args, store)["parent"] == 0


@each_dirty_log
def test_device_that_refuses_its_state_leaves_the_vm_as_it_was(accel, store, tmp_path):
    other = tmp_path / "other.cp"
    # Its configuration space then lists other capabilities.
    record([*BUSY.args(accel), "-device", "virtio-rng-pci,disable-modern=on"], other)
    args = [*SLOW_SWEEP.args(accel), "-device", "virtio-rng-pci"]
    with VM(args) as vm:
        advance(vm)
        start(vm, store)
        assert_refused(vm, "device '.*virtio-rng' refused its saved state", store=str(other))
        assert assert_restores(vm, args, store)["parent"] == 0


@pytest.mark.parametrize("place", ["rom", "ram"])
def test_code_translated_before_a_load_does_not_run_after_it(place, store, tmp_path):
    counters = (0x5000, 0x5004)

    def counting_at(counter):
        """A machine whose firmware does nothing but count."""
        loop = b"\x66\xff\x06" + counter.to_bytes(2, "little") + b"\xeb\xf9\x90"  # incl; jmp
        code = loop
        if place == "ram":
            # movl twice, to put the loop at 0x600; ljmp there.
            code = b"\x66\xc7\x06\x00\x06" + loop[:4] + b"\x66\xc7\x06\x04\x06" + loop[4:]
            code += b"\xea\x00\x06\x00\x00"
        rom = tmp_path / f"{counter}.rom"
        rom.write_bytes(code.ljust(0xFFF0, b"\0") + b"\xea\x00\x00\x00\xf0".ljust(16, b"\0"))
        return ["-nodefaults", "-accel", "tcg", "-m", "2", "-bios", rom]

    def counts(vm):
        return [int.from_bytes(vm.read_memory(counter, 4), "little") for counter in counters]

    with VM(counting_at(counters[0])) as vm:
        wait_until(lambda: counts(vm)[0], "counting")
        start(vm, store)
    with VM(counting_at(counters[1])) as vm:
        wait_until(lambda: counts(vm)[1], "counting")
        vm.qmp("load-cp", store=str(store))
        loaded = counts(vm)
        wait_until(lambda: counts(vm) != loaded, "counting")
        assert counts(vm)[1] == 0


def test_checkpoint_from_before_the_firmware_boots_its_own_kernel(accel, store, tmp_path):
    workload = replace(BUSY, rounds=3)
    with VM([*workload.args(accel), "-S"]) as vm:
        start(vm, store)
        vm.qmp("cont")
        checksum = Bare(vm).wait_done().checksum

    # The constant that every stamp is made from.
    constant = (0x9E3779B97F4A7C15).to_bytes(8, "little")
    kernel = tmp_path / "other.elf"
    kernel.write_bytes((guests.built("bare") / "bare.elf").read_bytes().replace(constant, b"1" * 8))
    with VM([*replace(workload, rounds=5).args(accel), "-kernel", kernel]) as vm:
        assert Bare(vm).wait_done().checksum != checksum
        vm.qmp("load-cp", store=str(store), id=0)
        end = Bare(vm).wait_done()
        assert (end.rounds, end.checksum) == (3, checksum)


def test_linux_boots_with_the_initrd_and_command_line_of_the_checkpoint(store, tmp_path):
    with VM([*linux_args(ram=128, nic=None, append="from=checkpoint"), "-S"]) as vm:
        start(vm, store)
    initrd = tmp_path / "useless"
    initrd.write_bytes(bytes(512))
    args = [*linux_args(ram=128, nic=None, append="from=new"), "-initrd", initrd]
    with VM([*args, *load_args(store)]) as vm:
        Linux(vm).wait_boot()
        assert Linux(vm).run("cat /proc/cmdline").endswith("from=checkpoint")


def test_running_vm_runs_on_after_a_load(accel, store):
    with VM(SLOW_SWEEP.args(accel)) as vm:
        advance(vm)
        vm.qmp("stop")
        start(vm, store)
        vm.qmp("cont")
        vm.qmp("load-cp")
        assert status(vm) == "running"
        advance(vm)


@pytest.mark.parametrize("halt", ["paused", "guest-panicked", "shutdown"])
def test_halted_vm_waits_for_cont_after_a_load(accel, halt, store):
    args = [*SLOW_SWEEP.args(accel), "-device", "pvpanic", "-action", "panic=pause,shutdown=pause"]
    with VM(args) as vm:
        advance(vm)
        start(vm, store)
        vm.hmp({"paused": "stop", "guest-panicked": "o/b 0x505 1"}.get(halt, "o/h 0x604 0x2000"))
        wait_until(lambda: status(vm) == halt, halt)
        vm.qmp("load-cp", id=0)
        assert status(vm) == "paused"
        vm.qmp("cont")
        advance(vm)


def test_load_wakes_a_vm_that_suspended_after_the_checkpoint(accel, store):
    with VM(SLOW_SWEEP.args(accel)) as vm:
        advance(vm)
        start(vm, store)
        oracle.suspend(vm)
        vm.qmp("load-cp")
        assert status(vm) == "running"
        advance(vm)


def test_checkpoint_of_a_suspended_vm_loads_suspended(accel, store):
    args = SLOW_SWEEP.args(accel)
    with VM(args) as vm:
        advance(vm)
        oracle.suspend(vm)
        start(vm, store)
        assert status(vm) == "suspended"
    with VM([*args, *load_args(store)]) as vm:
        assert status(vm) == "suspended"
        vm.qmp("system_wakeup")
        vm.wait_event("WAKEUP")


@needs_kvm
def test_a_clock_from_kvm_outlasts_a_wakeup_but_not_a_reset(store):
    record(SLOW_SWEEP.args("kvm"), store)
    with VM([*SLOW_SWEEP.args("tcg"), *load_args(store, 0)]) as vm:
        oracle.suspend(vm)
        vm.qmp("system_wakeup")
        vm.wait_event("WAKEUP")
        vm.qmp("stop")
        assert "cp-clock#0" in oracle.sections(vm)
        vm.qmp("system_reset")
        vm.wait_event("RESET")
        assert "cp-clock#0" not in oracle.sections(vm)


@pytest.mark.parametrize(("flags", "expected"), [([], "running"), (["-S"], "paused")])
def test_load_option_starts_the_vm_unless_told_not_to(flags, expected, store):
    record(ARGS, store)
    with VM([*ARGS, *flags, *load_args(store, 0)]) as vm:
        assert status(vm) == expected
        assert vm.qmp("query-cp")["parent"] == 0
        vm.qmp("cont")
        advance(vm)


def test_load_option_takes_a_bare_store_and_a_label(store):
    with VM([*ARGS, "-S"]) as vm:
        start(vm, store)
        take(vm, label="wanted")
        take(vm)
    with VM([*ARGS, "-S", "-load-cp", f"{store},label=wanted"]) as vm:
        assert vm.qmp("query-cp")["parent"] == 1


CLOCKS = {
    "tcg": BUSY.args("tcg"),
    "icount": [*BUSY.args("tcg"), "-icount", "shift=0"],
    "kvm": BUSY.args("kvm"),
}


@pytest.mark.parametrize("target", ["tcg", "icount"])
@pytest.mark.parametrize("source", ["tcg", "icount", pytest.param("kvm", marks=needs_kvm)])
def test_tsc_neither_runs_backwards_nor_jumps_across_a_load(source, target, store):
    # A gap can be no longer than the time for which the guest was let run
    # around the checkpoint and the load, however busy the host is.
    with VM(CLOCKS[source]) as vm:
        advance(vm)
        begin = time.monotonic()
        since = Bare(vm).wait_rounds().cpus[0].tsc
        vm.qmp("stop")
        start(vm, store)
        before = time.monotonic() - begin

    with VM([*CLOCKS[target], "-S"]) as vm:
        # First the VM's own clock is behind the checkpoint's, then far ahead.
        for _ in range(2):
            vm.qmp("load-cp", store=str(store))
            begin = time.monotonic()
            vm.qmp("cont")
            end = Bare(vm).wait_rounds()
            allowed = before + time.monotonic() - begin
            assert end.tsc_backwards == 0
            assert [gap for gap in Bare(vm).gaps(since=since) if gap.us > allowed * 1.1e6] == []
            ahead = end.cpus[0].tsc + tsc_hz() // 10
            wait_until(lambda goal=ahead: Bare(vm).mailbox().cpus[0].tsc > goal, "time to pass")
            vm.qmp("stop")


def test_a_load_follows_a_failed_loadvm(store):
    record(ARGS, store)
    with VM(ARGS) as vm:
        assert vm.hmp("loadvm nosuch")
        assert status(vm) == "restore-vm"
        vm.qmp("load-cp", store=str(store))
        vm.qmp("cont")
        advance(vm)
