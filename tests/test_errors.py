# SPDX-License-Identifier: GPL-2.0-or-later
"""Bad input and an unkind host: the error names the cause, and nothing is harmed."""

import os
import re
import subprocess

import pytest

from rig import oracle
from rig.bare import MIB, Bare, Workload
from rig.host import fill
from rig.oracle import (
    SLOW_SWEEP,
    advance,
    assert_restores,
    completed,
    history,
    load_args,
    start,
    take,
)
from rig.qmp import CommandError
from rig.vm import VM, QemuDied
from rig.wait import wait_until

ARGS = SLOW_SWEEP.args("tcg")
BUSY = Workload(mib=4, pages=1000, ram_mib=32)


@pytest.fixture
def vm():
    with VM(ARGS) as vm:
        advance(vm)
        yield vm


def assert_refused(vm, message, command, **args):
    with pytest.raises(CommandError, match=message):
        vm.qmp(command, **args)
    advance(vm)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("option", "value"),
    [("interval", -1), ("interval", 2**63 - 1), ("count", 0), ("max-pause", -0.5)],
)
def test_option_out_of_range_is_refused(vm, store, option, value):
    assert_refused(vm, f"{option} must be", "start-cp", store=str(store), **{option: value})
    assert not store.exists()


def test_commands_out_of_turn_say_what_comes_first(vm, store, tmp_path):
    assert_refused(vm, "use start-cp first", "take-cp")
    assert_refused(vm, "no current store", "load-cp")
    start(vm, store)
    assert_refused(vm, "already go to .*run.cp.*stop-cp", "start-cp", store=str(tmp_path / "b"))
    assert take(vm)["id"] == 1


def test_missing_store_is_named(vm, store):
    assert_refused(vm, "run.cp': No such file", "load-cp", store=str(store))
    assert_refused(vm, "run.cp/x': No such file", "start-cp", store=str(store / "x"))
    assert not store.exists()
    with pytest.raises(QemuDied, match=r"run\.cp': No such file"):
        VM([*ARGS, *load_args(store)])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("id=3", "no current store"),
        ("store=x,id=three", "'id' expects"),
        ("store=x,colour=red", "'colour' is unexpected"),
    ],
)
def test_malformed_load_option_ends_qemu(option, message):
    with pytest.raises(QemuDied, match=message):
        VM([*ARGS, "-load-cp", option])


@pytest.mark.parametrize("command", ["start-cp", "load-cp"])
@pytest.mark.parametrize("name", ["notes.txt", "header"])
def test_foreign_folder_is_left_alone(vm, store, command, name):
    store.mkdir()
    (store / name).write_text("Somebody's work")
    assert_refused(vm, "run.cp' is not a checkpoint store", command, store=str(store))
    assert os.listdir(store) == [name]
    assert (store / name).read_text() == "Somebody's work"


@pytest.mark.parametrize("command", ["start-cp", "load-cp"])
def test_file_is_no_store(vm, store, command):
    store.write_text("Somebody's work")
    assert_refused(vm, "run.cp': Not a directory", command, store=str(store))
    assert store.read_text() == "Somebody's work"


def test_unwritable_store_is_refused_but_loads(vm, store, tmp_path):
    start(vm, store)
    vm.kill()
    subprocess.run(["chmod", "-R", "a-w", store], check=True)
    # Without its capabilities, root is bound by permissions like anyone else.
    plain_user = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.getuid() == 0 else []
    try:
        with VM(ARGS, wrapper=plain_user) as other:
            assert_refused(other, "run.cp.*Permission denied", "start-cp", store=str(store))
            assert_refused(other, "new': Permission denied", "start-cp", store=str(store / "new"))
            other.qmp("load-cp", store=str(store))
            advance(other)
            assert start(other, tmp_path / "own.cp")["id"] == 0
    finally:
        subprocess.run(["chmod", "-R", "u+w", store], check=True)


@pytest.mark.parametrize("command", ["start-cp", "load-cp"])
def test_store_of_a_newer_format_is_left_alone(vm, store, command):
    start(vm, store, count=1)
    with (store / "header").open("r+b") as header:
        header.seek(8)
        header.write((99).to_bytes(4, "little"))
        header.truncate()
    before = contents(store)
    assert_refused(vm, "format version 99.*use a newer", command, store=str(store))
    assert contents(store) == before


def test_unknown_checkpoint_is_named(vm, store):
    start(vm, store)
    take(vm, label="known")
    assert_refused(vm, "no checkpoint 7; its newest is 1", "load-cp", id=7)
    assert_refused(vm, "no checkpoint -1", "load-cp", id=-1)
    assert_refused(vm, "no checkpoint labelled 'unknown'", "load-cp", label="unknown")
    assert_refused(vm, "not both", "load-cp", id=1, label="known")
    assert take(vm)["parent"] == 1


def test_device_that_cannot_be_saved_is_named(vm, store):
    start(vm, store)
    vm.qmp("device_add", driver="nvme", serial="1")
    assert_refused(vm, "cannot be checkpointed.*nvme", "take-cp")
    assert_refused(vm, "cannot be checkpointed.*nvme", "stop-cp")
    assert_refused(vm, "cannot be checkpointed.*nvme", "start-cp", store=str(store))
    with VM([*ARGS, *load_args(store)]) as other:
        advance(other)


def test_machine_without_a_cpu_is_refused(store):
    with VM(["-machine", "none"]) as vm, pytest.raises(CommandError, match="without a CPU"):
        vm.qmp("start-cp", store=str(store))


def test_commands_are_refused_during_a_migration(vm, store, tmp_path):
    start(vm, store, interval=1)
    vm.qmp("migrate-set-parameters", max_bandwidth=100_000)
    vm.qmp("migrate", uri=f"file:{tmp_path / 'stream'}")
    assert_refused(vm, "migration is in progress", "take-cp")
    assert_refused(vm, "migration is in progress", "load-cp")
    last = history(vm)[-1]["id"]
    vm.qmp("migrate_cancel")
    completed(vm, id=last + 2)
    assert vm.events("CP_FAILED") == []


def test_commands_are_refused_while_waiting_for_a_migration(store):
    with VM([*ARGS, "-incoming", "defer"]) as vm, pytest.raises(CommandError, match="migration"):
        vm.qmp("start-cp", store=str(store))


def test_full_disk_fails_checkpoints_until_there_is_room(vm, small_disk):
    store = small_disk / "run.cp"
    start(vm, store)
    filler = fill(small_disk)
    vm.qmp("set-cp", interval=20)
    for _ in range(2):
        error = vm.wait_event("CP_FAILED")["data"]["error"]
        assert re.search("run.cp.*No space left on device; free some", error)
    assert {"active": True, "error": error}.items() <= vm.qmp("query-cp").items()
    assert f"Error: {error}" in vm.hmp("info cp")
    assert "Checkpoint failed" in vm.stderr
    advance(vm)
    with VM([*ARGS, *load_args(store)]) as other:
        advance(other)

    filler.unlink()
    wait_until(lambda: "error" not in vm.qmp("query-cp"), "a checkpoint to succeed")
    assert_restores(vm, ARGS, store)


@pytest.fixture
def vm_on_full_disk(small_disk):
    """Has changed more than fits in the unused end of a file's last block."""
    with VM(BUSY.args("tcg")) as vm:
        Bare(vm).wait_rounds()
        start(vm, small_disk / "run.cp")
        fill(small_disk)
        Bare(vm).wait_rounds()
        yield vm


def test_stop_on_a_full_disk_says_so_and_stops(vm_on_full_disk):
    vm = vm_on_full_disk
    assert_refused(vm, "No space left", "stop-cp")
    assert not vm.qmp("query-cp")["active"]
    vm.qmp("load-cp")
    advance(vm)


def test_quit_on_a_full_disk_says_so(vm_on_full_disk):
    vm = vm_on_full_disk
    with pytest.raises(QemuDied, match=r"closing checkpoint failed.*No space left") as died:
        vm.quit()
    assert died.value.status == 1


def test_first_checkpoint_is_whole_after_it_once_failed(vm, small_disk):
    store = small_disk / "run.cp"
    filler = small_disk / "filler"
    filler.write_bytes(bytes(14 * MIB))
    vm.qmp("start-cp", store=str(store), interval=0)
    vm.wait_event("CP_FAILED")
    assert_refused(vm, "no checkpoints yet", "load-cp")
    filler.unlink()
    first = take(vm)
    assert "parent" not in first
    assert_restores(vm, ARGS, store, detour=first["id"])


def test_announced_checkpoints_survive_sigkill(accel, store):
    args = BUSY.args(accel)
    announced = []
    # Each writer continues what the last one left half written.
    for more in range(3):
        with VM(args) as vm:
            advance(vm)
            completed(vm, id=start(vm, store, interval=1)["id"] + more + 1)
            vm.kill()
            announced += [info["id"] for info in history(vm)]
    assert len(set(announced)) == len(announced)
    with VM(args) as vm:
        for id in announced:
            vm.qmp("load-cp", store=str(store), id=id)
            assert Bare(vm).wait_rounds().mismatches == 0


def test_path_may_have_spaces_commas_and_accents(vm, tmp_path):
    store = tmp_path / "l'été, id=2 ü.cp"
    start(vm, store)
    assert vm.qmp("query-cp")["store"] == str(store)
    assert_restores(vm, ARGS, store)


def usage(vm):
    """Threads, descriptors, and MiB of memory."""
    return len(os.listdir(f"/proc/{vm.pid}/task")), vm.descriptors(), vm.memory_mib()


def assert_no_growth(before, after):
    assert after[0] <= before[0], "threads"
    assert after[1] <= before[1], "descriptors"
    # Room for the index of what was stored, and for one more huge page of heap.
    assert after[2] <= before[2] + 4, "memory"


@pytest.mark.measures_memory
def test_nothing_grows_over_1000_checkpoints(accel, store):
    with VM(Workload(mib=1, pages=4, work_us=100).args(accel)) as vm:
        advance(vm)
        start(vm, store, interval=1)

        def usage_after(count):
            vm.qmp("cont")
            wait_until(lambda: vm.qmp("query-cp")["completed"] >= count, "checkpoints", 300, 0.1)
            vm.qmp("stop")
            take(vm)
            return usage(vm)

        assert_no_growth(usage_after(100), usage_after(1100))


@pytest.mark.measures_memory
def test_nothing_grows_over_many_loads_and_restarts(store):
    with VM([*Workload(mib=1, pages=4).args("tcg"), "-S"]) as vm:

        def usage_after(count):
            for _ in range(count):
                start(vm, store)
                vm.qmp("load-cp")
                vm.qmp("stop-cp")
            return usage(vm)

        before = usage_after(10)
        assert_no_growth(before, usage_after(60))
        assert oracle.status(vm) == "paused"
