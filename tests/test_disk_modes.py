# SPDX-License-Identifier: GPL-2.0-or-later
"""Where a loaded guest's writes go, and that none is lost."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from rig import tool
from rig.disks import (
    KIB,
    MIB,
    Drive,
    History,
    allocated,
    blockdev,
    create,
    digest,
    drive,
    format_of,
    idle_args,
    overlay,
    qemu_img,
)
from rig.oracle import load_args, power_off, start, take, wait_for_acpi
from rig.paths import escape
from rig.qmp import CommandError
from rig.vm import VM, QemuDied
from rig.wait import wait_until

PANIC = ["-device", "pvpanic"]


@pytest.fixture(params=["raw", "qcow2", "layered"])
def any_image(request, tmp_path):
    if request.param == "layered":
        return overlay(tmp_path / "disk.qcow2", create(tmp_path / "base.raw"))
    return create(tmp_path / f"disk.{request.param}")


@pytest.fixture
def image(tmp_path):
    return create(tmp_path / "disk.raw")


@pytest.fixture
def args(image):
    return idle_args() + drive(image)


@pytest.fixture
def past(args, tmp_path, store):
    """Checkpoints 0 and 1, of a VM that has ended."""
    with VM([*args, "-S"]) as vm:
        history = History(vm, tmp_path)
        history.start(store)
        history.step()
        vm.quit()
    return history


def assert_same(image, copy):
    qemu_img("compare", "-U", "-f", format_of(image), "-F", "raw", image, copy)


def work(vm, folder, seed=77):
    """Write and sync, and return a copy of the disk."""
    disk = Drive(vm, folder)
    disk.scribble(seed)
    disk.io("flush")
    return disk.copy()


def overlays(store):
    return sorted((store / "overlays").glob("*.qcow2"))


def exported(store, file):
    out = store.parent / "out.qcow2"
    tool.run("export", store, "--overlay", file, "--disk", "disk", out)
    return out


@pytest.mark.parametrize("where", ["memory", "folder"])
@pytest.mark.parametrize("way_back", ["load-cp", "recover"])
def test_going_back_keeps_the_image(any_image, where, way_back, tmp_path, store):
    with VM(idle_args() + drive(any_image) + PANIC) as vm:
        history = History(vm, tmp_path)
        history.drive.scribble(1000)
        first = history.drive.copy()
        start(vm, store if where == "folder" else None, recover=True)
        history.step()
        history.drive.scribble(1001)
        if way_back == "recover":
            vm.hmp("o/b 0x505 1")
            vm.wait_event("CP_RECOVERED", id=0)
        else:
            vm.qmp("load-cp", id=0)
        assert_same(any_image, first)
        vm.qmp("stop-cp")
        last = work(vm, tmp_path)
        power_off(vm)
        assert vm.wait() == 0
    assert_same(any_image, last)
    assert not list(tmp_path.rglob("*journal*")) and not overlays(store)


def test_a_rollback_looks_only_at_what_changed(tmp_path, store):
    image = create(tmp_path / "disk.raw", 1 << 40)
    with VM(idle_args() + drive(image)) as vm:
        disk = Drive(vm, tmp_path)
        disk.write(1, 64 * MIB, 32 * MIB)
        start(vm, store)
        disk.write(2, 70 * MIB)
        take(vm)
        disk.write(3, 1 << 39)
        before = vm.bytes_read()
        vm.qmp("load-cp", id=0)
        assert vm.bytes_read() - before < 4 * MIB
        disk.io(f"read -q -P 1 {64 * MIB} {32 * MIB}")
        disk.io(f"read -q -P 0 {1 << 39} 4k")
    assert allocated(image) < 34 * MIB


def test_the_users_bitmaps_see_a_rollback(tmp_path, store):
    with VM(idle_args() + blockdev(create(tmp_path / "disk.qcow2"))) as vm:
        start(vm, store)
        Drive(vm, tmp_path).write(1, 2 * MIB, 64 * KIB)
        vm.qmp("block-dirty-bitmap-add", node="disk", name="backup", granularity=64 * KIB)
        vm.qmp("load-cp")
        [bitmap] = [
            b for b in vm.qmp("query-block")[0]["inserted"]["dirty-bitmaps"] if b.get("name")
        ]
        # The first cluster has had the mark.
        assert bitmap["count"] == 128 * KIB


def test_savevm_and_migration_after_going_back_use_the_image(tmp_path, store):
    args = idle_args() + drive(create(tmp_path / "disk.qcow2"))
    with VM(args) as vm:
        history = History(vm, tmp_path)
        history.start(store)
        history.step()
        vm.qmp("load-cp", id=0)
        saved = work(vm, tmp_path)
        assert vm.hmp("savevm mine") == ""
        last = work(vm, tmp_path, 78)
        vm.qmp("migrate", uri=f"file:{tmp_path / 'stream'}")
        wait_until(lambda: vm.qmp("query-migrate")["status"] == "completed", "the migration")
        assert "mirror" not in vm.stderr
        with VM([*args, "-incoming", f"file:{tmp_path / 'stream'}"]) as other:
            wait_until(lambda: other.qmp("query-status")["running"], "the VM to arrive")
            Drive(other, tmp_path).assert_equals(last)
            other.quit()
    with VM([*args, "-loadvm", "mine"]) as vm:
        Drive(vm, tmp_path).assert_equals(saved)


@pytest.mark.parametrize("attach", [drive, blockdev])
def test_a_new_process_can_bring_the_image_to_a_checkpoint(any_image, attach, tmp_path, store):
    args = idle_args() + attach(any_image)
    with VM(args) as vm:
        history = History(vm, tmp_path)
        history.start(store)
        history.step()
        history.step()
        with pytest.raises(QemuDied, match="lock"):
            VM([*args, "-load-cp", f"{escape(store)},id=1,disks=image"])
        vm.quit()
    with VM([*args, "-load-cp", f"{escape(store)},id=1,disks=image"]) as vm:
        assert_same(any_image, history.copies[1]["disk"])
        last = work(vm, tmp_path)
    assert_same(any_image, last)


@pytest.mark.parametrize("end", ["quit", "power-off", "SIGTERM", "SIGKILL"])
def test_writes_after_a_load_outlive_qemu(end, past, args, image, tmp_path, store):
    before = digest(image)
    with VM(args + load_args(store, 0)) as vm:
        last = work(vm, tmp_path)
        [named] = vm.qmp("query-cp")["overlays"]
        assert named["drive"] == "disk" and named["file"] in vm.hmp("info cp")
        if end == "quit":
            vm.quit()
        elif end == "power-off":
            power_off(vm)
        else:
            os.kill(vm.pid, getattr(signal, end))
        assert vm.wait() == (-9 if end == "SIGKILL" else 0)
    assert overlays(store) == [Path(named["file"])]
    assert end == "SIGKILL" or named["file"] in vm.stderr
    assert digest(image) == before
    assert not any(path.stat().st_mode & 0o77 for path in store.rglob("*"))
    tool.run("prune", store, "--keep", "1")
    assert_same(exported(store, named["file"]), last)


def test_an_overlay_stays_only_if_it_has_something_of_its_own(past, args, tmp_path, store):
    with VM(args + load_args(store)) as vm:
        Drive(vm, tmp_path).io("flush")
    assert not overlays(store)

    with VM(args + load_args(store)) as vm:
        work(vm, tmp_path)
        vm.qmp("load-cp", id=0)
        start(vm, store)
        work(vm, tmp_path)
        vm.quit()
    assert not list((store / "overlays").iterdir()) and "kept" not in vm.stderr

    with VM(args + load_args(store)) as vm:
        start(vm, store)
        vm.qmp("stop-cp")
        last = work(vm, tmp_path, 5)
        vm.quit()
    assert_same(exported(store, *overlays(store)), last)


def test_checkpoints_in_memory_do_not_stand_in_for_an_overlay(past, args, tmp_path, store):
    with VM(args + load_args(store)) as vm:
        work(vm, tmp_path, 1)
        history = History(vm, tmp_path)
        start(vm, None)
        history.step()
        history.step()
        vm.qmp("load-cp", id=1)
        history.assert_at(1)
        last = work(vm, tmp_path, 2)
        vm.quit()
    assert_same(exported(store, *overlays(store)), last)


def test_a_load_from_another_store_sets_the_overlay_aside(past, args, tmp_path, store):
    other = shutil.copytree(store, tmp_path / "other.cp")
    with VM(args + load_args(store)) as vm:
        last = work(vm, tmp_path)
        vm.qmp("load-cp", store=str(other))
        vm.quit()
    assert_same(exported(store, *overlays(store)), last)


def test_a_snapshot_keeps_its_overlay(past, args, tmp_path, store):
    with VM(args + load_args(store)) as vm:
        start(vm, store)
        saved = work(vm, tmp_path)
        assert vm.hmp("savevm mine") == ""
        work(vm, tmp_path, 3)
        vm.qmp("load-cp", id=0)
        past.assert_at(0, vm)
        assert "mine" in vm.hmp("info snapshots")
        vm.quit()
    out = exported(store, *overlays(store))
    with VM([*idle_args(), *drive(out), "-loadvm", "mine"]) as vm:
        Drive(vm, tmp_path).assert_equals(saved)


def test_a_store_behind_a_url_has_its_overlays_with_the_user(past, args, nginx, tmp_path, store):
    url = f"http://127.0.0.1:{nginx.port}/run.cp"
    state = tmp_path / "state"
    with VM([*args, "-load-cp", url], wrapper=["env", f"XDG_STATE_HOME={state}"]) as vm:
        last = work(vm, tmp_path)
    assert_same(exported(store, *overlays(state / "qemu-cp")), last)


@pytest.mark.parametrize(
    ("before", "option"),
    [([], ",disks=scratch"), (["-snapshot"], ""), (["-snapshot"], ",disks=image")],
)
def test_scratch_writes_are_dropped(before, option, past, args, image, tmp_path, store):
    contents = digest(image)
    with VM([*before, *args, "-load-cp", f"{escape(store)},id=0{option}"]) as vm:
        past.assert_at(0, vm)
        start(vm, None)
        work(vm, tmp_path)
        vm.qmp("load-cp")
        past.assert_at(0, vm)
        work(vm, tmp_path)
        assert "overlays" not in vm.qmp("query-cp")
        vm.quit()
    assert digest(image) == contents and not (store / "overlays").exists()


def test_what_cannot_be_had_is_refused(past, args, tmp_path, store):
    with VM(args + load_args(store)) as vm, pytest.raises(CommandError, match="off its image"):
        vm.qmp("load-cp", disks="image")
    with VM(args) as vm:
        start(vm, None)
        with pytest.raises(CommandError, match="end with QEMU"):
            vm.qmp("load-cp", disks="overlay")


@pytest.mark.parametrize("where", ["memory", "folder"])
def test_a_medium_that_was_put_in_since_is_not_overwritten(where, tmp_path, store):
    first, second = (create(tmp_path / f"{n}.raw", 1440 * KIB, seed=n) for n in (1, 2))
    before = digest(second)
    with VM(idle_args() + drive(first, device="floppy")) as vm:
        start(vm, store if where == "folder" else None)
        vm.qmp("blockdev-change-medium", device="disk", filename=str(second), format="raw")
        take(vm)
        if where == "memory":
            with pytest.raises(CommandError, match=r"another image.*put that back"):
                vm.qmp("load-cp", id=0)
            vm.qmp("blockdev-change-medium", device="disk", filename=str(first), format="raw")
        vm.qmp("load-cp", id=0)
        Drive(vm, tmp_path).assert_equals(first)
    assert digest(second) == before


def test_only_the_image_that_a_checkpoint_is_of_goes_back(past, args, image, tmp_path, store):
    other = create(tmp_path / "other.raw", seed=9)
    before = digest(other)
    with VM(args + load_args(store, 0)) as clone:
        start(clone, store)
        of_clone = work(clone, tmp_path), take(clone)["id"]
    for process, disk in (idle_args() + drive(other), other), (args, image):
        with VM(process) as vm:
            start(vm, store)
            vm.qmp("load-cp", id=of_clone[1])
            Drive(vm, tmp_path).assert_equals(of_clone[0])
            assert ("overlays" in vm.qmp("query-cp")) == (disk == other)
    assert digest(other) == before
    assert_same(image, of_clone[0])


def test_a_disk_that_a_snapshot_has_moved_still_goes_back(past, args, tmp_path, store):
    top = tmp_path / "top.qcow2"
    with VM(args) as vm:
        start(vm, store)
        vm.qmp("blockdev-snapshot-sync", device="disk", snapshot_file=str(top))
        vm.qmp("load-cp", id=0)
        vm.quit()
    assert_same(top, past.copies[0]["disk"])


@pytest.mark.parametrize("attach", [drive, blockdev])
def test_an_image_that_is_plugged_in_after_the_load_is_written(attach, past, args, tmp_path, store):
    late = create(tmp_path / "late.qcow2", seed=3)
    unplugged = attach(late, name="late")[:-2]
    with VM(args + unplugged + load_args(store)) as vm:
        with VM(args + unplugged + load_args(store)) as second:
            second.qmp("device_add", driver="virtio-blk-pci", drive="late")
            assert second.qmp("query-block")[1]["inserted"]["ro"]
        vm.qmp("device_add", driver="virtio-blk-pci", drive="late", id="late-dev")
        disk = Drive(vm, tmp_path, "late")
        disk.scribble(4)
        last = disk.copy()
        vm.quit()
    assert_same(late, last)


@pytest.mark.parametrize("written", [False, True])
def test_an_external_snapshot_of_an_overlay_can_be_used(written, past, args, tmp_path, store):
    top = tmp_path / "top.qcow2"
    with VM(args + load_args(store)) as vm:
        if written:
            work(vm, tmp_path, 1)
        vm.qmp("blockdev-snapshot-sync", device="disk", snapshot_file=str(top))
        last = work(vm, tmp_path, 2)
        [file] = overlays(store)
        vm.quit()
    assert "qemu-img rebase -u -F qcow2 -b OUT" in vm.stderr
    qemu_img("rebase", "-u", "-F", "qcow2", "-b", exported(store, file), top)
    assert_same(top, last)


def test_a_streamed_overlay_can_be_exported(past, args, tmp_path, store):
    with VM(args + load_args(store)) as vm:
        vm.qmp("block-stream", device="disk")
        vm.wait_event("JOB_STATUS_CHANGE", id="disk", status="null")
        last = work(vm, tmp_path)
        vm.quit()
    assert_same(exported(store, *overlays(store)), last)


@pytest.mark.parametrize("loss", ["the store is deleted", "it is only in memory"])
def test_an_overlay_stays_if_its_checkpoint_does_not(loss, past, args, tmp_path, store):
    with VM(args + load_args(store)) as vm:
        last = work(vm, tmp_path)
        if loss == "it is only in memory":
            start(vm, None)
            vm.qmp("load-cp", disks="scratch")
        else:
            start(vm, tmp_path / "other.cp")
            vm.qmp("stop-cp")
            shutil.rmtree(tmp_path / "other.cp")
        vm.quit()
    assert_same(exported(store, *overlays(store)), last)


def test_an_overlay_with_only_what_was_there_is_removed(past, args, tmp_path, store):
    with VM(args + load_args(store)) as vm:
        Drive(vm, tmp_path).io(f"write -q -s {past.copies[1]['disk']} 0 1M")
        assert overlays(store)
        vm.quit()
    assert not overlays(store)


def test_a_drive_on_an_overlay_migrates_only_with_a_mirror(past, args, tmp_path, store):
    def migrate():
        vm.qmp("migrate", uri=f"file:{tmp_path / 'stream'}")
        ends = "completed", "failed"
        return wait_until(lambda: (i := vm.qmp("query-migrate"))["status"] in ends and i, "its end")

    with VM(args + load_args(store)) as vm:
        assert "mirror all of it (sync=full)" in migrate()["error-desc"]
        last = work(vm, tmp_path)
        target = tmp_path / "target.raw"
        vm.qmp("drive-mirror", device="disk", target=str(target), format="raw", sync="full")
        vm.wait_event("BLOCK_JOB_READY")
        assert migrate()["status"] == "completed"
        assert_same(target, last)


@pytest.mark.parametrize("end", ["quit", "SIGTERM", "power-off"])
@pytest.mark.parametrize("trouble", ["full", "deleted", "deleted while paused"])
def test_a_closing_checkpoint_that_fails_is_in_the_exit_status(
    end, trouble, args, small_disk, tmp_path
):
    store = small_disk / "run.cp"
    with VM(args) as vm:
        if trouble == "deleted while paused":
            wait_for_acpi(vm)
            vm.qmp("stop")
        start(vm, store)
        if trouble == "full":
            with pytest.raises(OSError, match="No space"):
                (small_disk / "filler").write_bytes(bytes(16 * MIB))
            (tmp_path / "noise").write_bytes(os.urandom(MIB))
            Drive(vm, tmp_path).io(f"write -q -s {tmp_path / 'noise'} 1M 1M")
        else:
            shutil.rmtree(store)
        if end == "SIGTERM":
            os.kill(vm.pid, signal.SIGTERM)
        elif end == "power-off":
            power_off(vm)
        else:
            with pytest.raises(QemuDied):
                vm.quit()
        assert vm.wait() == 1 and "closing checkpoint failed" in vm.stderr


def test_an_overlay_that_was_removed_is_in_the_exit_status(past, args, tmp_path, store):
    with VM(args + load_args(store)) as vm:
        work(vm, tmp_path)
        shutil.rmtree(store)
        with pytest.raises(QemuDied, match="writes to drive 'disk' are lost"):
            vm.quit()


@pytest.fixture
def torn(tmp_path, store):
    """An image whose rollback has failed halfway, and what it should have become."""
    folder = tmp_path / "images"
    folder.mkdir()
    image = create(folder / "disk.raw")
    wanted = shutil.copy(image, tmp_path / "wanted.raw")
    with VM(idle_args() + drive(image)) as vm:
        start(vm, store)
        for place in 0, MIB, 2 * MIB, 3 * MIB:
            Drive(vm, tmp_path).write(9, place)
        vm.quit()
    fault = "file.inject-error.0"
    faulty = (
        f"if=none,id=disk,driver=raw,file.driver=blkdebug,{fault}.event=write_aio,"
        f"{fault}.sector={2 * MIB // 512},file.image.filename={escape(image)}"
    )
    with pytest.raises(QemuDied, match="cannot write to drive 'disk'"):
        VM(
            [
                *(*idle_args(), "-drive", faulty, "-device", "virtio-blk-pci,drive=disk"),
                *("-load-cp", f"{escape(store)},id=0,disks=image"),
            ]
        )
    return image, wanted


def test_a_start_finishes_a_rollback_also_in_a_copy_or_after_a_move(torn, tmp_path):
    image, wanted = torn
    with pytest.raises(AssertionError, match="middle of a rollback"):
        qemu_img("convert", image, tmp_path / "backup.raw")
    with pytest.raises(QemuDied, match=r"middle of a rollback.*without -snapshot"):
        VM([*idle_args(), "-snapshot", *drive(image)])

    copy = shutil.copy(image, tmp_path / "copy.raw")
    VM(idle_args() + drive(copy)).close()
    assert_same(copy, wanted)
    moved = image.parent.rename(tmp_path / "moved") / image.name
    with VM(idle_args() + blockdev(moved)) as vm:
        assert "whole again" in vm.stderr
    assert_same(moved, wanted)
    assert list(moved.parent.iterdir()) == [moved]


@pytest.mark.parametrize("harm", ["removed", "cut", "replaced"])
def test_without_its_journal_a_torn_image_needs_the_store(harm, torn, store):
    image, wanted = torn
    [journal] = image.parent.glob("*.cp-journal-*")
    assert wanted.read_bytes()[:32] not in journal.read_bytes()
    if harm == "removed":
        journal.unlink()
    elif harm == "cut":
        os.truncate(journal, journal.stat().st_size - 100)
    else:
        journal.write_bytes(os.urandom(journal.stat().st_size))
    args = idle_args() + drive(image)
    with pytest.raises(QemuDied, match="-load-cp STORE,disks=image"):
        VM(args)
    VM([*args, "-load-cp", f"{escape(store)},id=0,disks=image"]).close()
    assert_same(image, wanted)
