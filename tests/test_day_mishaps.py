# SPDX-License-Identifier: GPL-2.0-or-later
"""A rollback that runs out of room, or is killed on a less usual drive, leaves no torn disk."""

import os
from contextlib import suppress

import pytest

from rig import tool
from rig.disks import KIB, MIB, Drive, blockdev, create, digest, drive, idle_args, overlay, qemu_img
from rig.killer import Killer
from rig.oracle import load_args, start, status, take
from rig.paths import escape
from rig.qmp import CommandError
from rig.vm import VM, QemuDied
from rig.wait import wait_until


def fill(folder, leave):
    room = os.statvfs(folder)
    (filler := folder / "filler").write_bytes(bytes(room.f_bavail * room.f_frsize - leave))
    return filler


@pytest.mark.parametrize("then", ["load again", "start again"])
@pytest.mark.parametrize("room", [1 * MIB, 4 * MIB], ids=["in the journal", "in the image"])
def test_the_hosts_disk_fills(small_disk, tmp_path, store, room, then):
    """The rollback needs 3 MiB for its journal, and as much for what the guest has discarded."""
    args = [*idle_args(), *drive(create(small_disk / "disk.raw"), "discard=unmap")]
    with VM(args) as vm:
        disk = Drive(vm, tmp_path)
        disk.write(1, MIB, 3 * MIB)
        id, back = start(vm, store)["id"], disk.copy()
        disk.io("discard -q 1M 3M")
        undone = disk.copy()
        filler = fill(small_disk, room)
        with pytest.raises(CommandError, match="No space left"):
            vm.qmp("load-cp", id=id)

        # Either nothing has happened, or the half-written disk is kept from all use.
        for command in ("cont", "system_reset", "cont"):
            with suppress(CommandError):
                vm.qmp(command)
        untouched = room < 3 * MIB
        assert (status(vm) == "running") == untouched
        with suppress(CommandError):
            take(vm)
        if not untouched:
            vm.qmp("migrate", uri=f"file:{tmp_path / 'stream'}")
            refusal = wait_until(lambda: vm.qmp("query-migrate").get("error-desc"), "a refusal")
            assert "middle of a rollback" in refusal
        filler.unlink()
        if then == "load again":
            vm.qmp("load-cp", id=id)
            vm.qmp("cont")
            assert status(vm) == "running"
        # The closing checkpoint may be refused, which shows in the exit status.
        with suppress(QemuDied):
            vm.quit()
        assert vm.wait() in (0, 1)

    with VM(args) as vm:
        Drive(vm, tmp_path).assert_equals(undone if untouched and then == "start again" else back)
    for other in tool.ids(store):
        with VM([*args, *load_args(store, other)]) as vm:
            assert digest(Drive(vm, tmp_path).copy()) in (digest(back), digest(undone))
    assert [file.name for file in small_disk.iterdir()] == ["disk.raw"]


def kill_in_a_rollback(vm, killer, folder):
    """Returns a copy of the disk that it was going back to."""
    disk = Drive(vm, folder)
    disk.scribble(1)
    id, back = start(vm, None)["id"], disk.copy()

    def go_back(*call):
        for n in range(16):
            disk.write(7, n * 128 * KIB)
        disk.io("flush")
        with killer.at(*call):
            vm.qmp("load-cp", id=id)

    go_back()
    go_back(round(killer.calls * 0.6))
    assert killer.killed
    return back


def spelled(kind, folder):
    raw, qcow2 = create(folder / "base.raw"), folder / "disk.qcow2"
    if kind == "backing":
        return drive(overlay(qcow2, raw))
    if kind == "blockdev":
        return blockdev(create(qcow2))
    if kind == "probed ide":
        return ["-drive", f"file={escape(raw)},id=disk"]
    if kind == "iothread":
        device = "virtio-blk-pci,iothread=io"
        return ["-object", "iothread,id=io", *drive(create(qcow2), device=device)]
    if kind == "scsi":
        return ["-device", "virtio-scsi", *drive(raw, device="scsi-hd")]
    if kind == "luks":
        secret = ["--object", "secret,id=key,data=secret"]
        options = "encrypt.format=luks,encrypt.key-secret=key,encrypt.iter-time=10"
        qemu_img("create", *secret, "-f", "qcow2", "-o", options, qcow2, "4M")
        return [*secret, *drive(qcow2, "encrypt.key-secret=key")]
    if kind == "copy-on-read":
        return drive(overlay(qcow2, raw), "copy-on-read=on")
    return drive(create(qcow2), kind)


@pytest.mark.parametrize(
    "kind",
    [
        *("backing", "blockdev", "probed ide", "iothread", "scsi", "luks", "copy-on-read"),
        *("cache=unsafe", "cache=writethrough", "throttling.iops-total=100000"),
    ],
)
def test_a_start_finishes_a_killed_rollback(tmp_path, kind):
    killer = Killer(tmp_path)
    args = [*idle_args(), *spelled(kind, tmp_path)]
    with VM(args, wrapper=killer.wrapper) as vm:
        back = kill_in_a_rollback(vm, killer, tmp_path)
    with VM(args) as vm:
        assert "middle of a rollback" in vm.stderr
        Drive(vm, tmp_path).assert_equals(back)
    assert not list(tmp_path.glob("*journal*"))


def test_an_overlay_that_was_killed_in_a_rollback_is_not_exported_torn(tmp_path, store):
    killer = Killer(tmp_path)
    args = [*idle_args(), *drive(create(tmp_path / "disk.raw"))]
    with VM(args) as vm:
        start(vm, store)
        vm.quit()
    with VM([*args, *load_args(store)], wrapper=killer.wrapper) as vm:
        back = kill_in_a_rollback(vm, killer, tmp_path)
    [file] = store.glob("overlays/*.qcow2")
    tool.run("export", store, "--overlay", file, "--disk", "disk", out := tmp_path / "out.qcow2")
    qemu_img("compare", out, back)
