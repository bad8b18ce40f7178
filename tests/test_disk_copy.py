# SPDX-License-Identifier: GPL-2.0-or-later
"""Disk blocks are read after the pause, yet as they were in it."""

import pytest

from rig.disks import KIB, MIB, SIZE, Drive, History, create, idle_args
from rig.oracle import completed, history
from rig.paths import escape
from rig.vm import VM

GROUP = {"path": "/objects/slow", "property": "limits"}


@pytest.fixture(params=["raw", "qcow2"])
def vm(request, tmp_path):
    image = create(tmp_path / f"disk.{request.param}")
    args = [
        *("-object", "throttle-group,id=slow"),
        *("-blockdev", f"file,node-name=file,discard=unmap,filename={escape(image)}"),
        *("-blockdev", "throttle,node-name=slow,throttle-group=slow,discard=unmap,file=file"),
        *("-blockdev", f"{request.param},node-name=disk,discard=unmap,file=slow"),
        *("-device", "virtio-blk-pci,drive=disk,id=disk-dev"),
    ]
    with VM(idle_args() + args) as vm:
        yield vm


def begin_slow_checkpoint(vm, tmp_path, store):
    """Return once it has its instant, with most of its blocks still to be read."""
    past = History(vm, tmp_path)
    past.start(store)
    for at in range(0, SIZE, 128 * KIB):
        past.drive.write(at // (128 * KIB) + 1, at, 64 * KIB)
    contents = past.drive.copy()
    vm.qmp("qom-set", **GROUP, value={"iops-read": 2})
    id = vm.qmp("take-cp")["id"]
    past.copies[id] = {"disk": contents}
    return past, id


def end_slow_checkpoint(vm, id):
    vm.qmp("qom-set", **GROUP, value={"iops-read": 0})
    completed(vm, id=id)


@pytest.mark.parametrize(
    "command",
    [
        "write -q -P 99 3M 4k",
        "write -q -P 99 3146240 512",
        "write -q -z 3M 128k",
        "discard -q 3M 128k",
    ],
)
def test_a_change_just_after_the_pause_goes_to_the_next_checkpoint(vm, command, tmp_path, store):
    past, id = begin_slow_checkpoint(vm, tmp_path, store)
    past.drive.io(command)
    assert history(vm)[-1]["id"] < id, "the change came too late to prove anything"
    end_slow_checkpoint(vm, id)
    past.take()
    past.assert_loads(store)


def test_a_resize_just_after_the_pause_leaves_the_checkpoint_whole(vm, tmp_path, store):
    past, id = begin_slow_checkpoint(vm, tmp_path, store)
    vm.qmp("block_resize", node_name="disk", size=MIB)
    end_slow_checkpoint(vm, id)
    assert Drive(vm, tmp_path).size == MIB
    past.take()
    past.assert_loads(store)
