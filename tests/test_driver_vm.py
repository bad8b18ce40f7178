# SPDX-License-Identifier: GPL-2.0-or-later
"""The block driver `checkpoint`, in a VM."""

import shutil
from tempfile import TemporaryDirectory

import pytest

from rig import driver, tool
from rig.disks import SIZE, Drive, History, create, digest, drive, idle_args, overlay, qemu_img
from rig.driver import assert_shows, name
from rig.oracle import load_args, migrate, start, take
from rig.qmp import CommandError
from rig.vm import VM, QemuDied

DEVICE = ["-device", "virtio-blk-pci,drive=disk,id=disk-dev"]


@pytest.fixture
def old(tmp_path, store):
    """A copy of the disk in checkpoint 1, which lies on base.raw."""
    top = overlay(tmp_path / "top.qcow2", create(tmp_path / "base.raw"))
    with VM(idle_args() + drive(top)) as vm:
        history = History(vm, tmp_path)
        history.start(store)
        history.step()
        history.step()
    return history.copies[1]["disk"]


def drive_args(store, more):
    return ["-drive", f"driver=checkpoint,store={store},checkpoint=1,if=none,id=disk,{more}"]


def overlay_args(store):
    top = store.with_name("mine.qcow2")
    qemu_img("create", "-f", "qcow2", "-F", "checkpoint", "-b", name(store, checkpoint=1), top)
    return drive(top)


def blockdev_args(store):
    return ["-blockdev", f"checkpoint,node-name=disk,read-only=on,store={store},checkpoint=1"]


WAYS = {
    "drive": lambda store: drive_args(store, "readonly=on") + DEVICE,
    "blockdev": lambda store: blockdev_args(store) + DEVICE,
    "iothread": lambda store: [
        *blockdev_args(store),
        *("-object", "iothread,id=io", DEVICE[0], f"{DEVICE[1]},iothread=io"),
    ],
    "snapshot": lambda store: drive_args(store, "snapshot=on") + DEVICE,
    "overlay": overlay_args,
}
WRITABLE = ("snapshot", "overlay")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("into", ["run.cp", "new.cp", None])
def test_a_vm_on_it_is_checkpointed_and_goes_back(way, into, old, store, tmp_path):
    args = idle_args() + WAYS[way](store)
    new = into and tmp_path / into
    with VM(args) as vm:
        disk = Drive(vm, tmp_path)
        disk.assert_equals(old)
        first = start(vm, new)["id"]
        if way in WRITABLE:
            disk.scribble(5)
        second, last = take(vm)["id"], disk.copy()
        for id, expected in (first, old), (second, last), (first, old):
            vm.qmp("load-cp", id=id)
            disk.assert_equals(expected)
        vm.quit()
    if not new:
        return
    fresh = tmp_path / "fresh.cp"
    tool.run("copy", new, fresh, "--checkpoints", str(second))
    with VM(args + load_args(fresh)) as vm:
        Drive(vm, tmp_path).assert_equals(last)
    # The new checkpoints do not need the one that the VM ran on.
    shutil.rmtree(store)
    assert_shows(name(fresh), last)


def test_a_running_vm_gets_its_own_past_and_gives_it_back(store, tmp_path):
    top = overlay(tmp_path / "top.qcow2", create(tmp_path / "base.raw"))
    with TemporaryDirectory() as folder, VM(idle_args() + drive(top)) as vm:
        socket = f"{folder}/socket"
        history = History(vm, tmp_path)
        history.start(store)
        history.step()
        history.step()
        vm.qmp("object-add", qom_type="iothread", id="io")
        vm.qmp("nbd-server-start", addr={"type": "unix", "data": {"path": socket}})
        counts = set()
        for id in 0, 1, 2, 1:
            options = driver.options(store, checkpoint=id)
            with pytest.raises(CommandError, match="A checkpoint cannot be written"):
                vm.qmp("blockdev-add", node_name="old", **options)
            with pytest.raises(CommandError, match="no drive 'x'"):
                vm.qmp("blockdev-add", node_name="old", read_only=True, drive="x", **options)
            vm.qmp("blockdev-add", node_name="old", read_only=True, **options)
            vm.qmp("block-export-add", type="nbd", id="e", node_name="old", iothread="io")
            assert_shows(f"nbd+unix:///old?socket={socket}", history.copies[id]["disk"])
            vm.qmp("block-export-del", id="e", mode="hard")
            vm.wait_event("BLOCK_EXPORT_DELETED")
            vm.qmp("blockdev-del", node_name="old")
            counts.add(vm.descriptors())
        assert len(counts) == 1


@pytest.mark.parametrize("way", ["drive", "iothread", "overlay"])
def test_commands_that_would_change_it_fail(way, old, store, tmp_path):
    base = digest(tmp_path / "base.raw")
    with VM(idle_args() + WAYS[way](store)) as vm:
        nodes = {n["drv"]: n["node-name"] for n in vm.qmp("query-named-block-nodes")}
        node, top = nodes["checkpoint"], Drive(vm, tmp_path).node
        for command, args in [
            ("block_resize", {"node_name": node, "size": 2 * SIZE}),
            (
                "blockdev-snapshot-internal-sync",
                {"device": top if top == node else node, "name": "s"},
            ),
            ("block-stream", {"job_id": "j", "device": node}),
            ("block-commit", {"job_id": "j", "device": top}),
            ("block-commit", {"job_id": "j", "device": top, "base_node": node}),
            ("block-commit", {"job_id": "j", "device": top, "top_node": node}),
            ("block-dirty-bitmap-add", {"node": node, "name": "b", "persistent": True}),
            ("change-backing-file", {"device": top, "image_node_name": node, "backing_file": "x"}),
            ("blockdev-reopen", {"options": [driver.options(store, checkpoint=1, node_name=node)]}),
        ]:
            with pytest.raises(CommandError):
                vm.qmp(command, **args)
        vm.hmp("savevm s")
        vm.hmp("loadvm s")
        vm.hmp("commit all")
        vm.hmp("info block -n -v")
        vm.qmp("query-blockstats", query_nodes=True)
        Drive(vm, tmp_path).assert_equals(old)
        vm.quit()
    assert digest(tmp_path / "base.raw") == base


def test_a_reopen_keeps_the_backing_image(old, store, tmp_path):
    other = ["-blockdev", f"null-co,node-name=other,size={SIZE}"]
    with VM(idle_args() + WAYS["blockdev"](store) + other) as vm:
        same = driver.options(store, checkpoint=1, node_name="disk") | {"read-only": True}
        vm.qmp("blockdev-reopen", options=[same])
        assert "cannot be changed" in vm.hmp('qemu-io disk "reopen -o backing=other"') + vm.stderr
        Drive(vm, tmp_path).assert_equals(old)


def test_a_writable_drive_is_refused(old, store):
    with pytest.raises(QemuDied, match="A checkpoint cannot be written"):
        VM(idle_args() + drive_args(store, "readonly=off") + DEVICE)


def test_a_snapshot_names_the_checkpoint_that_was_the_newest(old, store, tmp_path):
    tool.run("prune", store, "--keep", 1)
    newest = ["-drive", f"driver=checkpoint,store={store},readonly=on,if=none,id=disk"]
    with VM(idle_args() + newest + DEVICE) as vm:
        vm.qmp("blockdev-snapshot-sync", device="disk", snapshot_file=str(tmp_path / "above"))
        vm.quit()
    with VM(idle_args() + drive(create(tmp_path / "other.raw", seed=1))) as vm:
        start(vm, store)
    assert_shows(tmp_path / "above", old)


def test_an_overlay_migrates_and_is_streamed_off_the_store(old, store, tmp_path):
    args = idle_args() + overlay_args(store)
    with VM(args) as vm:
        disk = Drive(vm, tmp_path)
        disk.scribble(5)
        expected = disk.copy()
        migrate(vm, tmp_path / "stream")
    with VM([*args, "-incoming", f"file:{tmp_path}/stream"]) as vm:
        vm.wait_event("RESUME")
        vm.qmp("block-stream", device="disk")
        assert "error" not in vm.wait_event("BLOCK_JOB_COMPLETED")["data"]
        vm.quit()
    shutil.rmtree(store)
    assert_shows(tmp_path / "mine.qcow2", expected)


def test_an_encrypted_store_s_disk_goes_into_no_plain_store(old, store, tmp_path):
    (key := tmp_path / "key").write_text("sesame")
    tool.run("copy", store, secret := tmp_path / "secret.cp", "--new-key-file", key)
    args = [
        "-object",
        f"secret,id=key,file={key}",
        *drive_args(secret, "snapshot=on,key-secret=key"),
    ]
    with VM(idle_args() + args + DEVICE) as vm:
        start(vm, tmp_path / "new.cp")
    assert "is encrypted" in tool.run("list", tmp_path / "new.cp", status=1).stderr
    assert_shows(name(tmp_path / "new.cp", key_secret="key"), old, "--object", args[1])
