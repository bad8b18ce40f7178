# SPDX-License-Identifier: GPL-2.0-or-later
"""What takes no room in a store: duplicates, discarded blocks, free pages."""

import pytest

from rig import disks
from rig.bare import MIB, Bare, Workload
from rig.disks import Drive
from rig.linux import Linux, drive_args, linux_args
from rig.oracle import assert_restores, start, take
from rig.vm import VM
from rig.wait import wait_until

NOISE = 16 * MIB


def first_checkpoint_bytes(vm, store):
    size = start(vm, store)["stored-bytes"]
    vm.qmp("stop-cp")
    return size


def test_file_data_on_disk_and_in_the_page_cache_is_stored_once(tmp_path, store):
    image = disks.create(tmp_path / "disk.qcow2", 64 * MIB)
    with VM([*linux_args(nic=None), *drive_args(image)]) as vm:
        linux = Linux(vm)
        linux.wait_boot()
        linux.run("mke2fs -b 4096 /dev/vda && mount -t ext4 /dev/vda /disk && sync")
        start(vm, store)
        linux.run(f"head -c {NOISE} /dev/urandom >/disk/noise && sync")
        info = take(vm)
    assert info["dirty-pages"] * 4096 >= NOISE and info["dirty-blocks"] * 4096 >= NOISE
    assert NOISE < info["stored-bytes"] < NOISE * 1.15


def test_discarded_blocks_take_no_room(tmp_path):
    image = disks.create(tmp_path / "disk.qcow2")
    with VM([*disks.idle_args(), *disks.drive(image, "discard=unmap"), "-S"]) as vm:
        before = first_checkpoint_bytes(vm, tmp_path / "before.cp")
        start(vm, tmp_path / "running.cp")
        Drive(vm, tmp_path).io(f"discard -q 0 {MIB}")
        assert take(vm)["stored-bytes"] < 4096
        vm.qmp("stop-cp")
        assert first_checkpoint_bytes(vm, tmp_path / "after.cp") <= before - MIB


def test_pages_that_the_balloon_reports_free_take_no_room(tmp_path):
    args = [*linux_args(nic=None), "-device", "virtio-balloon-pci,free-page-reporting=on"]
    with VM(args) as vm:
        linux = Linux(vm)
        linux.wait_boot()
        linux.run(f"head -c {4 * NOISE} /dev/urandom >/tmp/noise")
        before = first_checkpoint_bytes(vm, tmp_path / "before.cp")
        linux.run("rm /tmp/noise")
        # Linux reports whole free megabytes only, a few at a time.
        stores = (tmp_path / f"after-{n}.cp" for n in range(100))
        wait_until(
            lambda: first_checkpoint_bytes(vm, next(stores)) < before - 3 * NOISE,
            "the noise to be reported free",
            interval=2,
        )


def test_pages_reported_free_between_checkpoints_load_as_zeros(store):
    args = [*linux_args(nic=None), "-device", "virtio-balloon-pci,free-page-reporting=on"]
    with VM(args) as vm:
        linux = Linux(vm)
        linux.wait_boot()
        linux.run(f"head -c {4 * NOISE} /dev/urandom >/tmp/noise")
        start(vm, store)
        linux.run("rm /tmp/noise")
        info = wait_until(
            lambda: (last := take(vm))["dirty-pages"] > 1024 and last, "a report", interval=0.5
        )
        assert info["stored-bytes"] < MIB
        assert_restores(vm, args, store)


@pytest.mark.parametrize("compare", [False, True])
def test_small_changes_to_pages_are_stored_as_deltas(compare, store):
    workload = Workload(mib=8, pages=1000, ram_mib=32)
    with VM(workload.args("tcg")) as vm:
        Bare(vm).wait_rounds()
        start(vm, store, compare_bytes=compare)
        for _ in range(4):
            Bare(vm).wait_rounds()
            vm.qmp("stop")
            # Half of each page is noise, so alone it takes over 2 KiB.
            assert take(vm)["stored-bytes"] < workload.pages * 200
            vm.qmp("cont")
        assert_restores(vm, workload.args("tcg"), store)
