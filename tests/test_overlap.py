# SPDX-License-Identifier: GPL-2.0-or-later
"""Checkpoints that begin before the last is durable, and writes that go past the page cache."""

import socket
from contextlib import contextmanager
from itertools import pairwise

import pytest

from rig import oracle
from rig.bare import Bare, Workload
from rig.disks import Drive, create, drive
from rig.linux import Linux, linux_args
from rig.oracle import advance, completed, each_dirty_log, history, load_args, start, take
from rig.preload import preload
from rig.vm import VM
from rig.wait import wait_until

SLOT_BYTES = 64
STALL, FAIL = 0, 1


@contextmanager
def doomed_checkpoints(vm, store, syncs):
    """Within this, at least three are in flight.  Then their sync fails."""
    size = (store / "catalog").stat().st_size
    syncs[STALL] = 1
    try:
        vm.qmp("set-cp", interval=10)
        # Each takes its slot as it begins to write.
        wait_until(
            lambda: (store / "catalog").stat().st_size >= size + 4 * SLOT_BYTES, "four checkpoints"
        )
        yield
    finally:
        syncs[FAIL] = 1
        syncs[STALL] = 0
    for _ in range(3):
        assert "Input/output error" in vm.wait_event("CP_FAILED")["data"]["error"]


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
def test_what_only_failed_checkpoints_had_is_in_the_next(accel, store, tmp_path):
    wrapper, syncs = preload("bad-sync", tmp_path, 2)
    args = [*oracle.SLOW_SWEEP.args(accel), *drive(create(tmp_path / "disk.qcow2"), "snapshot=on")]
    with VM(args, wrapper=wrapper) as vm:
        Bare(vm).wait_running()
        start(vm, store)
        disk = Drive(vm, tmp_path)
        disk.scribble(1)
        expected = disk.copy()
        advance(vm)
        with doomed_checkpoints(vm, store, syncs):
            assert len(history(vm)) == 1
        first = completed(vm)
        assert first["parent"] == 0
        oracle.assert_restores(vm, args, store)
        vm.qmp("load-cp", id=first["id"])
        disk.assert_equals(expected)


def test_a_held_packet_does_not_leave_for_checkpoints_in_flight(store, tmp_path):
    wrapper, syncs = preload("bad-sync", tmp_path, 2)
    with socket.socket(type=socket.SOCK_DGRAM) as peer, VM(linux_args(), wrapper=wrapper) as vm:
        peer.bind(("127.0.0.1", 0))
        guest = Linux(vm)
        guest.wait_boot()
        guest.run("arp -s 10.0.2.2 52:55:0a:00:02:02")
        start(vm, store, hold_output=True)
        guest.run(f"timeout 0.3 tftp -g -l /tmp/x -r sent 10.0.2.2 {peer.getsockname()[1]} || true")
        wait_until(lambda: vm.qmp("query-cp")["held"]["packets"], "a packet")
        with doomed_checkpoints(vm, store, syncs), pytest.raises(BlockingIOError):
            peer.recv(100, socket.MSG_DONTWAIT)
        peer.settimeout(60)
        assert b"sent" in peer.recv(100)
        vm.qmp("query-cp")
        assert len(history(vm)) >= 3


@each_dirty_log
def test_checkpoints_that_are_late_load(accel, store):
    args = Workload(mib=16, pages=3000, work_us=0, churn=True).args(accel)
    with VM(args) as vm:
        advance(vm)
        start(vm, store, interval=1, keep=20)
        completed(vm, id=20)
        vm.qmp("set-cp", interval=0)
        late = oracle.assert_restores(vm, args, store, detour=take(vm)["id"] - 5)["id"] - 5
    with VM([*args, *load_args(store, late)]) as vm:
        assert Bare(vm).wait_rounds().mismatches == 0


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
