# SPDX-License-Identifier: GPL-2.0-or-later
"""The first checkpoint after a load looks only at what has changed, wherever that is known."""

import pytest

from rig import disks, oracle, tool
from rig.bare import MIB, PAGE
from rig.clones import clone_args
from rig.oracle import SLOW_SWEEP, advance, assert_loads, each_dirty_log, load_args, start
from rig.paths import escape
from rig.vm import VM
from test_clones import TCG, WORKLOAD, record, run_a_while

ALL_PAGES = WORKLOAD.ram_mib * MIB // PAGE


def first_checkpoint(vm, args, store):
    """Of a paused VM.  Returns how many pages it has looked at."""
    info = start(vm, store)
    assert_loads(args, store, info["id"], oracle.state(vm))
    return info["dirty-pages"]


@each_dirty_log
def test_that_of_a_clone_takes_only_what_the_guest_and_others_wrote(accel, store):
    record(WORKLOAD.args(accel.split(",")[0]), store)
    args = WORKLOAD.args(accel)
    with VM([*args, *clone_args(store)]) as vm:
        run_a_while(vm)
        vm.write_memory(WORKLOAD.end + MIB, b"not by the guest")
        read = vm.bytes_read()
        assert WORKLOAD.pages < first_checkpoint(vm, args, store) < WORKLOAD.pages + 300
        assert vm.bytes_read() - read < WORKLOAD.mib * MIB // 4


def test_also_while_the_guest_runs_on(accel, store):
    args = SLOW_SWEEP.args(accel)
    with VM(args) as vm:
        advance(vm)
        start(vm, store)
    with VM([*args, *clone_args(store)]) as vm:
        advance(vm)
        assert start(vm, store)["dirty-pages"] < 500
        advance(vm)
        oracle.assert_restores(vm, args, store)


@pytest.mark.parametrize("lazy", ["on", "off"])
def test_that_of_any_vm_that_has_not_run_since_takes_next_to_nothing(accel, lazy, store):
    args = WORKLOAD.args(accel)
    record(args, store)
    load = ["-load-cp", f"store={escape(store)},id=0,lazy={lazy}"]
    with VM([*args, *load, "-start-cp", f"store={escape(store)},interval=0"]) as vm:
        run_a_while(vm)
        assert tool.query("info", store, 2)["dirty-pages"] < WORKLOAD.pages + 300
        oracle.assert_restores(vm, args, store)
    with VM([*args, "-S", *load]) as vm:
        vm.write_memory(WORKLOAD.end + MIB, b"not by the guest")
        assert 0 < first_checkpoint(vm, args, store) < 100


@pytest.mark.parametrize("suspended", [False, True])
def test_once_such_a_vm_has_run_all_pages_are_looked_at(accel, suspended, store):
    args = WORKLOAD.args(accel)
    with VM(args) as vm:
        advance(vm)
        if suspended:
            oracle.suspend(vm)
        start(vm, store)
    with VM([*args, *load_args(store, 0)]) as vm:
        if suspended:
            vm.qmp("system_wakeup")
            vm.wait_event("WAKEUP")
        else:
            advance(vm)
        vm.qmp("stop")
        assert first_checkpoint(vm, args, store) >= ALL_PAGES


@pytest.mark.parametrize("share", [False, True])
def test_another_store_gets_all_pages(share, store, tmp_path):
    record(TCG, store)
    with VM([*TCG, "-S", *(clone_args if share else load_args)(store, 0)]) as vm:
        assert first_checkpoint(vm, TCG, tmp_path / "other.cp") >= ALL_PAGES
        vm.qmp("stop-cp")
        run_a_while(vm)
        # The dirty log has been emptied since the load.
        assert first_checkpoint(vm, TCG, store) >= ALL_PAGES


@pytest.mark.parametrize("share", ["on", "off"])
def test_the_checkpoint_may_be_pruned_meanwhile(share, store):
    record(TCG, store, 1)
    record(TCG, store, 1)
    load = ["-load-cp", f"store={escape(store)},id=0,lazy=off,share-ram={share}"]
    with VM([*TCG, "-S", *load]) as vm:
        tool.run("prune", store, "--keep-last", 1)
        assert tool.ids(store) == [1]
        first_checkpoint(vm, TCG, store)
    assert not tool.damaged(store)


def test_loadvm_replaces_ram_without_the_dirty_log(store, tmp_path):
    args = [*TCG, *disks.drive(disks.create(tmp_path / "disk.qcow2"))]
    record(args, store, 1)
    with VM([*args, "-S", *clone_args(store)]) as vm:
        assert not vm.hmp("savevm s") and not vm.hmp("loadvm s")
        assert first_checkpoint(vm, args, store) >= ALL_PAGES
