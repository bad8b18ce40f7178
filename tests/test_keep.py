# SPDX-License-Identifier: GPL-2.0-or-later
"""start-cp's keep, and prunes beside running VMs."""

import subprocess

import pytest

from rig import disks, tool
from rig.bare import MIB, Bare, Workload
from rig.disks import History
from rig.oracle import advance, assert_restores, completed, history, load_args, start, take
from rig.paths import QEMU_CP
from rig.qmp import CommandError
from rig.vm import VM
from rig.wait import wait_until

# Each checkpoint has about 1 MiB that no other has.
CHURN = Workload(mib=2, pages=500, churn=True, ram_mib=32)
ARGS = CHURN.args("tcg")


@pytest.fixture
def vm():
    with VM(ARGS) as vm:
        advance(vm)
        yield vm


def used(store):
    return tool.query("info", store)["disk-bytes"]


def written(vm):
    return vm.qmp("query-cp")["stored-bytes"]


def test_keep_leaves_the_newest_and_the_labelled(vm, store):
    start(vm, store, keep=2)
    take(vm, label="early")
    for _ in range(4):
        take(vm)
    assert tool.ids(store) == [1, 4, 5]
    with pytest.raises(CommandError, match="pruned"):
        vm.qmp("load-cp", id=3)
    vm.qmp("load-cp", label="early")
    Bare(vm).wait_rounds()
    advance(vm)


def test_checkpoint_goes_once_its_label_has_moved(vm, store):
    start(vm, store, keep=1)
    take(vm, label="best")
    take(vm)
    assert tool.ids(store) == [1, 2]
    take(vm, label="best")
    assert tool.ids(store) == [3]


def test_keep_leaves_alone_what_other_runs_wrote(vm, store):
    start(vm, store, count=1)
    start(vm, store, keep=1)
    take(vm)
    assert tool.ids(store) == [0, 2]


@pytest.mark.parametrize("keep", [0, -1])
def test_keeping_nothing_is_refused(keep, vm, store):
    with pytest.raises(CommandError, match="keep must be at least 1"):
        vm.qmp("start-cp", store=str(store), keep=keep)


def test_keep_gives_space_back_while_it_runs(vm, store):
    start(vm, store, interval=10, keep=3)
    wait_until(lambda: written(vm) > 100 * MIB, "100 MiB to be written")
    wait_until(lambda: used(store) < 25 * MIB, "the space to be given back")
    vm.qmp("stop")
    kept = take(vm, label="end")["id"]
    assert_restores(vm, ARGS, store, detour=kept)
    vm.qmp("stop-cp")
    assert used(store) < 10 * MIB
    assert vm.events("CP_FAILED") == [] and vm.stderr == ""
    tool.run("verify", store)


def test_vm_keeps_its_disk_when_its_checkpoint_is_pruned(tmp_path, store):
    args = [*disks.idle_args(), *disks.drive(disks.create(tmp_path / "disk.qcow2"))]
    with VM(args) as vm:
        past = History(vm, tmp_path)
        past.start(store)
        with VM([*args, *load_args(store, 0)]) as loaded:
            past.drive.write(7, 0, disks.SIZE)
            past.take()
            tool.run("prune", store, "--keep-last", 1)
            assert tool.ids(store) == [1]
            past.assert_at(0, loaded)
            pinned = used(store)
        tool.run("prune", store, "--keep-last", 1)
        assert used(store) <= pinned - MIB


def test_prunes_beside_a_writer_and_readers_give_right_data_or_an_error(vm, store):
    start(vm, store, interval=10)
    loads = 0
    with VM(ARGS) as reader:
        while loads < 15:
            completed(vm, id=history(vm)[-1]["id"] + 2)
            oldest = tool.ids(store)[-4:][0]
            command = [QEMU_CP, "prune", store, "--keep-last", str(2 + loads % 3 * 10)]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as prune:
                try:
                    reader.qmp("load-cp", store=str(store), id=oldest)
                    loads += 1
                except CommandError as error:
                    assert "pruned" in error.desc
                assert Bare(reader).wait_rounds().mismatches == 0
                assert prune.wait() == 0
    assert vm.events("CP_FAILED") == []
    assert_restores(vm, ARGS, store, detour=take(vm)["id"])
    tool.run("verify", store)
