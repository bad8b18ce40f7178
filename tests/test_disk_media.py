# SPDX-License-Identifier: GPL-2.0-or-later
"""Drives and CDs that come and go between checkpoints."""

import pytest

from rig.disks import MIB, Drive, History, create, drive, idle_args
from rig.oracle import start, take
from rig.qmp import CommandError
from rig.vm import VM
from rig.wait import wait_until


@pytest.fixture
def args(tmp_path):
    return [*idle_args(), *drive(create(tmp_path / "disk.qcow2")), "-device", "virtio-scsi-pci"]


def plug(vm, image):
    file = {"driver": "file", "filename": str(image)}
    vm.qmp("blockdev-add", driver="raw", node_name="extra", file=file)
    vm.qmp("device_add", driver="scsi-hd", drive="extra", id="extra-dev")


def unplug(vm):
    vm.qmp("device_del", id="extra-dev")
    vm.wait_event("DEVICE_DELETED", device="extra-dev")
    wait_until(lambda: len(vm.qmp("query-block")) == 1, "the drive to go")
    vm.qmp("blockdev-del", node_name="extra")


def test_a_load_needs_the_drives_that_were_plugged_in_then(args, tmp_path, store):
    image = create(tmp_path / "extra.raw", seed=1)
    with VM(args) as vm:
        without, both = History(vm, tmp_path), History(vm, tmp_path, "disk", "extra")
        without.start(store)
        plug(vm, image)
        both.step()
        both.step()
        with pytest.raises(CommandError, match=r"extra-dev|scsi-disk"):
            vm.qmp("load-cp", id=0)
        both.assert_loads(store)

        unplug(vm)
        without.step()
        with pytest.raises(CommandError, match=r"extra-dev|scsi-disk"):
            vm.qmp("load-cp", id=1)
        without.assert_loads(store)
        plug(vm, image)
        both.assert_loads(store)


def test_a_drive_swapped_for_another_of_its_name_is_read_anew(args, tmp_path, store):
    with VM(args) as vm:
        plug(vm, create(tmp_path / "one.raw", seed=1))
        history = History(vm, tmp_path, "extra")
        history.start(store)
        unplug(vm)
        plug(vm, create(tmp_path / "two.raw", seed=2))
        history.take()
        history.assert_loads(store)


def cd_args(image):
    return [*idle_args(), *drive(image, "media=cdrom", device="ide-cd")]


def insert(vm, image):
    vm.qmp("blockdev-change-medium", id="disk-dev", filename=str(image), format="raw")


def test_a_load_brings_back_the_cd_of_its_time(tmp_path, store):
    with VM(cd_args(create(tmp_path / "one.iso", seed=1))) as vm:
        history = History(vm, tmp_path)
        history.start(store)
        insert(vm, create(tmp_path / "two.iso", 2 * MIB, seed=2))
        history.take()
        history.assert_loads(store)


def test_a_new_process_with_another_cd_is_told_which_it_needs(tmp_path, store):
    one = create(tmp_path / "one.iso", seed=1)
    with VM(cd_args(one)) as vm:
        start(vm, store)
    with VM(cd_args(create(tmp_path / "two.iso", seed=2))) as vm:
        with pytest.raises(CommandError, match=r"one\.iso.*backing-dir.*put it in the drive"):
            vm.qmp("load-cp", store=str(store))
        vm.qmp("load-cp", store=str(store), backing_dir=str(tmp_path))
        Drive(vm, tmp_path).assert_equals(one)


def test_a_load_says_when_to_insert_or_eject_a_cd(tmp_path, store):
    image = create(tmp_path / "one.iso")
    with VM(cd_args(image)) as vm:
        start(vm, store)
        vm.qmp("eject", id="disk-dev")
        take(vm)
        with pytest.raises(CommandError, match=r"one\.iso.*put it back"):
            vm.qmp("load-cp", id=0)
        vm.qmp("load-cp", id=1)
        insert(vm, image)
        with pytest.raises(CommandError, match="eject"):
            vm.qmp("load-cp", id=1)
        vm.qmp("load-cp", id=0)
        Drive(vm, tmp_path).assert_equals(image)


def test_a_read_only_drive_cannot_load_a_writable_one(tmp_path, store):
    image = create(tmp_path / "disk.raw")
    with VM(idle_args() + drive(image)) as vm:
        start(vm, store)
    with (
        VM(idle_args() + drive(image, "readonly=on")) as vm,
        pytest.raises(CommandError, match=r"'disk'.*readonly=off"),
    ):
        vm.qmp("load-cp", store=str(store))
