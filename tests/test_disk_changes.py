# SPDX-License-Identifier: GPL-2.0-or-later
"""Disks stay right whatever happens between checkpoints and across loads."""

import contextlib
import itertools
import random
import resource
import shutil

import pytest

from rig.disks import KIB, MIB, SIZE, Drive, History, create, drive, idle_args, overlay, qemu_img
from rig.oracle import load_args, migrate, start, take
from rig.qmp import CommandError
from rig.vm import VM


@pytest.fixture
def args(tmp_path):
    image = overlay(tmp_path / "disk.qcow2", create(tmp_path / "base.raw"))
    return idle_args() + drive(image)


@pytest.fixture
def vm(args):
    with VM(args) as vm:
        yield vm


@pytest.fixture(params=["booted", "loaded"])
def history(request, vm, tmp_path, store):
    """Checkpointing is on, and the drive has changes that no checkpoint holds."""
    history = History(vm, tmp_path)
    history.drive.scribble(1000)
    history.start(store)
    if request.param == "loaded":
        vm.qmp("load-cp")
        history.step()
    history.drive.scribble(1001)
    return history


def finish_job(vm):
    assert "error" not in vm.wait_event("BLOCK_JOB_COMPLETED", device="job")["data"]
    vm.wait_event("JOB_STATUS_CHANGE", id="job", status="null")


def test_changes_survive_a_failed_checkpoint(vm, history, store):
    soft, hard = resource.prlimit(vm.pid, resource.RLIMIT_FSIZE)
    history.drive.io("flush")
    resource.prlimit(vm.pid, resource.RLIMIT_FSIZE, (1, hard))
    # The failure comes before or after the answer, as the writer gets to it.
    with contextlib.suppress(CommandError):
        vm.qmp("take-cp")
    assert "too large" in vm.wait_event("CP_FAILED")["data"]["error"]
    resource.prlimit(vm.pid, resource.RLIMIT_FSIZE, (soft, hard))
    history.take()
    history.assert_loads(store)


def test_changes_survive_savevm(vm, history, store):
    assert vm.hmp("savevm mine") == ""
    history.step()
    history.assert_loads(store)


def test_a_checkpoint_after_loadvm_holds_the_snapshots_disk(vm, history, store):
    assert vm.hmp("savevm mine") == ""
    saved = history.drive.copy()
    history.step()
    assert vm.hmp("loadvm mine") == ""
    history.drive.assert_equals(saved)
    history.take()
    history.step()
    history.assert_loads(store)


def test_changes_survive_a_migration(vm, history, store, tmp_path):
    migrate(vm, tmp_path / "stream")
    with pytest.raises(CommandError, match="cont"):
        vm.qmp("take-cp")
    vm.qmp("cont")
    history.step()
    history.assert_loads(store)


def test_changes_survive_a_reset(vm, history, store):
    vm.qmp("system_reset")
    vm.wait_event("RESET")
    history.take()
    history.assert_loads(store)


def test_changes_made_while_checkpointing_is_off_are_kept(vm, history, store):
    vm.qmp("stop")
    history.take()
    vm.qmp("stop-cp")
    history.drive.scribble(1002)
    history.start(store)
    history.step()
    history.assert_loads(store)


def test_three_generations_of_processes_build_on_each_other(args, tmp_path, store):
    histories = []
    for load in ([], load_args(store), load_args(store), load_args(store)):
        with VM(args + load) as vm:
            history = History(vm, tmp_path)
            if histories:
                histories[-1].assert_at(max(histories[-1].copies), vm)
            history.drive.scribble(1000 + len(histories))
            history.start(store)
            history.step()
            histories.append(history)
    with VM(args) as vm:
        for history in histories:
            history.assert_loads(store, vm)


def test_a_branch_in_another_store_does_not_need_the_first(args, tmp_path):
    previous = None
    for generation in range(4):
        store = tmp_path / f"{generation}.cp"
        with VM(args + (load_args(previous[0]) if previous else [])) as vm:
            if previous:
                previous[1].assert_at(1, vm)
            history = History(vm, tmp_path)
            history.drive.io(f"write -q -z {generation * 128}k 64k")
            history.start(store)
            history.step()
        if previous:
            shutil.rmtree(previous[0])
        previous = store, history


def test_checkpoints_from_before_and_after_an_external_snapshot_load(vm, history, store, tmp_path):
    vm.qmp("blockdev-snapshot-sync", device="disk", snapshot_file=str(tmp_path / "new.qcow2"))
    assert (tmp_path / "new.qcow2").exists()
    history.step()
    history.step()
    history.assert_loads(store)


def test_checkpoints_from_before_and_after_streaming_load(vm, history, store):
    vm.qmp("block-stream", job_id="job", device="disk")
    finish_job(vm)
    history.step()
    history.assert_loads(store)


def test_checkpoints_from_before_during_and_after_a_mirror_load(vm, history, store, tmp_path):
    target = str(tmp_path / "mirror.qcow2")
    vm.qmp("drive-mirror", job_id="job", device="disk", target=target, format="qcow2", sync="full")
    vm.wait_event("BLOCK_JOB_READY")
    during = take(vm)["id"]
    vm.qmp("job-complete", id="job")
    finish_job(vm)
    history.copies[during] = {"disk": history.drive.copy()}
    history.step()
    history.assert_loads(store)


def test_a_commit_cannot_change_a_loaded_checkpoint(vm, tmp_path, store):
    history = History(vm, tmp_path)
    history.start(store)
    vm.qmp("load-cp", disks="overlay")
    history.drive.scribble(1)
    assert "error" in vm.hmp("commit disk").lower()
    history.take()
    history.assert_loads(store)


def test_drive_backup_leaves_its_copy(vm, history, tmp_path):
    target = tmp_path / "backup.qcow2"
    vm.qmp("drive-backup", job_id="job", device="disk", target=str(target), sync="full")
    finish_job(vm)
    history.drive.assert_equals(target)


def test_a_load_is_refused_until_a_block_job_ends(vm, history, store):
    before = history.drive.copy()
    backup = history.drive.start_copy(auto_finalize=False)
    vm.wait_event("BLOCK_JOB_PENDING")
    with pytest.raises(CommandError, match=r"block job.*'disk'.*cancel"):
        vm.qmp("load-cp", id=0)
    history.copies[take(vm)["id"]] = {"disk": before}
    vm.qmp("job-finalize", id="copy")
    history.drive.finish_copy()
    qemu_img("compare", before, backup)
    history.assert_loads(store)


def resize(vm, size):
    vm.qmp("block_resize", device="disk", size=size)


@pytest.mark.parametrize("size", [2 * SIZE + 512, 512 * KIB])
def test_each_checkpoint_keeps_the_size_that_the_drive_had(vm, history, size, store):
    resize(vm, size)
    history.step()
    resize(vm, SIZE)
    history.take()
    history.assert_loads(store)


def test_shrinking_and_growing_back_between_checkpoints_is_noticed(vm, history, store):
    history.take()
    resize(vm, 512 * KIB)
    resize(vm, SIZE)
    history.take()
    history.assert_loads(store)


@pytest.mark.parametrize("device", ["virtio-blk-pci", "virtio-blk-pci,iothread=io"])
def test_block_commands_may_come_in_the_middle_of_a_checkpoint(device, tmp_path, store):
    image = overlay(tmp_path / "disk.qcow2", create(tmp_path / "base.raw"))
    rng = random.Random(1)
    files = (str(tmp_path / f"{n}.qcow2") for n in itertools.count())
    with VM([*idle_args(), "-object", "iothread,id=io", *drive(image, device=device)]) as vm:

        def snapshot():
            vm.qmp("blockdev-snapshot-sync", device="disk", snapshot_file=next(files))

        def stream():
            vm.qmp("block-stream", job_id="job", device="disk")
            finish_job(vm)

        def save_and_go_back():
            assert vm.hmp("savevm mine") == ""
            disk.scribble(rng.randrange(1000))
            assert vm.hmp("loadvm mine") == ""

        def grow():
            resize(vm, disk.size + 64 * KIB)

        def load():
            vm.qmp("load-cp")

        disk = Drive(vm, tmp_path)
        start(vm, store, interval=1)
        commands = [snapshot, stream, save_and_go_back, grow, load] * 3
        rng.shuffle(commands)
        for command in commands:
            disk.write(rng.randrange(256), rng.randrange(3) * MIB, MIB)
            command()
            disk.scribble(rng.randrange(1000))
            expected = disk.copy()
            if rng.random() < 0.4:
                vm.qmp("load-cp", id=take(vm)["id"])
                disk.assert_equals(expected)
        assert not vm.events("CP_FAILED")
