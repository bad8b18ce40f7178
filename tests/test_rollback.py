# SPDX-License-Identifier: GPL-2.0-or-later
"""Checkpoints in memory, and loads that cost only what has changed."""

import random
from dataclasses import replace

import pytest

from rig import lab, port
from rig.bare import MIB, Bare, Workload
from rig.linux import Linux, drive_args, linux_args
from rig.oracle import (
    advance,
    assert_state,
    completed,
    each_dirty_log,
    start,
    state,
    suspend,
    take,
)
from rig.qmp import CommandError
from rig.vm import VM
from rig.wait import wait_until

SMALL = Workload(mib=32, pages=300)


def last_load(vm):
    return vm.qmp("query-cp")["load"]


@each_dirty_log
@pytest.mark.parametrize("where", ["memory", "folder"])
def test_any_checkpoint_of_any_branch_is_exact(accel, where, store):
    chance = random.Random(1)
    with VM(replace(SMALL, cpus=2).args(accel)) as vm:
        Bare(vm).wait_rounds()
        start(vm, store if where == "folder" else None, keep=100)
        states = {}
        for step in range(24):
            advance(vm, chance.choice([1, 50, 1000]))
            vm.qmp("stop")
            if step < 2 or chance.random() < 0.4:
                id = take(vm)["id"]
                states[id] = state(vm)
            else:
                id = chance.choice(list(states))
                vm.qmp("load-cp", id=id)
                assert_state(vm, states[id])
                assert not last_load(vm)["reset"] and last_load(vm)["pages"] < 2 * SMALL.pages
            vm.qmp("cont")
        assert not Bare(vm).wait_rounds().mismatches


def test_many_changed_pages_roll_back(accel):
    with VM(Workload(mib=64, pages=10_000).args(accel)) as vm:
        Bare(vm).wait_rounds()
        vm.qmp("stop")
        start(vm, None)
        expected = state(vm)
        vm.qmp("cont")
        Bare(vm).wait_rounds()
        vm.qmp("stop")
        vm.qmp("load-cp")
        assert_state(vm, expected)
        assert 10_000 <= last_load(vm)["pages"] < 11_000


@pytest.mark.parametrize(
    "change",
    [
        lambda vm: vm.hmp("o/b 0xcf9 2"),
        lambda vm: vm.hmp("o/b 0x3fa 1") + vm.hmp("o/b 0x3fc 0x10") + vm.hmp("o/b 0x3f8 65"),
        lambda vm: vm.hmp("o/b 0x0a 1") + vm.hmp("o/b 0x81 7"),
        lambda vm: (vm.qmp("system_reset"), vm.wait_event("RESET"), Bare(vm).wait_rounds()),
        suspend,
    ],
    ids=["subsection", "serial", "dma", "reset", "suspend"],
)
def test_a_device_that_has_changed_comes_back(accel, change):
    with VM(SMALL.args(accel)) as vm:
        Bare(vm).wait_rounds()
        vm.qmp("stop")
        start(vm, None)
        expected = state(vm)
        for _ in range(2):
            vm.qmp("cont")
            change(vm)
            vm.qmp("stop")
            vm.qmp("load-cp")
            assert_state(vm, expected)
            change = advance
        vm.qmp("cont")
        assert not Bare(vm).wait_rounds().mismatches


def test_checkpoints_whose_devices_differ_in_size_come_back_in_turn(accel):
    with VM(SMALL.args(accel)) as vm:
        Bare(vm).wait_rounds()
        vm.qmp("stop")
        start(vm, None)
        states = [state(vm)]
        vm.hmp("o/b 0xcf9 2")  # this adds a subsection
        take(vm)
        states.append(state(vm))
        for id in 0, 1, 1, 0, 0, 1:
            vm.qmp("load-cp", id=id)
            assert_state(vm, states[id])


@pytest.mark.measures_memory
def test_memory_is_bounded_by_keep(accel):
    with VM(replace(SMALL, churn=True).args(accel)) as vm:
        Bare(vm).wait_rounds()
        start(vm, None, 2)
        first = take(vm, label="first")["id"]
        completed(vm, id=200)
        before, files = vm.memory_mib(), vm.descriptors()
        completed(vm, id=1200)
        status = vm.qmp("query-cp")
        assert (status["keep"], status["in-memory"], "store" in status) == (8, True, False)
        assert status["stored-bytes"] > 200 * MIB
        assert vm.memory_mib() < before + 60
        # The guest's log of its pauses keeps old segments alive.  A few locks come and go.
        assert vm.descriptors() < files + 8
        with pytest.raises(CommandError, match="no checkpoint 100"):
            vm.qmp("load-cp", id=100)
        vm.qmp("stop-cp")
        assert f"Loaded checkpoint {first}" in vm.hmp("load-cp first")
        assert not Bare(vm).wait_rounds().mismatches
        assert start(vm, None)["id"] == 0


def test_a_guest_rolls_itself_back(accel, tmp_path):
    shared = tmp_path / "shared"
    with VM([*replace(SMALL, pages=50, loop=True).args(accel), *port.device_args(shared)]) as vm:
        Bare(vm).wait_running()
        start(vm, None)
        port.map_port(vm)
        wait_until(lambda: port.shared_words(shared)[0] > 2000, "the guest to loop")
        assert port.shared_words(shared)[1] == 0
        assert Bare(vm).mailbox().writes <= 50
        assert not vm.events("STOP") and not vm.events("RESUME")


def test_linux_runs_the_code_that_it_had(tmp_path):
    with VM(linux_args(cpus=2)) as vm:
        guest = Linux(vm)
        guest.wait_boot()
        start(vm, None)
        digests = set()
        for _ in range(5):
            digests.add(guest.run("cp /bin/busybox /tmp/md5sum; /tmp/md5sum /bin/busybox"))
            guest.run("rm /tmp/md5sum; cp /bin/busybox /tmp/gzip; /tmp/gzip </init >/tmp/mark")
            vm.qmp("load-cp", id=0)
            assert guest.run("ls /tmp/mark 2>/dev/null || true") == ""
        assert len(digests) == 1


@pytest.mark.measures_memory
def test_ten_thousand_rollbacks_with_virtio_leave_nothing_behind(tmp_path):
    disk = tmp_path / "disk.raw"
    disk.write_bytes(bytes(1 << 20))
    with VM([*linux_args(), *drive_args(disk, "raw")]) as vm:
        guest = Linux(vm)
        guest.wait_boot()
        guest.keep_devices_busy()
        vm.qmp("stop")
        start(vm, None)
        expected = state(vm)
        vm.qmp("load-cp")
        written = tmp_path / "then.raw"
        export_disk(vm, written)
        vm.qmp("cont")
        for count in range(10_000):
            vm.qmp("load-cp")
            if count % 20 == 19:
                guest.wait_disk_write()
            if count == 1000:
                memory, files = vm.memory_mib(), vm.descriptors()
        assert vm.memory_mib() < memory + 16 and vm.descriptors() <= files + 2
        guest.run("ping -c 1 10.0.2.2")
        vm.qmp("stop")
        export_disk(vm, tmp_path / "changed.raw")
        assert (tmp_path / "changed.raw").read_bytes() != written.read_bytes()
        vm.qmp("load-cp")
        assert_state(vm, expected, back_ends=False)
        export_disk(vm, tmp_path / "now.raw")
    assert (tmp_path / "now.raw").read_bytes() == written.read_bytes() == disk.read_bytes()


def export_disk(vm, path):
    vm.qmp("drive-backup", device="virtio0", target=str(path), format="raw", sync="full")
    vm.wait_event("BLOCK_JOB_COMPLETED")


def test_a_disk_command_that_had_not_started_is_not_retried_after_a_rollback(tmp_path):
    (tmp_path / "disk").write_bytes(bytes(1 << 20))
    code = f"""{lab.IDE_SET_UP}; {lab.IDE_READ}
        mov $0x3f8, %dx; mov $'!', %al; out %al, %dx; 1: hlt; jmp 1b"""
    args = [*lab.assembled(tmp_path, code), *drive_args(tmp_path / "disk", "raw", "if=ide"), "-S"]
    with VM(args) as vm:
        start(vm, None)
        before = state(vm)["0000:00:01.1/ide#0"]
        vm.qmp("cont")
        wait_until(lambda: "!" in vm.console.text(), "the command")
        vm.qmp("stop")
        vm.qmp("load-cp", id=0)
        assert state(vm)["0000:00:01.1/ide#0"] == before
