# SPDX-License-Identifier: GPL-2.0-or-later
"""Nothing that happens between two checkpoints makes the second miss a change."""

import resource
import subprocess

import pytest

from rig import oracle
from rig.bare import MAILBOX_ADDRESS
from rig.linux import drive_args
from rig.oracle import (
    SLOW_SWEEP,
    advance,
    assert_loads,
    assert_restores,
    each_dirty_log,
    load_args,
    start,
    take,
)
from rig.paths import QEMU_IMG
from rig.qmp import CommandError
from rig.vm import VM
from rig.wait import wait_until

pytestmark = each_dirty_log


@pytest.fixture
def args(accel):
    return SLOW_SWEEP.args(accel)


@pytest.fixture
def vm(args, store):
    """A VM with a first checkpoint, and changes since."""
    with VM(args) as vm:
        advance(vm)
        start(vm, store)
        advance(vm)
        yield vm


def wait_migration(vm, status):
    wait_until(lambda: vm.qmp("query-migrate").get("status") == status, f"migration {status}")


def test_failed_checkpoints_lose_no_changes(vm, args, store):
    limits = resource.prlimit(vm.pid, resource.RLIMIT_FSIZE)
    for _ in range(2):
        # The catalog still has room, so the failure comes after the pause.
        resource.prlimit(vm.pid, resource.RLIMIT_FSIZE, (4096, limits[1]))
        vm.qmp("take-cp")
        assert "File too large" in vm.wait_event("CP_FAILED")["data"]["error"]
        advance(vm)
    resource.prlimit(vm.pid, resource.RLIMIT_FSIZE, limits)
    assert assert_restores(vm, args, store)["parent"] == 0


class TestWithSnapshots:
    @pytest.fixture
    def args(self, accel, tmp_path):
        image = tmp_path / "snapshots.qcow2"
        subprocess.run([QEMU_IMG, "create", "-q", "-f", "qcow2", image, "1M"], check=True)
        return [*SLOW_SWEEP.args(accel), *drive_args(image, options="if=none,id=snapshots")]

    def test_savevm_loses_no_changes(self, vm, args, store):
        assert vm.hmp("savevm one") == ""
        advance(vm)
        assert assert_restores(vm, args, store)["parent"] == 0

    def test_what_loadvm_replaces_is_captured(self, vm, args, store):
        assert vm.hmp("savevm one") == ""
        advance(vm, 20)
        vm.qmp("stop")
        take(vm)
        assert vm.hmp("loadvm one") == ""
        assert "parent" not in assert_restores(vm, args, store)


def test_migration_taken_back_loses_no_changes(vm, args, store, tmp_path):
    oracle.migrate(vm, tmp_path / "stream")
    with pytest.raises(CommandError, match="use cont"):
        vm.qmp("take-cp")
    vm.qmp("cont")
    advance(vm)
    assert_restores(vm, args, store)


def test_cancelled_migration_loses_no_changes(vm, args, store, tmp_path):
    vm.qmp("migrate-set-parameters", max_bandwidth=100_000)
    vm.qmp("migrate", uri=f"file:{tmp_path / 'stream'}")
    wait_migration(vm, "active")
    advance(vm)
    vm.qmp("migrate_cancel")
    wait_migration(vm, "cancelled")
    advance(vm)
    assert_restores(vm, args, store)


def test_migration_between_checkpoints_carries_all_memory(vm, args, store, tmp_path):
    vm.qmp("stop-cp")
    start(vm, store, interval=1)
    vm.qmp("migrate", uri=f"file:{tmp_path / 'stream'}")
    wait_migration(vm, "completed")
    with VM([*args, "-S", "-incoming", f"file:{tmp_path / 'stream'}"]) as target:
        wait_migration(target, "completed")
        assert oracle.memory(target) == oracle.memory(vm)
    assert vm.events("CP_FAILED") == []


def test_what_a_reset_writes_is_captured(vm, args, store):
    vm.qmp("stop")
    vm.qmp("system_reset")
    vm.wait_event("RESET")
    assert_restores(vm, args, store)


def test_reboot_loses_no_changes(vm, args, store, accel):
    oracle.need_logged_boot(accel)
    advance(vm, 20)
    take(vm)
    vm.qmp("stop")
    vm.qmp("system_reset")
    vm.wait_event("RESET")
    # Only a new boot says again that it is running.
    vm.write_memory(MAILBOX_ADDRESS, bytes(8))
    vm.qmp("cont")
    advance(vm)
    assert_restores(vm, args, store)


@pytest.mark.parametrize("paused", [False, True], ids=["running", "paused"])
def test_changes_while_checkpointing_is_off_are_captured(vm, args, store, paused):
    if paused:
        vm.qmp("stop")
    vm.qmp("stop-cp")
    vm.qmp("cont")
    advance(vm)
    assert start(vm, store)["parent"] == 1
    advance(vm)
    assert_restores(vm, args, store)


def test_restart_while_paused_loses_no_changes(vm, args, store):
    # QEMU puts off the end of dirty logging until the VM next runs.
    vm.qmp("stop")
    vm.qmp("stop-cp")
    start(vm, store)
    vm.qmp("cont")
    advance(vm)
    assert_restores(vm, args, store)


def test_three_generations_in_one_process(vm, args, store):
    parent = 0
    for _ in range(3):
        advance(vm, 10)
        take(vm)
        vm.qmp("load-cp", id=parent)
        advance(vm)
        vm.qmp("stop")
        child = take(vm)
        assert child["parent"] == parent
        assert child["dirty-pages"] < 100
        assert_loads(args, store, child["id"], oracle.state(vm))
        vm.qmp("cont")
        parent = child["id"]


@pytest.mark.parametrize("same_store", [True, False], ids=["same-store", "other-stores"])
def test_three_generations_of_processes(vm, args, store, tmp_path, same_store):
    take(vm)
    vm.kill()
    source, id = store, 0
    for generation in range(3):
        target = store if same_store else tmp_path / f"{generation}.cp"
        with VM([*args, *load_args(source, id)]) as child:
            advance(child)
            first = start(child, target)
            assert first.get("parent") == (id if same_store else None)
            advance(child)
            child.qmp("stop")
            last = take(child)
            assert last["parent"] == first["id"]
            expected = oracle.state(child)
        source, id = target, last["id"]
        assert_loads(args, source, id, expected)


def test_load_from_another_store_is_captured_in_the_current_one(vm, args, store, tmp_path):
    other = tmp_path / "other.cp"
    with VM(args) as source:
        advance(source, 20)
        start(source, other)
    vm.qmp("load-cp", store=str(other))
    assert vm.qmp("query-cp")["store"] == str(store)
    advance(vm)
    assert "parent" not in assert_restores(vm, args, store)
