# SPDX-License-Identifier: GPL-2.0-or-later
"""Thinning out by age, in a real VM and with the real prune.  unit/ simulates whole weeks."""

import os
import re

import pytest

from rig import lab, tool
from rig.bare import Bare, Workload
from rig.clock import DAY, HOUR, MINUTE, Clock
from rig.oracle import advance, assert_loads, load_args, start, state, take
from rig.paths import escape
from rig.qmp import CommandError
from rig.vm import VM

ARGS = [*Workload(mib=2, pages=50, ram_mib=24).args("tcg"), "-device", "pvpanic"]

# In Berlin, where summer time ends on the 31st.  The index is the id.
TIMES = [
    "2021-10-27 09:00:00+02:00",
    "2021-10-27 23:59:59+02:00",
    "2021-10-28 00:00:00+02:00",
    "2021-10-28 01:30:00+02:00",
    "2021-10-31 01:59:59+02:00",
    "2021-10-31 02:30:10+02:00",
    "2021-10-31 02:30:20+01:00",
    "2021-10-31 02:30:40+01:00",
    "2021-10-31 03:00:00+01:00",
    "2021-10-31 03:00:30+01:00",
    "2021-10-31 03:01:00+01:00",
]
RULES = [
    ({"within": "1m"}, [9, 10]),
    ({"within": "1m1ms"}, [8, 9, 10]),
    ({"minutely": 4}, [5, 7, 9, 10]),
    ({"hourly": 3}, [4, 7, 10]),
    ({"daily": 3}, [1, 3, 10]),
    ({"daily": 4}, [0, 1, 3, 10]),
    ({"last": 3, "hourly": 2, "daily": 2}, [3, 7, 8, 9, 10]),
]
each_rule = pytest.mark.parametrize(("rules", "kept"), RULES, ids=lambda value: str(value))


@pytest.fixture
def clock(tmp_path):
    return Clock(tmp_path)


@pytest.fixture
def vm(clock):
    with VM(ARGS, wrapper=clock.wrapper) as vm:
        advance(vm)
        yield vm


def listed(vm):
    return [entry["id"] for entry in vm.qmp("query-cp-list")]


def record(vm, clock, store, **options):
    for id, time in enumerate(TIMES):
        clock.set(time)
        assert (take(vm) if id else start(vm, store, **options))["id"] == id


def prune(clock, store, *options, status=0):
    return tool.query("prune", store, *options, wrapper=clock.wrapper, status=status)


@each_rule
@pytest.mark.parametrize("where", ["folder", "memory"])
def test_start_cp_keeps_what_the_rules_name(vm, clock, store, where, rules, kept):
    options = {f"keep_{name}".removesuffix("_last"): value for name, value in rules.items()}
    record(vm, clock, store if where == "folder" else None, **options)
    assert listed(vm) == kept


def test_prune_keeps_the_same(vm, clock, store):
    record(vm, clock, store)
    for rules, kept in RULES:
        options = [f"--keep-{name}={value}" for name, value in rules.items()]
        assert prune(clock, store, "--dry-run", *options)["kept"] == kept
    assert listed(vm) == list(range(len(TIMES)))
    assert prune(clock, store, "--keep-daily", 2, "--keep", 5)["kept"] == listed(vm) == [3, 5, 10]
    tool.run("verify", store)


def test_what_stays_loads_right_after_the_space_is_given_back(vm, clock, store):
    start(vm, store, keep_hourly=3, keep_within="1s")
    states = {}
    for _ in range(12):
        vm.qmp("cont")
        advance(vm, 50)
        vm.qmp("stop")
        clock.advance(20 * MINUTE)
        id = take(vm)["id"]
        states[id] = state(vm)
    vm.qmp("stop-cp")
    assert listed(vm) == [8, 11, 12]
    for id in listed(vm):
        assert_loads(ARGS, store, id, states[id])
    tool.run("verify", store)


def test_labels_stay_until_they_move(vm, clock, store):
    start(vm, store, keep_within="1m")
    take(vm, label="best")
    clock.advance(HOUR)
    take(vm, label="other")
    take(vm, label="other")
    assert listed(vm) == [1, 2, 3]
    take(vm, label="best")
    assert listed(vm) == [2, 3, 4]
    clock.advance(HOUR)
    take(vm)
    assert prune(clock, store, "--keep-within=1s")["kept"] == listed(vm) == [3, 4, 5]
    assert prune(clock, store, "--keep-within=1s", "--drop-labelled")["kept"] == [5]


def test_a_rule_by_age_lifts_the_limit_in_memory(vm):
    start(vm, None, keep_within="1h")
    for _ in range(10):
        take(vm)
    assert listed(vm) == list(range(11))
    assert "keep" not in vm.qmp("query-cp")


def test_a_clock_that_is_set_back_drops_nothing_early(vm, clock, store):
    start(vm, store, keep_within="1m")
    for step in 30, -DAY, 30:
        clock.advance(step)
        take(vm)
    assert listed(vm) == [0, 1, 2, 3]
    clock.advance(30)
    take(vm)
    assert listed(vm) == [0, 1, 3, 4]


def test_prune_measures_from_the_newest_that_is_not_in_the_future(vm, clock, store):
    start(vm, store)
    for step in HOUR, 30, 900 * DAY:
        clock.advance(step)
        take(vm)
    clock.advance(-800 * DAY)
    assert prune(clock, store, "--keep-within=1m")["kept"] == [1, 2, 3]


def test_prune_drops_nothing_if_an_age_is_unknown(vm, clock, store):
    record(vm, clock, store)
    with (store / "catalog").open("r+b") as file:
        os.pwrite(file.fileno(), b"rot", 64 * 4 + 20)
    error = prune(clock, store, "--keep-daily=1", status=1)["error"]
    assert "The age of checkpoint 4 is unknown, so nothing was dropped" in error
    assert listed(vm) == list(range(len(TIMES)))
    prune(clock, store, "--keep", "0-3,5-10")
    assert prune(clock, store, "--keep-daily=1")["kept"] == [10]


def test_the_rules_are_taken_from_hmp_and_the_command_line(store):
    words = ["keep=2", "keep-within=90s", "keep-minutely=3", "keep-hourly=4", "keep-daily=5"]
    shown = "Keeping: the newest 2, all within 90s, 3 minutely, 4 hourly, 5 daily, and the labelled"
    with VM([*ARGS, "-start-cp", ",".join([escape(store), *words])]) as vm:
        status = vm.qmp("query-cp")
        assert {f"{key}={value}" for key, value in status.items()} >= set(words)
        assert shown in vm.hmp("info cp")
        for line in "stop-cp", f"start-cp {' '.join(words)}":
            assert vm.hmp(line) == ""
        assert shown in vm.hmp("info cp")


def test_bad_rules_are_refused(vm, store):
    mistakes = [
        ("within", "5", "takes a whole number with ms, s, m, h or d"),
        ("within", "1m7d", "takes a whole number with ms, s, m, h or d"),
        ("within", "0s", "must be at least 1ms"),
        ("minutely", 0, "(must be at least 1|takes a number from 1 up)"),
        ("hourly", -1, "(must be at least 1|takes a number from 1 up)"),
        ("daily", 0, "(must be at least 1|takes a number from 1 up)"),
    ]
    for rule, value, message in mistakes:
        with pytest.raises(CommandError, match=f"keep-{rule} {message}"):
            vm.qmp("start-cp", store=str(store), **{f"keep_{rule}": value})
        stderr = tool.run("prune", store, f"--keep-{rule}={value}", status=2).stderr
        assert re.search(f"--keep-{rule} {message}", stderr)
    for rule, value in ("within", "1s"), ("minutely", 1), ("hourly", 1), ("daily", 1):
        with pytest.raises(CommandError, match=r"A member .* takes no .*keep"):
            vm.qmp("start-cp", store=str(store), member="a", **{f"keep_{rule}": value})
    assert not store.exists()


@pytest.mark.parametrize("where", ["folder", "memory"])
def test_recovery_goes_back_across_the_gaps(vm, clock, store, where):
    start(vm, store if where == "folder" else None, recover=True, keep=2, keep_hourly=9)
    for _ in range(8):
        advance(vm)
        clock.advance(20 * MINUTE)
        take(vm)
    assert listed(vm) == [0, 2, 5, 7, 8]
    for id in 7, 5, 2, 0:
        vm.hmp("o/b 0x505 1")
        assert vm.wait_event("CP_RECOVERED")["data"]["id"] == id
        assert not Bare(vm).wait_rounds().mismatches
    vm.hmp("o/b 0x505 1")
    vm.wait_event("CP_RECOVERY_FAILED")


def test_recovery_has_its_two_even_if_the_rules_keep_one(vm, store):
    start(vm, store, recover=True, keep_daily=1)
    take(vm)
    take(vm)
    assert listed(vm) == [2]
    vm.hmp("o/b 0x505 1")
    assert vm.wait_event("CP_RECOVERED")["data"]["id"] == 1
    assert not Bare(vm).wait_rounds().mismatches
    assert take(vm)["parent"] == 1 and listed(vm) == [3, 4]


def test_a_crash_does_not_stand_for_its_day(vm, clock, store):
    start(vm, store, recover=True)
    take(vm)
    vm.hmp("o/b 0x505 1")
    assert vm.wait_event("CP_RECOVERED")["data"]["crashed"] == 2
    options = "--keep-daily=1", "--drop-labelled", "--dry-run"
    assert prune(clock, store, *options)["kept"] == [1]
    assert prune(clock, store, *options, "--keep-last=1")["kept"] == [1, 2]


def test_an_exact_recording_replays_where_it_has_no_gap(clock, store, out):
    machine = [*lab.ticks_args(length="endless"), "-rtc", "clock=vm", "-icount"]
    with VM([*machine, "shift=0,rr=record"], wrapper=clock.wrapper) as vm:
        start(vm, store, keep_within="1m", keep_daily=2)
        for _ in range(8):
            clock.advance(20)
            take(vm)
        vm.qmp("stop")
        vm.qmp("stop-cp")
    assert tool.ids(store) == [0, 6, 7, 8, 9]
    result = lab.simulate(store, out, "--checkpoints", "6-9")
    assert [interval["end"] for interval in result["intervals"]] == ["exact"] * 3
    with (
        VM([*machine, "shift=0,rr=replay", "-S", *load_args(store, 0)]) as vm,
        pytest.raises(CommandError, match="6 has no log that starts at checkpoint 0"),
    ):
        vm.qmp("run-to-cp", id=6)
