# SPDX-License-Identifier: GPL-2.0-or-later
"""Every kind of drive comes back as it was, on its image or on an overlay."""

from contextlib import ExitStack

import pytest

from rig.disks import (
    KIB,
    MIB,
    SIZE,
    Drive,
    History,
    blockdev,
    create,
    digest,
    drive,
    idle_args,
    overlay,
)
from rig.oracle import load_args, start, take
from rig.paths import escape
from rig.qmp import CommandError
from rig.vm import VM

ODD_SIZE = MIB + 3 * 512
IOTHREAD = ["-object", "iothread,id=io"]


def raw(folder, size=SIZE):
    return create(folder / "disk.raw", size)


def qcow2(folder, size=SIZE):
    return create(folder / "disk.qcow2", size)


def layered(folder, size=None, base_size=SIZE):
    return overlay(folder / "disk.qcow2", create(folder / "base.raw", base_size), size)


def throttle_filter(folder):
    return [
        *("-object", "throttle-group,id=limits"),
        *("-blockdev", f"raw,node-name=image,file.driver=file,file.filename={escape(raw(folder))}"),
        *("-blockdev", "throttle,node-name=disk,throttle-group=limits,file=image"),
        *("-device", "virtio-blk-pci,drive=disk,id=disk-dev"),
    ]


SETUPS = {
    "raw": lambda f: drive(raw(f)),
    "qcow2": lambda f: drive(qcow2(f)),
    "overlay": lambda f: drive(layered(f)),
    "long-chain": lambda f: drive(overlay(f / "top.qcow2", layered(f))),
    "snapshot-raw": lambda f: ["-snapshot", *drive(raw(f))],
    "snapshot-overlay": lambda f: ["-snapshot", *drive(layered(f))],
    "blockdev-raw": lambda f: blockdev(raw(f)),
    "blockdev-overlay": lambda f: blockdev(layered(f)),
    "filter": throttle_filter,
    "copy-on-read": lambda f: drive(layered(f), "copy-on-read=on"),
    "iothread": lambda f: [*IOTHREAD, *drive(layered(f), device="virtio-blk-pci,iothread=io")],
    "ide": lambda f: drive(layered(f), device="ide-hd"),
    "ahci": lambda f: ["-machine", "q35", *drive(layered(f), device="ide-hd")],
    "scsi": lambda f: ["-device", "virtio-scsi-pci", *drive(layered(f), device="scsi-hd")],
    "scsi-iothread": lambda f: [
        *(*IOTHREAD, "-device", "virtio-scsi-pci,iothread=io"),
        *drive(layered(f), device="scsi-hd"),
    ],
    "floppy": lambda f: drive(raw(f, 1440 * KIB), device="floppy"),
    "usb": lambda f: ["-device", "qemu-xhci", *drive(layered(f), device="usb-storage")],
    "odd-size": lambda f: drive(raw(f, ODD_SIZE)),
    "odd-size-overlay": lambda f: drive(layered(f, base_size=ODD_SIZE)),
    "short-base": lambda f: drive(layered(f, SIZE, base_size=MIB - 512)),
    "long-base": lambda f: drive(layered(f, MIB - 512)),
}


def setups(*names):
    return pytest.mark.parametrize("setup", [pytest.param(SETUPS[n], id=n) for n in names])


def images(folder):
    return {f.name: digest(f) for f in folder.iterdir() if f.stem in ("disk", "base", "top")}


@setups(*SETUPS)
def test_a_drive_loads_as_it_was_here_and_in_a_new_process(setup, tmp_path, store):
    args = idle_args() + setup(tmp_path)
    with VM(args) as vm:
        history = History(vm, tmp_path)
        history.drive.scribble(1000)
        history.start(store)
        history.step()
        history.step()
        history.drive.scribble(1001)
        history.assert_loads(store)
        vm.qmp("stop-cp")
        history.assert_loads(store)
    with VM(args + load_args(store, 1)) as vm:
        history.assert_at(1, vm)


def test_several_drives_keep_their_own_contents(tmp_path, store):
    base = create(tmp_path / "base.raw")
    args = [
        *idle_args(),
        *drive(overlay(tmp_path / "a.qcow2", base), name="a"),
        *drive(overlay(tmp_path / "b.qcow2", base), name="b", device="ide-hd"),
        *blockdev(create(tmp_path / "c.raw", 2 * MIB, seed=1), name="c"),
    ]
    with VM(args) as vm:
        history = History(vm, tmp_path, "a", "b", "c")
        history.start(store)
        history.step()
        history.step()
        history.assert_loads(store)


def test_paths_may_have_spaces_commas_and_accents(tmp_path):
    folder = tmp_path / "my disks, café"
    folder.mkdir()
    args = idle_args() + drive(layered(folder))
    with VM(args) as vm:
        history = History(vm, folder)
        history.start(folder / "run.cp")
        history.step()
    with VM(args + load_args(folder / "run.cp"), wrapper=["env", f"TMPDIR={folder}"]) as vm:
        history.assert_at(1, vm)


@pytest.mark.parametrize("make", [raw, qcow2, lambda f, size: layered(f, base_size=size)])
def test_a_huge_sparse_image_costs_only_its_data(make, tmp_path, store):
    size = 1 << 40
    places = [0, size // 2, size - 4 * KIB]
    with VM(idle_args() + drive(make(tmp_path, size))) as vm:
        disk = Drive(vm, tmp_path)
        disk.write(1, places[1])
        start(vm, store)
        disk.write(2, places[0])
        disk.write(3, places[2])
        take(vm)
        for place in places:
            disk.write(9, place)
        vm.qmp("load-cp")
        vm.qmp("stop-cp")
        start(vm, tmp_path / "other.cp")
        assert vm.qmp("query-cp")["stored-bytes"] < 4 * MIB
        vm.qmp("load-cp")
        # A copy of all of it would take too long.
        for byte, place in [(2, places[0]), (1, places[1]), (3, places[2]), (0, size // 4)]:
            disk.io(f"read -q -P {byte} {place} 4k")


@pytest.mark.parametrize("make", [raw, qcow2, layered])
@pytest.mark.parametrize("command", ["discard -q", "write -q -z", "write -q -z -u"])
def test_discarded_and_zeroed_ranges_load_as_zeros(make, command, tmp_path, store):
    with VM(idle_args() + drive(make(tmp_path), "discard=unmap")) as vm:
        history = History(vm, tmp_path)
        history.drive.io(f"{command} 0 64k")
        history.start(store)
        history.drive.io(f"{command} 128k 512k")
        history.drive.io(f"{command} {700 * KIB + 512} 5k")
        history.take()
        vm.qmp("load-cp", id=0)
        history.drive.io(f"{command} 256k 512k")
        history.take()
        assert len({digest(copies["disk"]) for copies in history.copies.values()}) == 3
        history.assert_loads(store)


@setups("raw", "overlay", "snapshot-raw")
def test_later_checkpoints_look_only_at_changed_blocks(setup, tmp_path, store):
    with VM(idle_args() + setup(tmp_path)) as vm:
        disk = Drive(vm, tmp_path)
        disk.write(1, 0, 2 * MIB)
        start(vm, store)
        disk.write(2, 8 * KIB)
        disk.write(3, 3 * MIB + 512, 512)
        assert take(vm)["dirty-blocks"] == 2
        assert take(vm)["dirty-blocks"] == 0
        vm.qmp("load-cp", id=0)
        disk.write(4, 8 * KIB)
        assert take(vm)["dirty-blocks"] == 1


@setups("raw", "overlay", "blockdev-overlay", "snapshot-overlay")
@pytest.mark.parametrize("disks", ["overlay", "scratch"])
def test_nothing_after_a_load_off_the_images_changes_them(setup, disks, tmp_path, store):
    args = idle_args() + setup(tmp_path)
    with VM(args) as vm:
        history = History(vm, tmp_path)
        history.start(store)
        history.step()
        history.drive.io("flush")
        before = images(tmp_path)
        vm.qmp("load-cp", id=0, disks=disks)
        history.step()
        assert vm.hmp("savevm mine") == ""
        vm.quit()
    assert images(tmp_path) == before
    with VM(args + load_args(store, 0)) as vm:
        Drive(vm, tmp_path).scribble(1)
        vm.quit()
    assert images(tmp_path) == before


@setups("raw", "overlay", "blockdev-overlay", "iothread")
def test_a_load_that_fails_halfway_leaves_the_drive_on_its_image(setup, tmp_path, store):
    args = idle_args() + setup(tmp_path)
    # Only loading the device's state, after the disks, shows that its PCI registers differ.
    with VM([*args, "-device", "virtio-serial-pci,vectors=4"]) as vm:
        start(vm, store)
    with VM([*args, "-device", "virtio-serial-pci,vectors=2"]) as vm:
        history = History(vm, tmp_path)
        history.start(tmp_path / "own.cp")
        history.drive.scribble(1)
        history.drive.io("flush")
        before, contents = images(tmp_path), history.drive.copy()
        with pytest.raises(CommandError, match="virtio-console"):
            vm.qmp("load-cp", store=str(store))
        assert vm.qmp("query-status")["running"]
        assert images(tmp_path) == before
        history.drive.assert_equals(contents)

        history.step()
        history.drive.io("flush")
        assert images(tmp_path) != before
        history.assert_loads(tmp_path / "own.cp")


def test_a_load_without_room_for_an_overlay_names_tmpdir(tmp_path, store):
    args = idle_args() + drive(raw(tmp_path))
    with VM(args, wrapper=["env", f"TMPDIR={tmp_path / 'missing'}"]) as vm:
        start(vm, store)
        with pytest.raises(CommandError, match="TMPDIR"):
            vm.qmp("load-cp", disks="scratch")
        assert vm.qmp("query-status")["running"]


@setups("raw", "qcow2", "overlay", "snapshot-overlay", "blockdev-raw", "blockdev-overlay")
def test_many_processes_load_while_the_original_writes(setup, tmp_path, store):
    args = idle_args() + setup(tmp_path)
    with VM(args) as vm, ExitStack() as stack:
        history = History(vm, tmp_path)
        history.start(store)
        loaded = {}
        for _ in range(3):
            id = history.step()
            loaded[id] = stack.enter_context(VM(args + load_args(store, id)))
        last = history.step()
        for id, other in loaded.items():
            history.assert_at(id, other)
            Drive(other, tmp_path).scribble(id)
        history.assert_at(last)


def test_a_filter_stays_above_a_drive_loaded_at_startup(tmp_path, store):
    args = idle_args() + throttle_filter(tmp_path)
    with VM(args) as vm:
        start(vm, store)
        with VM(args + load_args(store)) as other:
            Drive(other, tmp_path).scribble(1)
            assert other.qmp("query-block")[0]["inserted"]["drv"] == "throttle"


def test_a_drive_that_cannot_be_read_fails_the_checkpoint_and_loses_nothing(tmp_path, store):
    fault = "file.inject-error.0"
    options = (
        f"if=none,id=disk,driver=raw,file.driver=blkdebug,{fault}.event=read_aio,{fault}.once=on,"
        f"{fault}.sector=1024,file.image.filename={escape(raw(tmp_path))}"
    )
    with VM([*idle_args(), "-drive", options, "-device", "virtio-blk-pci,drive=disk"]) as vm:
        vm.qmp("start-cp", store=str(store), interval=0)
        assert "'disk': Input/output error" in vm.wait_event("CP_FAILED")["data"]["error"]
        history = History(vm, tmp_path)
        history.take()
        history.assert_loads(store)


def test_a_node_name_follows_its_drive_through_loads(tmp_path, store):
    with VM(idle_args() + blockdev(layered(tmp_path))) as vm:
        start(vm, store)
        for _ in range(2):
            vm.qmp("load-cp", disks="overlay")
            Drive(vm, tmp_path).scribble(1)
            assert Drive(vm, tmp_path).node == "disk"


@setups("overlay", "blockdev-overlay")
@pytest.mark.parametrize("disks", ["image", "overlay", "scratch"])
def test_200_loads_leave_no_descriptors_nodes_or_files_behind(setup, disks, tmp_path, store):
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    with VM(idle_args() + setup(tmp_path), wrapper=["env", f"TMPDIR={temporary}"]) as vm:

        def usage_after(loads):
            for i in range(loads):
                vm.qmp("load-cp", id=i % 2, disks=disks)
            history.drive.write(1, 0)
            nodes = vm.qmp("query-named-block-nodes", flat=True)
            return vm.descriptors(), len(nodes)

        history = History(vm, tmp_path)
        history.start(store)
        history.step()
        before = usage_after(4)
        assert usage_after(200) == before
        assert not list(temporary.iterdir()) and not list(tmp_path.glob("*journal*"))
        assert len(list(store.glob("overlays/*"))) == (disks == "overlay")
        history.assert_loads(store)
