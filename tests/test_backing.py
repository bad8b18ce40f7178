# SPDX-License-Identifier: GPL-2.0-or-later
"""Checkpoints refer to backing images by their contents."""

import os
import shutil
import socket

import pytest

from rig.disks import KIB, SIZE, Drive, History, create, drive, flip, idle_args, overlay, qemu_img
from rig.oracle import load_args, start, take
from rig.paths import escape
from rig.qmp import CommandError
from rig.vm import VM, QemuDied
from rig.wait import wait_until

CHANGED = r"'base\.raw'.*has changed.*put the original back"


@pytest.fixture
def base(tmp_path):
    return create(tmp_path / "base.raw")


@pytest.fixture
def args(base, tmp_path):
    return idle_args() + drive(overlay(tmp_path / "disk.qcow2", base))


@pytest.fixture
def history(args, tmp_path, store):
    """Two checkpoints of a VM that has ended."""
    with VM(args) as vm:
        history = History(vm, tmp_path)
        history.start(store)
        history.step()
        vm.qmp("stop")
        history.take()
        vm.quit()
    return history


@pytest.fixture
def elsewhere(tmp_path):
    folder = tmp_path / "else, where"
    folder.mkdir()
    return folder


def flip_a_bit(image, offset=100 * KIB):
    """As quietly as can be: the size and the time of modification stay."""
    before = image.stat()
    flip(image, offset)
    os.utime(image, ns=(before.st_atime_ns, before.st_mtime_ns))


def blank_args(folder):
    return idle_args() + drive(create(folder / "blank.qcow2", seed=7))


def test_the_backing_image_is_not_copied_into_the_store(args, base, tmp_path):
    def stored_bytes(args, store):
        with VM([*args, "-S"]) as vm:
            start(vm, tmp_path / store)
            return vm.qmp("query-cp")["stored-bytes"]

    alone = stored_bytes(idle_args() + drive(base), "alone.cp")
    assert stored_bytes(args, "overlay.cp") < alone - 1000 * KIB


@pytest.mark.parametrize("offset", [0, 100 * KIB, SIZE - 1])
def test_a_changed_backing_image_is_refused_and_the_guest_runs_on(
    offset, history, args, base, tmp_path, store
):
    flip_a_bit(base, offset)
    with VM(args) as vm:
        disk = Drive(vm, tmp_path)
        before = disk.copy()
        with pytest.raises(CommandError, match=CHANGED):
            vm.qmp("load-cp", store=str(store))
        assert vm.qmp("query-status")["running"]
        disk.assert_equals(before)

        flip_a_bit(base, offset)
        history.assert_loads(store, vm)


def test_a_changed_backing_image_is_refused_on_the_command_line(history, args, base, store):
    flip_a_bit(base)
    with pytest.raises(QemuDied, match=CHANGED) as died:
        VM(args + load_args(store))
    assert died.value.status == 1


def test_a_backing_image_that_changes_under_a_running_vm_is_refused(args, base, store):
    with VM(args) as vm:
        start(vm, store)
        flip_a_bit(base)
        with pytest.raises(CommandError, match=CHANGED):
            vm.qmp("load-cp")


def test_a_backing_image_replaced_while_open_is_not_taken_for_the_old(args, base, tmp_path, store):
    with VM(args) as vm:
        create(base, seed=1)
        history = History(vm, tmp_path)
        history.start(store)
        history.assert_loads(store)
    with VM(args) as vm, pytest.raises(CommandError, match=CHANGED):
        vm.qmp("load-cp", store=str(store))


@pytest.fixture
def slow_args(base, tmp_path):
    """A VM whose backing image is read as fast as limit() says."""
    # No limit holds up the first read, so the digest must need more than one.
    with base.open("ab") as file:
        file.write(b"more" * SIZE)
    top = overlay(tmp_path / "disk.qcow2", base)
    return [
        *idle_args(),
        *("-object", "throttle-group,id=slow"),
        *("-blockdev", f"file,node-name=base-file,read-only=on,filename={escape(base)}"),
        *("-blockdev", "throttle,node-name=slow,read-only=on,throttle-group=slow,file=base-file"),
        *("-blockdev", "raw,node-name=base,read-only=on,file=slow"),
        *("-drive", f"if=virtio,id=disk,format=qcow2,backing=base,file={escape(top)}"),
    ]


def limit(vm, bytes_a_second):
    vm.qmp("qom-set", path="slow", property="limits", value={"bps-read": bytes_a_second})


def test_a_backing_image_that_changes_before_its_digest_is_done_fails_the_checkpoint(
    slow_args, base, store
):
    with VM([*slow_args, "-S"]) as vm:
        limit(vm, 1)
        vm.qmp("start-cp", store=str(store))
        flip_a_bit(base)
        limit(vm, 0)
        vm.qmp("stop")  # Its drain releases the read that waits for its turn.
        assert "'base.raw' of drive 'disk' changed" in vm.wait_event("CP_FAILED")["data"]["error"]


@pytest.mark.parametrize("rollback", [True, False])
def test_the_guest_runs_on_while_a_load_reads_a_backing_image(
    rollback, slow_args, base, tmp_path, store
):
    path = tmp_path / "hmp"
    with VM([*slow_args, "-monitor", f"unix:{escape(path)},server=on,wait=off"]) as vm:
        start(vm, store)
        if not rollback:
            vm.qmp("stop-cp")
        os.utime(base, (1, 1))
        limit(vm, 1)
        with socket.socket(socket.AF_UNIX) as terminal:
            terminal.connect(str(path))
            before = vm.bytes_read()
            terminal.sendall(b"load-cp 0\n")
            wait_until(lambda: vm.bytes_read() > before + 512 * KIB, "the first read")
            vm.monitor.timeout = 20
            assert vm.qmp("query-status")["running"] and not vm.events("STOP")
            limit(vm, 0)
            vm.qmp("stop")
            wait_until(lambda: "load" in vm.qmp("query-cp"), "the load")


def test_a_change_deep_in_the_chain_is_refused(base, tmp_path, store):
    middle = overlay(tmp_path / "middle.qcow2", base)
    args = idle_args() + drive(overlay(tmp_path / "disk.qcow2", middle))
    with VM(args) as vm:
        start(vm, store)
    flip_a_bit(base)
    with VM(args) as vm, pytest.raises(CommandError, match=r"'middle\.qcow2'.*has changed"):
        vm.qmp("load-cp", store=str(store))


def test_a_checkpoint_from_before_a_commit_is_refused(args, tmp_path, store):
    with VM(args) as vm:
        history = History(vm, tmp_path)
        history.drive.scribble(1)
        start(vm, store)
        assert vm.hmp("commit disk") == ""
        history.step()
        with pytest.raises(CommandError, match=CHANGED):
            vm.qmp("load-cp", id=0)
        history.assert_loads(store)


@pytest.mark.parametrize("format", ["raw", "qcow2"])
def test_a_copy_under_another_overlay_is_accepted(format, history, base, elsewhere, store):
    copy = elsewhere / f"renamed.{format}"
    qemu_img("convert", "-f", "raw", "-O", format, base, copy)
    base.unlink()
    with VM(idle_args() + drive(overlay(elsewhere / "new.qcow2", copy))) as vm:
        history.assert_loads(store, vm)


def test_the_backing_image_itself_with_snapshot_will_do(history, base, store):
    with VM([*idle_args(), "-snapshot", *drive(base)]) as vm:
        history.assert_loads(store, vm)


def test_backing_dir_says_where_the_image_is_now(history, base, elsewhere, tmp_path, store):
    shutil.copy(base, elsewhere)
    base.unlink()
    option = f"store={escape(store)},id=1,backing-dir={escape(elsewhere)}"
    with VM([*blank_args(tmp_path), "-load-cp", option]) as vm:
        history.assert_at(1, vm)
        history.assert_loads(store, vm)


def test_backing_dir_stands_in_for_a_changed_image(history, args, base, elsewhere, store):
    shutil.copy(base, elsewhere)
    flip_a_bit(base)
    with VM(args) as vm:
        vm.qmp("load-cp", store=str(store), id=1, backing_dir=str(elsewhere))
        history.assert_at(1, vm)
        vm.qmp("start-cp", store=str(store), interval=0)
        vm.qmp("load-cp", id=take(vm)["id"])
        history.assert_at(1, vm)


def test_a_missing_backing_image_is_named(history, elsewhere, tmp_path, store):
    with VM(blank_args(tmp_path)) as vm:
        with pytest.raises(CommandError, match=r"needs image 'base\.raw'; give .* backing-dir"):
            vm.qmp("load-cp", store=str(store))
        with pytest.raises(CommandError, match=r"'base\.raw', which is not in backing-dir"):
            vm.qmp("load-cp", store=str(store), backing_dir=str(elsewhere))
        create(elsewhere / "base.raw", seed=1)
        with pytest.raises(CommandError, match=CHANGED):
            vm.qmp("load-cp", store=str(store), backing_dir=str(elsewhere))


def test_a_loaded_vm_keeps_writers_off_its_backing_image(history, args, base, store):
    with VM(args + load_args(store)), pytest.raises(QemuDied, match='"write" lock'):
        VM(idle_args() + drive(base))


def test_a_load_is_refused_while_another_process_writes_the_backing_image(base, store):
    args = idle_args() + drive(base)
    with VM([*args, "-snapshot"]) as vm:
        start(vm, store)
    with VM(args), pytest.raises(QemuDied, match=r"lock[\s\S]*base\.raw"):
        VM(args + load_args(store))
