# SPDX-License-Identifier: GPL-2.0-or-later
"""What the QMP commands and events promise."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from rig import oracle, tool
from rig.bare import Bare, Workload
from rig.oracle import SLOW_SWEEP, advance, completed, history, load_args, start, status, take
from rig.qmp import CommandError
from rig.vm import VM
from rig.wait import wait_until

ARGS = SLOW_SWEEP.args("tcg")


@pytest.fixture
def vm():
    with VM(ARGS) as vm:
        advance(vm)
        yield vm


def ids(vm):
    return [info["id"] for info in history(vm)]


def loaded(vm, **args):
    vm.qmp("load-cp", **args)
    return vm.qmp("query-cp")["parent"]


def test_query_before_any_start_reports_nothing(vm):
    assert vm.qmp("query-cp") == {
        "active": False,
        "in-memory": False,
        "encrypted": False,
        "completed": 0,
        "failed": 0,
        "stored-bytes": 0,
        "longest-pause-us": 0,
    }


def test_start_has_defaults_and_takes_a_checkpoint_at_once(vm, store):
    vm.qmp("start-cp", store=str(store))
    assert completed(vm)["id"] == 0
    expected = {"active": True, "store": str(store), "interval": 2000}
    report = vm.qmp("query-cp")
    assert expected.items() <= report.items() and "max-pause" not in report


def test_query_agrees_with_the_events(vm, store):
    both = [start(vm, store, count=5, max_pause=0.5), take(vm)]
    report = vm.qmp("query-cp")
    assert isinstance(report.pop("io-uring"), bool)
    assert report.pop("interval-us") == tool.query("stats", store)[1]["interval-us"]
    assert report == {
        "active": True,
        "store": str(store),
        "in-memory": False,
        "encrypted": False,
        "interval": 0,
        "max-pause": 0.5,
        "count": 5,
        "completed": 2,
        "failed": 0,
        "stored-bytes": sum(info["stored-bytes"] for info in both),
        "longest-pause-us": max(info["pause-us"] for info in both),
        "last": both[1],
        "parent": 1,
    }


def test_completed_event_describes_the_checkpoint(vm, store):
    assert not {"parent", "label"} & start(vm, store).keys()
    advance(vm)
    info = take(vm, label="here")
    figures = [info.pop(key) for key in ("pause-us", "dirty-pages", "stored-bytes", "write-us")]
    assert min(figures) > 0
    assert info == {"id": 1, "parent": 0, "label": "here", "dirty-blocks": 0}


def test_periodic_checkpoints_form_a_chain(vm, store):
    start(vm, store, interval=5)
    completed(vm, id=4)
    assert [(info["id"], info["parent"]) for info in history(vm)[1:5]] == [
        (id + 1, id) for id in range(4)
    ]


@pytest.mark.parametrize("interval", [0, 2**31 - 1])
def test_no_checkpoint_comes_before_it_is_due(vm, store, interval):
    start(vm, store, interval)
    advance(vm, 10)
    assert take(vm)["id"] == 1


@pytest.mark.parametrize("count", [1, 3])
def test_count_ends_checkpointing_without_a_closing_one(vm, store, count):
    start(vm, store, interval=5, count=count)
    wait_until(lambda: not vm.qmp("query-cp")["active"], "the count to run out")
    advance(vm)
    vm.qmp("stop-cp")
    assert ids(vm) == list(range(count))


def test_count_includes_checkpoints_on_request(vm, store):
    start(vm, store, count=2)
    take(vm)
    assert not vm.qmp("query-cp")["active"]


def test_no_periodic_checkpoints_while_paused(vm, store):
    vm.qmp("stop")
    start(vm, store, interval=1)
    # Each of these takes several intervals.
    for expected in range(1, 4):
        oracle.memory(vm)
        assert take(vm)["id"] == expected
    assert status(vm) == "paused"
    vm.qmp("cont")
    completed(vm, id=5)


def test_periodic_checkpoints_go_on_after_a_suspend(vm, store):
    start(vm, store, interval=1)
    oracle.suspend(vm)
    take(vm)
    oracle.memory(vm)  # outlasts the interval
    last = take(vm)["id"]
    vm.qmp("system_wakeup")
    completed(vm, timeout=30, id=last + 2)


def test_start_on_a_paused_vm_captures_it_before_cont(store):
    with VM([*ARGS, "-S"]) as vm:
        expected = oracle.state(vm)
        vm.qmp("start-cp", store=str(store))
        vm.qmp("cont")
        completed(vm)
    oracle.assert_loads(ARGS, store, 0, expected)


def test_take_returns_once_captured(vm, store):
    start(vm, store)
    vm.qmp("stop")
    writes = Bare(vm).mailbox().writes
    id = vm.qmp("take-cp")["id"]
    vm.qmp("cont")
    advance(vm)
    vm.qmp("stop")
    assert loaded(vm) == id
    assert Bare(vm).mailbox().writes == writes


def test_requests_from_two_monitors_get_a_checkpoint_each(vm, store):
    vm.qmp("start-cp", store=str(store), interval=1)
    first, second = vm.monitor, vm.second_monitor()
    with ThreadPoolExecutor() as pool:
        by_qmp = pool.submit(lambda: [first.qmp("take-cp")["id"] for _ in range(10)])
        by_hmp = pool.submit(lambda: [int(second.hmp("take-cp").split()[-1]) for _ in range(10)])
        taken = {*by_qmp.result(), *by_hmp.result()}
    vm.qmp("stop-cp")
    assert len(taken) == 20
    assert taken <= set(ids(vm))


def test_label_moves_to_the_newest_checkpoint_given_it(vm, store):
    start(vm, store)
    take(vm, label="good")
    take(vm, label="other")
    assert loaded(vm, label="good") == 1
    take(vm, label="good")
    take(vm)
    assert [loaded(vm, label=label) for label in ("good", "other")] == [3, 2]


@pytest.mark.parametrize("label", ["x" * 255, "1a", "-1", "après l'été, 2"], ids=lambda s: s[:5])
def test_unusual_label_is_kept(vm, store, label):
    start(vm, store)
    assert take(vm, label=label)["label"] == label
    take(vm)
    assert loaded(vm, label=label) == 1


@pytest.mark.parametrize(
    ("label", "message"),
    [("123", "all digits"), ("", "1 to 255"), ("x" * 256, "1 to 255"), ("é" * 128, "1 to 255")],
    ids=["digits", "empty", "long", "long-in-bytes"],
)
def test_bad_label_is_refused(vm, store, label, message):
    start(vm, store)
    with pytest.raises(CommandError, match=message):
        vm.qmp("take-cp", label=label)
    assert take(vm)["id"] == 1


def test_load_defaults_to_the_newest_of_the_current_store(vm, store):
    start(vm, store)
    take(vm)
    assert loaded(vm, id=0) == 0
    assert loaded(vm) == 1
    vm.qmp("stop-cp")
    assert loaded(vm) == 2


def test_load_makes_its_store_the_current_one(vm, store):
    start(vm, store)
    with VM(ARGS) as other:
        assert loaded(other, store=str(store)) == 0
        assert other.qmp("query-cp")["store"] == str(store)
        assert loaded(other) == 0


def test_periodic_checkpoints_go_on_from_a_loaded_one(vm, store):
    start(vm, store, interval=5)
    completed(vm, id=2)
    vm.qmp("load-cp", id=0)
    completed(vm, id=1)
    assert completed(vm, parent=0)["id"] > 2


def test_ids_go_on_in_a_continued_store(vm, store):
    start(vm, store)
    vm.qmp("stop-cp")
    assert start(vm, store)["id"] == 2
    vm.kill()
    with VM(ARGS) as other:
        first = start(other, store)
        assert (first["id"], first.get("parent")) == (3, None)


def end(vm, how):
    if how == "stop-cp":
        vm.qmp("stop-cp")
        assert not vm.qmp("query-cp")["active"]
        vm.kill()
        return
    if how == "quit":
        vm.quit()
    elif how == "SIGTERM":
        os.kill(vm.pid, signal.SIGTERM)
    else:
        oracle.power_off(vm)
    assert vm.wait() == 0


@pytest.mark.parametrize("how", ["stop-cp", "quit", "SIGTERM", "power-off"])
def test_ending_takes_a_closing_checkpoint(accel, store, how):
    args = SLOW_SWEEP.args(accel)
    with VM(args) as vm:
        start(vm, store)
        advance(vm)
        writes = Bare(vm).mailbox().writes
        end(vm, how)
        completed(vm, id=1)
        assert ids(vm) == [0, 1]
    # Stopped, since a guest that had powered off boots anew.
    with VM([*args, "-S", *load_args(store, 1)]) as vm:
        assert Bare(vm).mailbox().writes >= writes
        vm.qmp("cont")
        advance(vm)


@pytest.mark.parametrize("how", ["stop-cp", "quit", "SIGTERM"])
def test_no_closing_checkpoint_if_the_guest_did_not_run(vm, store, how):
    start(vm, store)
    vm.qmp("stop")
    vm.qmp("take-cp")
    end(vm, how)
    with VM([*ARGS, "-S"]) as other:
        assert loaded(other, store=str(store)) == 1


def test_no_closing_checkpoint_if_the_guest_stopped_during_the_last(store):
    # Large, so that the stop most likely comes while the pages are being copied.
    with VM(Workload(mib=64, work_us=0).args("tcg")) as vm:
        advance(vm)
        vm.qmp("start-cp", store=str(store), interval=0)
        vm.qmp("stop")
        stopped = Bare(vm).mailbox()
        vm.qmp("stop-cp")
        ran_since = []
        for id in ids(vm):
            vm.qmp("load-cp", id=id)
            ran_since.append(Bare(vm).mailbox() != stopped)
    assert ran_since in ([False], [True, False])


def test_no_closing_checkpoint_after_a_load_into_a_paused_vm(vm, store):
    start(vm, store)
    vm.qmp("stop")
    vm.qmp("load-cp")
    vm.qmp("stop-cp")
    assert ids(vm) == [0]


def test_closing_checkpoint_covers_the_time_after_a_wakeup(vm, store):
    oracle.suspend(vm)
    start(vm, store)
    vm.qmp("system_wakeup")
    vm.wait_event("WAKEUP")
    vm.qmp("stop-cp")
    assert ids(vm) == [0, 1]


def test_power_off_ends_checkpointing_in_a_qemu_that_stays(store):
    with VM([*ARGS, "-no-shutdown"]) as vm:
        advance(vm)
        start(vm, store)
        oracle.power_off(vm)
        completed(vm, id=1)
        assert (status(vm), vm.qmp("query-cp")["active"]) == ("shutdown", False)
        vm.quit()
        assert ids(vm) == [0, 1]


def test_quit_waits_for_the_checkpoint_in_progress(vm, store):
    vm.qmp("start-cp", store=str(store))
    vm.quit()
    with VM([*ARGS, *load_args(store, 0)]) as other:
        advance(other)


def test_stop_without_a_start_does_nothing(vm):
    assert vm.qmp("stop-cp") == {}
    assert vm.events() == []
