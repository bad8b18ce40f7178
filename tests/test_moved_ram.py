# SPDX-License-Identifier: GPL-2.0-or-later
"""A fresh load, and one with share-ram, move RAM's pages aside; if they fail, back again."""

import re

import pytest

from rig import oracle
from rig.bare import MIB, Bare, Workload
from rig.clones import mappings
from rig.oracle import assert_state
from rig.preload import preload
from rig.qmp import CommandError
from rig.vm import VM
from test_clones import record

WORKLOAD = Workload(mib=24, pages=300, ram_mib=256)
ARGS = [*WORKLOAD.args("tcg"), "-device", "virtio-rng-pci"]
each_way = pytest.mark.parametrize("share", [False, True], ids=["fresh", "shared"])


@pytest.fixture
def refused(tmp_path):
    """A store whose load fails only once RAM has been replaced."""
    record([*ARGS, "-global", "virtio-rng-pci.disable-modern=on"], tmp_path / "refused.cp", 1)
    return str(tmp_path / "refused.cp")


def ram_flags(vm):
    """What the host has been told of the mappings of main memory, and how much each covers."""
    start = int(vm.hmp("gpa2hva 0").split()[-1], 16)
    sizes = {}
    for entry in mappings(vm):
        first, end = (int(each, 16) for each in entry.split()[0].split("-"))
        if start <= first < start + WORKLOAD.ram_mib * MIB:
            flags = re.search("VmFlags:.*", entry)[0]
            sizes[flags] = sizes.get(flags, 0) + end - first
    return sizes


@each_way
def test_a_signal_leaves_no_hole_that_another_thread_could_be_given(
    share, refused, store, tmp_path
):
    (state,) = record(ARGS, store, 1)
    wrapper, counts = preload("signal-moves", tmp_path, 2)
    with VM(ARGS, wrapper=wrapper) as vm:
        Bare(vm).wait_rounds()
        vm.qmp("stop")
        vm.qmp("system_reset")
        assert vm.qmp("query-status")["status"] == "prelaunch"
        before = oracle.memory(vm)
        with pytest.raises(CommandError, match="refused its saved state"):
            vm.qmp("load-cp", store=refused, share_ram=share)
        assert oracle.memory(vm) == before
        vm.qmp("load-cp", store=str(store), share_ram=share)
        assert_state(vm, state)
    moved, holes = counts
    assert (moved >= 3 * WORKLOAD.mib * MIB, holes) == (True, 0)


@each_way
def test_empty_ram_stays_where_it_is_and_is_empty_again_after_a_failure(share, refused, tmp_path):
    # Reading RAM gives it pages, so the right values come from another VM.
    with VM([*ARGS, "-S"]) as vm:
        before = ram_flags(vm), oracle.memory(vm)
    wrapper, counts = preload("signal-moves", tmp_path, 2)
    with VM([*ARGS, "-S"], wrapper=wrapper) as vm:
        with pytest.raises(CommandError, match="refused its saved state"):
            vm.qmp("load-cp", store=refused, share_ram=share)
        moved, _ = counts
        assert 0 < moved < WORKLOAD.ram_mib * MIB / 8
        assert (ram_flags(vm), oracle.memory(vm)) == before
        vm.qmp("cont")
        assert not Bare(vm).wait_rounds().mismatches


def test_a_fresh_load_leaves_the_hosts_advice_on_ram_as_it_was(store):
    record(ARGS, store, 1)
    with VM([*ARGS, "-S"]) as vm:
        before = ram_flags(vm)
        vm.qmp("load-cp", store=str(store), lazy=False)
        assert ram_flags(vm) == before
