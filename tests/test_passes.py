# SPDX-License-Identifier: GPL-2.0-or-later
"""Hot pages, streaming and the throttle are used where they should be, and lose no write."""

import itertools
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rig import port
from rig.bare import MIB, Bare, Workload
from rig.oracle import (
    RING,
    advance,
    assert_loads,
    assert_restores,
    completed,
    each_dirty_log,
    history,
    load_args,
    needs_kvm,
    needs_ring,
    start,
    state,
    take,
)
from rig.qtest import Qtest, qtest_args
from rig.vm import VM
from rig.wait import wait_until

# It rewrites far more than the 128 MiB that a guest of its size may have staged.
FLOOD = Workload(mib=224, pages=224 * 256, work_us=0, noise=True)
TRACE = ["-trace", "cp_*"]


def traced(vm, pattern):
    return [int(number) for number in re.findall(pattern, vm.stderr)]


def is_throttled(vm):
    return min(traced(vm, r"runs for (\d+)%"), default=100) < 100


def assert_last_restores(vm, args, store):
    """A write that an earlier checkpoint has lost is missing from this one too."""
    vm.qmp("stop")
    id = take(vm)["id"]
    assert_loads(args, store, id, state(vm))


@needs_ring
def test_stopping_the_process_as_it_resets_the_dirty_ring_loses_no_write(store):
    args = Workload(pages=3000, work_us=0).args(RING)
    with VM([*args, "-trace", "kvm_dirty_ring_protect_all"]) as vm:
        advance(vm)
        start(vm, store, interval=10, keep=2)
        # Older kernels never interrupt a reset.
        deadline = time.monotonic() + 10
        while "protect_all" not in vm.stderr and time.monotonic() < deadline:
            for number in signal.SIGSTOP, signal.SIGCONT:
                os.kill(vm.pid, number)
                time.sleep(0.001)
        vm.qmp("set-cp", interval=0)
        take(vm)
        advance(vm, 2000)
        assert_last_restores(vm, args, store)


@each_dirty_log
def test_a_guest_that_outruns_the_writer_is_throttled_and_loses_nothing(accel, store):
    args = FLOOD.args(accel)
    with VM([*args, *TRACE]) as vm:
        Bare(vm).wait_running()
        start(vm, store)
        wait_until(lambda: is_throttled(vm) or not take(vm), "the throttle")
        throttled = history(vm)[-1]["id"]
        assert_last_restores(vm, args, store)
    with VM([*args, *load_args(store, throttled)]) as vm:
        assert Bare(vm).wait_rounds().mismatches == 0


def test_a_throttled_guest_gets_more_time_for_its_heartbeat_but_not_for_ever(tmp_path, store):
    registers = port.Registers(tmp_path / "qtest")
    with VM([*FLOOD.args("tcg"), *TRACE, *port.device_args(), *registers.args]) as vm:
        Bare(vm).wait_running()
        registers.connect(vm)
        vm.qmp("start-cp", store=str(store), interval=1, keep=2)

        def extended():
            registers.write(port.HEARTBEAT, 5)
            return "cp_heartbeat_extended" in vm.stderr

        wait_until(extended, "more time", interval=0.02)
        registers.write(port.HEARTBEAT, 0)
        vm.qmp("stop")
        vm.qmp("stop-cp")
        start(vm, None, recover=True)
        registers.write(port.HEARTBEAT, 5)
        vm.qmp("cont")
        wait_until(lambda: vm.events("CP_RECOVERED") or vm.events("CP_RECOVERY_FAILED"), "a hang")


def test_pages_that_are_staged_stay_right_when_a_later_pass_streams(accel, tmp_path, store):
    args = Workload(mib=1, pages=1, ram_mib=224).args(accel)
    values = itertools.count(1)
    with VM([*args, *TRACE, *qtest_args(tmp_path / "qtest")]) as vm, ThreadPoolExecutor() as pool:
        Bare(vm).wait_running()
        qtest = Qtest(tmp_path / "qtest")
        start(vm, store, max_pause=0)

        def streams_after_staging():
            qtest.ask(f"memset {64 * MIB} {120 * MIB} {next(values) % 256}")
            since = len(vm.stderr)
            taking = pool.submit(take, vm)
            wait_until(lambda: "cp_measure" in vm.stderr[since:], "a pass", interval=0.002)
            # This overlaps the pages that the pass has copied first.
            qtest.ask(f"memset {32 * MIB} {40 * MIB} {next(values) % 256}")
            taking.result()
            return re.search("(?s)streamed 0.*streamed 1", vm.stderr[since:])

        wait_until(streams_after_staging, "such a capture")
        assert_last_restores(vm, args, store)


@needs_kvm
@pytest.mark.parametrize("options", [{}, {"max_pause": 0.5}], ids=["default", "max-pause"])
def test_only_the_default_takes_a_long_pause_to_save_faults(options, store):
    args = Workload(mib=40, pages=8000, work_us=0).args("kvm")
    with VM([*args, *TRACE]) as vm:
        Bare(vm).wait_running()
        start(vm, store, interval=100, **options)
        if not options:
            (fault_ns,) = traced(vm, r"(\d+) ns, measured 1")
            if fault_ns < 3000:
                pytest.skip("faults are cheap on this host")
            wait_until(lambda: max(traced(vm, r"(\d+) of them hot")) >= 8000, "a long pause")
        last = completed(vm, id=history(vm)[-1]["id"] + 8)["id"]
        assert not options or max(traced(vm, r"(\d+) of them hot")) < 4000
        assert_restores(vm, args, store)
        vm.qmp("load-cp", id=last)
        vm.qmp("cont")
        assert Bare(vm).wait_rounds().mismatches == 0
