# SPDX-License-Identifier: GPL-2.0-or-later
"""The shortcuts of a capture, all at once: several vCPUs, hot pages and DMA both ways."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from rig import oracle
from rig.bare import MIB, PAGE, Bare, Workload
from rig.disks import Drive, create, drive
from rig.oracle import advance, completed, each_dirty_log, history, start, take
from rig.virtio import Block, Request
from rig.vm import VM

WORKLOAD = Workload(mib=16, pages=3000, cpus=3, ram_mib=64)
# Behind the guest's area.  Writes to it are so rare that none makes up for a lost one.
BUFFERS, BUFFER_PAGES = WORKLOAD.end, 24 * MIB // PAGE
DISK_SIZE = 8 * MIB


def requests(rng):
    """Reads go to quiet pages and, between the stamps, to those that the vCPUs write."""
    for _ in range(8):
        busy = WORKLOAD.base + rng.randrange(WORKLOAD.mib * MIB // PAGE - 4) * PAGE
        quiet = BUFFERS + rng.randrange(BUFFER_PAGES) * PAGE
        noise = rng.randrange(0, MIB - PAGE, 512)
        yield Request(False, noise, quiet, PAGE)
        yield Request(False, noise, busy + 512, 512)
        yield Request(True, rng.randrange(MIB, DISK_SIZE - 4 * PAGE, 512), busy, 3 * PAGE)


@contextmanager
def dma(block, rng):
    stop = threading.Event()

    def run():
        while not stop.is_set():
            block.send(list(requests(rng)))
            block.wait()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        try:
            yield
        finally:
            stop.set()
        running.result()


@each_dirty_log
@pytest.mark.parametrize(
    ("max_pause", "iothread"),
    [(0, False), (50, False), (50, True)],
    ids=["cold", "hot", "iothread"],
)
def test_checkpoints_under_stress_load_byte_for_byte(accel, max_pause, iothread, store, tmp_path):
    device = Block.DEVICE + ",iothread=io" * iothread
    args = [*WORKLOAD.args(accel), "-object", "iothread,id=io"]
    args += drive(create(tmp_path / "disk.qcow2", DISK_SIZE), device=device)
    rng = random.Random(1)
    expected = {}
    with VM([*args, *Block.args(tmp_path)]) as vm:
        advance(vm)
        with closing(Block(vm, tmp_path)) as block:
            start(vm, store, interval=2, max_pause=max_pause)
            for _ in range(4):
                with dma(block, rng):
                    completed(vm, id=history(vm)[-1]["id"] + 10)
                # It builds on all the others, so it lacks whatever they missed.
                vm.qmp("stop")
                id = take(vm)["id"]
                expected[id] = oracle.state(vm), Drive(vm, tmp_path).copy()
                vm.qmp("cont")
        assert not vm.events("CP_FAILED")
        assert sum(info["dirty-blocks"] > 0 for info in history(vm)) > 4

    with VM([*args, "-S"]) as vm:
        for id, (state, contents) in expected.items():
            vm.qmp("load-cp", store=str(store), id=id)
            oracle.assert_state(vm, state)
            Drive(vm, tmp_path).assert_equals(contents)
        for id in rng.sample(range(max(expected)), 5):
            vm.qmp("load-cp", id=id)
            vm.qmp("cont")
            assert Bare(vm).wait_rounds().mismatches == 0


def test_the_disk_and_ram_of_a_checkpoint_are_of_one_instant(accel, store, tmp_path):
    """One block is written again and again, from pages that each hold their number."""
    workload = replace(WORKLOAD, cpus=1, pages=1)
    args = [*workload.args(accel), *drive(create(tmp_path / "disk.raw"), device=Block.DEVICE)]
    with VM([*args, *Block.args(tmp_path)]) as vm:
        advance(vm)
        with closing(Block(vm, tmp_path)) as block:
            for page in itertools.count(1):
                block.send([Request(True, 0, workload.base + page * PAGE + 3072, 512)])
                block.wait()
                if page == 1:
                    start(vm, store, interval=1)
                if len(history(vm)) > 20 or page == 4000:
                    break
        vm.qmp("stop-cp")
        ids = [info["id"] for info in history(vm)][:20]

    with VM([*args, "-S"]) as vm:
        for id in ids:
            vm.qmp("load-cp", store=str(store), id=id)
            on_disk = int.from_bytes(Drive(vm, tmp_path).copy().read_bytes()[:8], "little")
            assert on_disk == Block.requests_done(vm)


@each_dirty_log
def test_hot_pages_that_cool_down_drop_out_of_checkpoints(accel, store):
    args = replace(WORKLOAD, cpus=1, rounds=150, work_us=1).args(accel)
    with VM(args) as vm:
        advance(vm)
        start(vm, store, interval=5, max_pause=50)
        Bare(vm).wait_done()
        # Periodic ones may be announced long after their instant.
        settled = take(vm)["id"] + 3
        assert completed(vm, id=settled)["dirty-pages"] < 10
        oracle.assert_restores(vm, args, store)


def test_an_interval_that_is_too_short_is_reported_as_achieved():
    with VM(replace(WORKLOAD, cpus=1, churn=True).args("tcg")) as vm:
        advance(vm)
        start(vm, None, interval=1)
        completed(vm, id=5)
        vm.qmp("stop")
        status = vm.qmp("query-cp")
        # In memory, one checkpoint begins only when the last is complete.
        assert status["interval-us"] > min(info["write-us"] for info in history(vm))
        assert status["longest-pause-us"] >= status["last"]["pause-us"] > 0
        assert "Interval achieved" in vm.hmp("info cp")
