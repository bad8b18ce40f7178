# SPDX-License-Identifier: GPL-2.0-or-later
"""Machines at and past the stated limits."""

import pytest

from rig.disks import idle_args
from rig.oracle import start
from rig.qmp import CommandError
from rig.vm import VM

TIB = 1 << 40


def empty_drives(count, size):
    args = ["-device", "virtio-scsi-pci"]
    for n in range(count):
        args += ["-blockdev", f"null-co,node-name=d{n},size={size},read-zeroes=on"]
        args += ["-device", f"scsi-hd,drive=d{n},scsi-id={n // 64},lun={n % 64}"]
    return args


def assert_refused(args, message, store):
    with VM([*args, "-S"]) as vm:
        with pytest.raises(CommandError, match=message):
            vm.qmp("start-cp", store=str(store))
        assert not vm.qmp("query-cp")["active"]
    assert not store.exists()


def test_too_much_ram_is_refused(store):
    memory = f"memory-backend-ram,id=ram,size={4 * TIB},reserve=off"
    args = ["-nodefaults", "-cpu", "qemu64,phys-bits=48", "-object", memory]
    assert_refused([*args, "-machine", "memory-backend=ram"], "limited to 4 TiB of RAM", store)


def test_too_large_a_drive_is_refused(store):
    assert_refused([*idle_args(), *empty_drives(1, 64 * TIB + 512)], "drives of 64 TiB", store)


def test_too_many_drives_are_refused(store):
    assert_refused([*idle_args(), *empty_drives(257, 4096)], "256 drives.*has 257", store)


@pytest.mark.parametrize(("count", "size"), [(256, 4096), (1, 64 * TIB)])
def test_drives_at_the_limits_are_checkpointed_and_load(count, size, store):
    with VM([*idle_args(), *empty_drives(count, size), "-S"]) as vm:
        start(vm, store)
        vm.qmp("load-cp")
        sizes = [drive["inserted"]["image"]["virtual-size"] for drive in vm.qmp("query-block")]
        assert sizes == [size] * count
