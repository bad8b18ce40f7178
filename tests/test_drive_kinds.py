# SPDX-License-Identifier: GPL-2.0-or-later
"""Images that block migration, and drives that are more than their bytes."""

import shlex
import subprocess

import pytest

from rig import guests
from rig.disks import History, create, idle_args, qemu_img
from rig.nested import nested
from rig.oracle import load_args
from rig.paths import QEMU_LAB
from rig.qmp import CommandError
from rig.vm import VM

FORMATS = ["vmdk", "vdi", "vhdx", "vpc", "qcow", "parallels"]


def with_drive(options):
    return [
        *idle_args(),
        "-drive",
        f"if=none,id=disk,{options}",
        "-device",
        "virtio-blk,drive=disk",
    ]


def converted(folder, format):
    qemu_img("convert", "-O", format, create(folder / "disk.raw"), folder / "image")
    return folder / "image"


@pytest.mark.parametrize("format", FORMATS)
def test_an_image_that_blocks_migration_works(format, store, tmp_path):
    image = converted(tmp_path, format)
    args = with_drive(f"format={format},file={image}")
    with VM(args) as vm:
        history = History(vm, tmp_path)
        history.start(store)
        middle = history.step()
        history.step()
        history.assert_loads(store)
        vm.qmp("load-cp", id=middle)
        vm.quit()
    qemu_img("compare", "-f", format, "-F", "raw", image, history.copies[middle]["disk"])
    with VM([*args, *load_args(store, 2)]) as vm:
        history.assert_at(2, vm)


@pytest.mark.parametrize("format", FORMATS)
def test_such_an_image_works_under_an_overlay(format, store, tmp_path):
    with VM(with_drive(f"format={format},file={converted(tmp_path, format)},snapshot=on")) as vm:
        history = History(vm, tmp_path)
        history.start(store)
        history.step()
    with VM([], program=[QEMU_LAB, "open", store, "--"]) as vm:
        history.assert_at(1, vm)


def test_a_folder_is_refused_if_it_is_written_to(store, tmp_path):
    (tmp_path / "folder").mkdir()
    with VM(with_drive(f"format=raw,file=fat:rw:{tmp_path}/folder")) as vm:
        with pytest.raises(CommandError, match=r"Drive 'disk'.*use fat: with snapshot=on"):
            vm.qmp("start-cp", store=str(store))
        assert not store.exists()
    with VM(with_drive(f"format=raw,file=fat:floppy:{tmp_path}/folder,snapshot=on")) as vm:
        history = History(vm, tmp_path)
        history.start(store)
        history.step()
        history.assert_loads(store)


def test_a_zoned_drive_is_refused_by_name(tmp_path):
    """The device is one that Linux makes up, in a guest in which our QEMU runs."""
    modules = guests.built("kernel") / "lib" / "modules"
    for name in "configfs", "null_blk":
        packed = next(modules.rglob(f"{name}.ko*"))
        (tmp_path / f"{name}.ko").write_bytes(subprocess.check_output(["zstd", "-dcf", packed]))
    with nested(tmp_path, 512) as place:
        folder = shlex.quote(f"/mnt{tmp_path}")
        for name in "configfs", "null_blk":
            place.push(tmp_path / f"{name}.ko")
        place.outer.run(f"cd {folder}; insmod configfs.ko; insmod null_blk.ko zoned=1 gb=1")
        drive = "driver=host_device,filename=/dev/nullb0,cache.direct=on"
        with (
            VM([*with_drive(drive), "-S"], place=place) as vm,
            pytest.raises(CommandError, match="Drive 'disk' is the zoned device '/dev/nullb0'"),
        ):
            vm.qmp("start-cp")
