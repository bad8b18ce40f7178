# SPDX-License-Identifier: GPL-2.0-or-later
"""qemu-cp shows, exports and spares the overlays that loaded VMs have left."""

import json
import shutil
import subprocess

import pytest

from rig import tool
from rig.bare import Workload
from rig.disks import (
    KIB,
    MIB,
    SIZE,
    Drive,
    History,
    allocated,
    create,
    drive,
    idle_args,
    overlay,
    qemu_img,
)
from rig.oracle import advance, load_args, memory, start
from rig.paths import QEMU_IMG
from rig.vm import VM

GUEST = Workload(mib=2, pages=50, ram_mib=24)


class Run:
    """Checkpoints 0 and 1 of a disk on a backing image."""

    def __init__(self, folder, store, machine=None, *, extra=(), **options):
        self.folder, self.store = folder, store
        self.machine = machine or idle_args()
        top = overlay(folder / "top.qcow2", create(folder / "base.qcow2"))
        self.args = [*self.machine, *extra, *drive(top)]
        with VM(self.args) as vm:
            start(vm, store, **options)
            History(vm, folder).step()

    def work(self, vm, seed=99):
        """Returns the overlay's file, and a copy of the disk."""
        disk = Drive(vm, self.folder)
        disk.scribble(seed)
        disk.io("flush")
        return vm.qmp("query-cp")["overlays"][0]["file"], disk.copy()

    def leave_overlay(self, id=0, source=None):
        with VM(self.args + load_args(source or self.store, id)) as vm:
            return self.work(vm)

    def export(self, file, *options, name="disk", status=0):
        self.out = self.folder / "out.qcow2"
        call = ["export", self.store, "--overlay", file, "--disk", name, self.out, *options]
        return tool.run(*call, status=status).stderr


@pytest.fixture
def run(tmp_path, store):
    return Run(tmp_path, store)


def test_an_overlay_is_listed_and_exported_also_after_a_prune(run, store, tmp_path):
    with VM(run.args + load_args(store, 0)) as vm:
        assert tool.query("list", store, "--overlays") == []
        file, expected = run.work(vm)
        assert [o["in-use"] for o in tool.query("list", store, "--overlays")] == [True]
        assert "a VM is running on it" in run.export(file, status=1)

    first, second = tool.query("list", store)
    assert "overlays" not in second
    assert [(o["file"], o["in-use"], o["pruned"]) for o in first["overlays"]] == [
        (file, False, False)
    ]
    assert "1 overlay" in tool.run("copy", store, tmp_path / "copy.cp").stderr
    assert tool.query("list", tmp_path / "copy.cp", "--overlays") == []

    assert "1 of those dropped lie under" in tool.run("prune", store, "--keep", 1).stdout
    assert tool.ids(store) == [1]
    (listed,) = tool.query("list", store, "--overlays")
    assert (listed["file"], listed["checkpoint"], listed["pruned"]) == (file, 0, True)
    assert file in tool.run("list", store).stdout
    run.export(file)
    qemu_img("check", run.out)
    (tmp_path / "base.qcow2").unlink()
    qemu_img("compare", run.out, expected)

    shutil.move(file, tmp_path)
    result = tool.query("prune", store, "--keep", 1)
    assert (result["held"], result["overlays"]) == (0, 0)


def test_the_overlay_of_a_url_is_found_too(run, store, tmp_path, nginx):
    file, expected = run.leave_overlay(1, nginx.url(store))
    assert [o["file"] for o in tool.query("list", nginx.url(store))[1]["overlays"]] == [file]
    assert tool.query("prune", store, "--keep", 0)["kept"] == [0, 1]
    run.export(file)
    qemu_img("compare", run.out, expected)

    (tmp_path / "other").mkdir()
    other = Run(tmp_path / "other", tmp_path / "other.cp")
    assert tool.query("list", other.store, "--overlays") == []
    assert "of another store" in other.export(file, status=1)


def test_prune_removes_the_unwritten_overlays_of_killed_vms_only(run, store):
    with VM(run.args + load_args(store, 0)):
        (living,) = (store / "overlays").iterdir()
        shutil.copy(living, living.with_name("0-killed.qcow2.new"))
        tool.run("prune", store, "--keep", "0-1", "--dry-run")
        assert len(list(living.parent.iterdir())) == 2
        tool.run("prune", store, "--keep", "0-1")
        assert list(living.parent.iterdir()) == [living]


def test_snapshots_come_along_with_their_vm_state(store, tmp_path):
    run = Run(tmp_path, store, GUEST.args("tcg"))
    saved = {}
    with VM(run.args + load_args(store, 1)) as vm:
        disk = Drive(vm, tmp_path)
        for seed, name in enumerate(["first", "branch", "grown", "shrunk"]):
            if name == "branch":
                disk.io(f"write -q -z {128 * KIB} {256 * KIB}")
            elif name == "grown":
                assert not vm.hmp("loadvm first")
                vm.qmp("block_resize", device="disk", size=600 * MIB)
            elif name == "shrunk":
                vm.qmp("block_resize", device="disk", size=SIZE // 8)
            vm.qmp("cont")
            advance(vm, 20)
            vm.qmp("stop")
            _, copy = run.work(vm, seed)
            assert not vm.hmp(f"savevm {name}")
            saved[name] = memory(vm), copy
        assert not vm.hmp("loadvm branch")
        file, expected = run.work(vm)

    run.export(file)
    qemu_img("check", run.out)
    qemu_img("compare", run.out, expected)
    info = json.loads(subprocess.check_output([QEMU_IMG, "info", "--output=json", run.out]))
    assert [snapshot["name"] for snapshot in info["snapshots"]] == list(saved)

    shutil.rmtree(store)
    for name, (ram, copy) in saved.items():
        with VM([*run.machine, *drive(run.out), "-S", "-loadvm", name]) as vm:
            assert memory(vm) == ram
            Drive(vm, tmp_path).assert_equals(copy)
            vm.qmp("cont")
            advance(vm, 20)


def test_snapshots_share_what_did_not_change(run, store, tmp_path):
    with VM(run.args + load_args(store, 0)) as vm:
        Drive(vm, tmp_path).write(7, MIB, 3 * MIB)
        for name in "abcd":
            vm.qmp("blockdev-snapshot-internal-sync", device="disk", name=name)
        file, expected = run.work(vm)
    run.export(file)
    qemu_img("compare", run.out, expected)
    assert allocated(run.out) < 2 * SIZE


def test_an_encrypted_overlay_becomes_an_encrypted_image(store, tmp_path):
    (key := tmp_path / "key").write_text("open sesame")
    secret = ["-object", f"secret,id=key,file={key}"]
    run = Run(tmp_path, store, extra=secret, key_secret="key")
    with VM([*run.args, "-S", "-load-cp", f"{store},key-secret=key"]) as vm:
        Drive(vm, tmp_path).write(0xA7, 2 * MIB)
        saved = memory(vm), Drive(vm, tmp_path).copy()
        assert not vm.hmp("savevm here")
        file, _ = run.work(vm)

    run.export(file, "--key-file", key)
    assert b"\xa7" * 512 not in run.out.read_bytes()
    image = drive(run.out, "encrypt.key-secret=key")
    with VM([*run.machine, *secret, *image, "-S", "-loadvm", "here"]) as vm:
        assert memory(vm) == saved[0]
        Drive(vm, tmp_path).assert_equals(saved[1])
        assert not vm.hmp("savevm again")
        assert not vm.hmp("loadvm again")
        assert memory(vm) == saved[0]


def test_what_is_not_that_overlay_is_refused(run, store, tmp_path):
    file, _ = run.leave_overlay()
    assert "of drive 'disk', not 'dsk'" in run.export(file, name="dsk", status=1)
    assert "No such file" in run.export(tmp_path / "missing", status=1)
    assert "not the overlay of a checkpoint" in run.export(tmp_path / "top.qcow2", status=1)

    # One that came with someone's store, and would show a file of ours.
    info = json.loads(subprocess.check_output([QEMU_IMG, "info", "--output=json", file]))
    options = f"data_file={tmp_path}/private"
    qemu_img("create", "-f", "qcow2", "-o", options, file, str(SIZE))
    qemu_img("rebase", "-u", "-b", info["backing-filename"], "-F", "raw", file)
    assert "not the overlay of a checkpoint" in run.export(file, status=1)
    assert not run.out.exists()
