# SPDX-License-Identifier: GPL-2.0-or-later
"""Checkpoints that begin before the last is durable, and noise that goes past the page cache."""

from itertools import pairwise

from rig import oracle
from rig.bare import Bare, Workload
from rig.oracle import advance, completed, each_dirty_log, history, load_args, start, take
from rig.vm import VM


@each_dirty_log
def test_overlapping_checkpoints_come_in_order_and_lose_no_page(accel, store):
    args = Workload(mib=8, sweep=True, work_us=1000, ram_mib=32).args(accel)
    with VM(args) as vm:
        Bare(vm).wait_running()
        start(vm, store, interval=1, keep=40)
        completed(vm, id=100)
        oracle.assert_restores(vm, args, store, detour=take(vm)["id"] - 20)
        assert all(b["parent"] == a["id"] for a, b in pairwise(history(vm)))
        assert not vm.events("CP_FAILED")


@each_dirty_log
def test_noise_that_streams_from_a_running_guest_loads(accel, store):
    args = Workload(mib=144, pages=4000, work_us=0, noise=True).args(accel)
    with VM(args) as vm:
        advance(vm)
        start(vm, store)
        Bare(vm).wait_rounds()
        oracle.assert_restores(vm, args, store)
    with VM([*args, *load_args(store, 0)]) as vm:
        assert Bare(vm).wait_rounds().mismatches == 0
