# SPDX-License-Identifier: GPL-2.0-or-later
"""A checkpoint holds all of the VM at one instant."""

import os
import re
from dataclasses import replace
from pathlib import Path

import pytest

from rig import oracle
from rig.bare import GIB, MIB, PAGE, Bare, Workload
from rig.linux import Linux, linux_args
from rig.oracle import (
    SLOW_SWEEP,
    advance,
    assert_restores,
    completed,
    each_dirty_log,
    history,
    load_args,
    start,
    take,
)
from rig.vm import VM
from rig.wait import wait_until

SWEEP = Workload(mib=8, sweep=True, work_us=50, ram_mib=32)
HUGE_PAGES = Path("/sys/kernel/mm/hugepages/hugepages-2048kB")


def sample(items, count):
    """Evenly spread, the first and the last included."""
    return [items[i] for i in sorted({i * (len(items) - 1) // (count - 1) for i in range(count)})]


def run_checkpointed(vm, accel, store):
    """Let a VM started with -S run, with checkpoints from as early as the host allows."""
    if not oracle.can_log_a_boot(accel):
        vm.qmp("cont")
        wait_until(lambda: Bare(vm).mailbox().state, "ring 3", interval=0)
        vm.qmp("stop")
    start(vm, store, interval=5)
    vm.qmp("cont")


def check_sweep(args, store, prepare=None):
    """Checkpoint a sweep from power-on to its end, then apply the oracle."""
    with VM([*args, "-S"]) as vm:
        if prepare:
            prepare(vm)
        run_checkpointed(vm, args[args.index("-accel") + 1], store)
        assert Bare(vm).wait_done().mismatches == 0
        assert_restores(vm, args, store)


@each_dirty_log
@pytest.mark.parametrize(("machine", "cpus"), [("pc", 1), ("q35", 4)])
def test_load_equals_the_checkpointed_vm(accel, machine, cpus, store):
    check_sweep(replace(SWEEP, cpus=cpus).args(accel, machine), store)


@each_dirty_log
@pytest.mark.parametrize("cpus", [1, 3])
def test_checkpoints_of_a_running_guest_end_with_its_checksum(accel, cpus, store):
    args = Workload(mib=8, pages=1500, rounds=25, cpus=cpus).args(accel)
    with VM([*args, "-S"]) as vm:
        run_checkpointed(vm, accel, store)
        checksum = Bare(vm).wait_done().checksum
        vm.qmp("stop-cp")
        ids = [info["id"] for info in history(vm)]
    for id in sample(ids[1:-1] or ids, 3):
        with VM([*args, *load_args(store, id)]) as vm:
            end = Bare(vm).wait_done()
            assert (end.mismatches, end.checksum) == (0, checksum)


@each_dirty_log
@pytest.mark.parametrize("max_pause", [0, 1000])
def test_every_checkpoint_of_a_busy_guest_is_of_one_instant(accel, max_pause, store):
    # With max-pause=0 no copying can catch up, and the engine must give in.
    with VM(Workload(mib=8, pages=2000, work_us=0, cpus=2).args(accel)) as vm:
        Bare(vm).wait_running()
        start(vm, store, interval=10, count=6, max_pause=max_pause)
        completed(vm, id=5)
        for id in range(6):
            vm.qmp("load-cp", id=id)
            assert Bare(vm).wait_rounds().mismatches == 0


@each_dirty_log
def test_first_checkpoint_of_a_large_busy_guest_is_of_one_instant(accel, store):
    # More than is staged, so that it streams into the store as the guest writes.
    args = Workload(mib=144, pages=3000, work_us=0).args(accel)
    with VM(args) as vm:
        Bare(vm).wait_running()
        start(vm, store)
    with VM([*args, *load_args(store)]) as vm:
        assert Bare(vm).wait_rounds().mismatches == 0


@each_dirty_log
def test_ram_at_addresses_above_4_gib_is_captured(accel, store):
    workload = replace(SWEEP, base=4 * GIB, ram_mib=48)
    check_sweep(workload.args(accel, "pc,max-ram-below-4g=32M"), store)


def test_ram_more_than_4_gib_into_its_block_is_captured(accel, store):
    # The last GiB below 4 GiB is a hole, so this is 4 GiB into the block.
    workload = replace(SWEEP, base=5 * GIB, ram_mib=4096 + 16)
    args = workload.args(accel)

    def written(vm):
        return vm.memory_digest(0, 16 * MIB), vm.memory_digest(workload.base, 16 * MIB)

    with VM([*args, "-S"]) as vm:
        start(vm, store, interval=5)
        vm.qmp("cont")
        Bare(vm).wait_done()
        vm.qmp("stop")
        take(vm)
        with VM([*args, "-S", *load_args(store)]) as loaded:
            assert written(loaded) == written(vm)


@each_dirty_log
def test_numa_nodes_are_captured(accel, store):
    args = replace(SWEEP, cpus=2).args(accel)
    # The area, from 16 to 24 MiB, lies in both.
    for node, mib in enumerate((20, 12)):
        args += ["-object", f"memory-backend-ram,id=node{node},size={mib}M"]
        args += ["-numa", f"node,memdev=node{node},cpus={node}"]
    check_sweep(args, store)


DIMM_SLOTS = ["-m", "32,slots=2,maxmem=1G"]
DIMM = ["-object", "memory-backend-ram,id=extra,size=8M", "-device", "pc-dimm,id=d,memdev=extra"]


@each_dirty_log
def test_dimm_is_captured(accel, store):
    check_sweep([*replace(SWEEP, base=4 * GIB).args(accel), *DIMM_SLOTS, *DIMM], store)


@each_dirty_log
def test_dimm_plugged_between_checkpoints_is_captured(accel, store):
    oracle.need_logged_boot(accel)
    args = [*replace(SWEEP, base=4 * GIB).args(accel), *DIMM_SLOTS]
    with VM([*args, "-S"]) as vm:
        start(vm, store, interval=5)
        vm.qmp("object-add", qom_type="memory-backend-ram", id="extra", size=8 * MIB)
        vm.qmp("device_add", driver="pc-dimm", id="d", memdev="extra")
        plugged = take(vm)["id"]
        vm.qmp("cont")
        assert Bare(vm).wait_done().mismatches == 0
        assert_restores(vm, [*args, *DIMM], store, detour=plugged)


@each_dirty_log
def test_vga_memory_is_captured(accel, store):
    framebuffer = 0xE000_0000

    def map_framebuffer(vm):
        # qboot assigns no addresses.  These are BAR 0 and the command register.
        for register, value in ((0x10, framebuffer), (0x04, 2)):
            vm.hmp(f"o/w 0xcf8 {0x8000_1000 | register:#x}")
            vm.hmp(f"o/w 0xcfc {value:#x}")

    args = replace(SWEEP, base=framebuffer).args(accel)
    args += ["-device", "VGA,addr=2,vgamem_mb=8,romfile="]
    check_sweep(args, store, map_framebuffer)


@pytest.fixture
def huge_pages():
    """Room for two VMs of 32 MiB, in pages that the kernel takes back once they are free."""
    limit = HUGE_PAGES / "nr_overcommit_hugepages"
    if not os.access(limit, os.W_OK):
        pytest.skip("no permission to reserve huge pages")
    limit.write_text(str(int(limit.read_text()) + 32))
    yield
    limit.write_text(str(max(0, int(limit.read_text()) - 32)))


@each_dirty_log
def test_huge_pages_are_captured(accel, store, huge_pages):
    args = SWEEP.args(accel, "pc,memory-backend=huge")
    args += ["-object", "memory-backend-memfd,id=huge,size=32M,hugetlb=on,hugetlbsize=2M"]
    check_sweep(args, store)


def test_one_page_working_set_is_captured_under_tcg(store):
    # Its few pages never leave the TLB, so only a rearmed entry logs them.
    args = Workload(mib=1, pages=1, work_us=0).args("tcg")
    with VM(args) as vm:
        advance(vm)
        start(vm, store, interval=1)
        completed(vm, id=20)
        advance(vm)
        assert_restores(vm, args, store)
        vm.qmp("cont")
        for id in range(1, 20, 3):
            vm.qmp("load-cp", id=id)
            advance(vm)


@each_dirty_log
def test_incremental_checkpoint_holds_only_what_changed(accel, store):
    with VM(Workload(mib=16, pages=50).args(accel)) as vm:
        advance(vm)
        first = start(vm, store)
        # KVM may report every page once more, having started with all set.
        take(vm)
        Bare(vm).wait_rounds()
        later = take(vm)
    assert first["stored-bytes"] > 8 * MIB
    assert 50 <= later["dirty-pages"] < 100
    assert later["stored-bytes"] < 100 * PAGE


@each_dirty_log
def test_checkpoint_of_an_unchanged_vm_holds_no_pages(accel, store):
    with VM(SLOW_SWEEP.args(accel)) as vm:
        advance(vm)
        vm.qmp("stop")
        start(vm, store)
        again = take(vm)
    assert again["dirty-pages"] == 0
    assert again["stored-bytes"] < 2 * PAGE


def test_checkpoints_send_no_stop_or_resume_events(accel, store):
    with VM(SLOW_SWEEP.args(accel)) as vm:
        start(vm, store, interval=5)
        completed(vm, id=3)
        take(vm)
        vm.qmp("stop-cp")
        assert {event["event"] for event in vm.events()} == {"CP_COMPLETED"}


def test_checkpoints_through_a_whole_boot_all_go_on_booting(store):
    args = linux_args(ram=128, nic=None)
    with VM([*args, "-S"]) as vm:
        start(vm, store, interval=50)
        vm.qmp("cont")
        Linux(vm).wait_boot()
        assert_restores(vm, args, store)
        ids = [info["id"] for info in history(vm)]
    for id in ids[len(ids) // 8], ids[len(ids) * 3 // 4]:
        with VM([*args, *load_args(store, id)]) as vm:
            # Input is lost until the shell is up, which it may be already.
            wait_until(
                lambda: vm.console.send("echo up$((6 * 7))\n") or "up42" in vm.console.text(),
                "the shell",
                timeout=180,
                interval=0.2,
            )
            assert not re.search("BUG|Oops|Call Trace", Linux(vm).run("dmesg"))


def test_pages_that_the_balloon_discards_are_captured(store):
    args = [*linux_args(ram=192, nic=None), "-device", "virtio-balloon-pci"]
    with VM(args) as vm:
        linux = Linux(vm)
        linux.wait_boot()
        linux.run("for i in $(seq 20); do cat /bin/busybox; done >/tmp/fill; rm /tmp/fill")
        start(vm, store)
        vm.qmp("balloon", value=144 * MIB)
        wait_until(lambda: vm.qmp("query-balloon")["actual"] == 144 * MIB, "the balloon")
        assert_restores(vm, args, store)
        vm.qmp("cont")
        assert linux.run("echo alive") == "alive"


def test_virtio_mem_is_captured_as_it_grows_and_shrinks(store):
    args = linux_args(ram="256,maxmem=1G", nic=None)
    args += ["-object", "memory-backend-ram,id=extra,size=128M"]
    args += ["-device", "virtio-mem-pci,id=mem,memdev=extra"]

    def resize(vm, size):
        vm.qmp("qom-set", path="mem", property="requested-size", value=size)
        wait_until(lambda: vm.qmp("qom-get", path="mem", property="size") == size, "virtio-mem")

    with VM(args) as vm:
        linux = Linux(vm)
        linux.wait_boot()
        start(vm, store, interval=200)
        resize(vm, 128 * MIB)
        digest = linux.run("seq 300000 >/tmp/fill; md5sum /tmp/fill")
        vm.qmp("stop")
        grown = take(vm)["id"]
        expected = oracle.state(vm)
        vm.qmp("cont")
        resize(vm, 0)
        assert_restores(vm, args, store, detour=grown)
        vm.qmp("load-cp", id=grown)
        oracle.assert_state(vm, expected)
        vm.qmp("cont")
        assert linux.run("md5sum /tmp/fill") == digest
