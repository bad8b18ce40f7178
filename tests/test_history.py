# SPDX-License-Identifier: GPL-2.0-or-later
"""Listing checkpoints from the monitor, going back by age, and the guide to it all."""

import os
import re

import pytest

from rig import disks, group, manual, tool
from rig.bare import Bare, Workload
from rig.clock import DAY, HOUR, MINUTE, Clock
from rig.oracle import advance, assert_state, load_args, power_off, start, state, take
from rig.paths import escape
from rig.place import Place
from rig.qmp import CommandError
from rig.vm import VM, QemuDied

GUEST = Workload(mib=2, pages=50, ram_mib=24)
ARGS = [*GUEST.args("tcg"), "-device", "pvpanic"]


@pytest.fixture
def clock(tmp_path):
    return Clock(tmp_path)


@pytest.fixture
def vm(clock, tmp_path):
    with VM(ARGS, wrapper=clock.wrapper, place=Place(tmp_path)) as vm:
        advance(vm)
        yield vm


@pytest.fixture(params=["folder", "memory"])
def where(request, store):
    return store if request.param == "folder" else None


def take_each(vm, clock, seconds, count):
    for _ in range(count):
        clock.advance(seconds)
        take(vm)


def listed(vm, key="id", **args):
    return [entry.get(key) for entry in vm.qmp("query-cp-list", **args)]


def go_back(vm, ago, **args):
    vm.qmp("load-cp", ago=ago, **args)
    return vm.qmp("query-cp")["parent"]


def damage_entry(store, id):
    with (store / "catalog").open("r+b") as file:
        os.pwrite(file.fileno(), b"rot", 64 * id + 20)


def test_without_a_store_the_list_is_empty(vm):
    assert vm.qmp("query-cp-list") == []
    assert vm.hmp("info cp-list") == "There is no current store\n"


def test_the_list_is_that_of_the_tool(vm, clock, store):
    start(vm, store, recover=True)
    take(vm, label="twice")
    take(vm, label='é "\x1b[2J')
    take(vm, label="twice")
    vm.hmp("o/b 0x505 1")
    vm.wait_event("CP_RECOVERED")
    take(vm)
    take(vm)
    vm.qmp("set-action", shutdown="pause")
    power_off(vm)
    vm.wait_event("SHUTDOWN")
    vm.qmp("stop-cp")
    tool.run("prune", store, "--keep", "0-4,6-7")
    damage_entry(store, 0)

    entries = vm.qmp("query-cp-list")
    assert entries == tool.query("list", store)
    rare = {"damaged", "former-label", "label", "crash", "ancestor", "powered-off"}
    assert rare <= {key for entry in entries for key in entry}
    table = vm.hmp("info cp-list")
    assert table == tool.run("list", store, wrapper=clock.wrapper).stdout
    assert "2021-06-07 12:00:00" in table and "\x1b" not in table


def test_the_list_has_the_overlays_of_the_store(tmp_path, store):
    args = [*disks.idle_args(), *disks.drive(disks.create(tmp_path / "disk.qcow2"))]
    with VM(args) as vm:
        start(vm, store)
    with VM(args + load_args(store)) as vm:
        drive = disks.Drive(vm, tmp_path)
        drive.scribble(1)
        drive.io("flush")
        assert vm.qmp("query-cp-list") == tool.query("list", store)
        assert [overlay["in-use"] for overlay in listed(vm, "overlays")[0]] == [True]
        assert "in use" in vm.hmp("info cp-list")


def test_listing_does_not_disturb_a_group_s_checkpoint(store):
    with VM(ARGS) as vm:
        vm.qmp("start-cp", store=str(store), member="a")
        group.checkpoint([vm])
        epoch = group.arm([vm])
        assert vm.qmp("query-cp-list") == tool.query("list", store)
        assert listed(vm, "members")[0][0]["name"] == "a"
        group.freeze([vm], epoch)
        assert vm.qmp("commit-cp", members=[vm.qmp("prepare-cp")])["id"] == 1


def test_a_store_at_a_url_is_listed_and_searched(vm, clock, store, nginx):
    start(vm, store)
    take_each(vm, clock, MINUTE, 3)
    vm.qmp("stop-cp")
    url = f"http://127.0.0.1:{nginx.port}/{store.name}"
    with VM([*ARGS, "-S", "-load-cp", f"store={url},ago=2m"], wrapper=clock.wrapper) as other:
        assert other.qmp("query-cp")["parent"] == 1
        assert other.qmp("query-cp-list") == tool.query("list", store)


def test_a_store_in_memory_is_listed_after_its_session_too(vm):
    start(vm, None, keep=2)
    announced = [take(vm, label="early"), *(take(vm) for _ in range(4))]
    assert listed(vm) == [1, 4, 5]
    for entry in vm.qmp("query-cp-list"):
        assert announced[entry["id"] - 1].items() <= entry.items()
    vm.qmp("stop-cp")
    assert listed(vm, "ancestor") == [None, 1, 5]
    assert re.search(r"\no +1 +0 .* early\n\* +5 +4 .*\n\* +6 +5 ", vm.hmp("info cp-list"))


def test_the_list_comes_in_pages(vm, clock, store):
    start(vm, store)
    take_each(vm, clock, 1, 6)
    assert listed(vm, limit=3) == [4, 5, 6]
    assert listed(vm, limit=3, before=4) == [1, 2, 3]
    assert listed(vm, "ancestor", limit=3, before=4) == [0, 1, 2]
    assert listed(vm, limit=2**62, before=1) == [0]
    assert listed(vm, before=0) == listed(vm, before=-5) == []
    with pytest.raises(CommandError, match="limit must be at least 1"):
        listed(vm, limit=0)
    rows = vm.hmp("info cp-list 2").splitlines()
    assert [row.split()[:2] for row in rows[1:3]] == [["*", "5"], ["*", "6"]]
    assert rows[3:] == ["These are the newest 2 of 7; 'info cp-list 7' shows all"]
    assert "count must be at least 1" in vm.hmp("info cp-list -1")


def test_a_long_list_has_to_be_asked_for(vm, store):
    start(vm, store, count=1)
    with (store / "catalog").open("ab") as catalog:
        catalog.write(b"x" * 64 * 10_000)
    with pytest.raises(CommandError, match=r"10001 checkpoints .* give a limit"):
        listed(vm)
    assert listed(vm, limit=2) == [9_999, 10_000]
    assert "the newest 1000 of 10001" in vm.hmp("info cp-list")


def test_a_deleted_store_gives_an_error(vm, store):
    start(vm, store, count=1)
    (store / "catalog").unlink()
    with pytest.raises(CommandError, match=r"Cannot open .*catalog"):
        listed(vm)
    assert vm.hmp("info cp-list").startswith("Error: Cannot open")
    with pytest.raises(CommandError, match=r"Cannot open .*catalog"):
        go_back(vm, "0s")


def test_lists_beside_drops_and_collections_are_sound(where):
    with VM(Workload(mib=2, pages=500, churn=True, ram_mib=32).args("tcg")) as vm:
        advance(vm)
        start(vm, where, keep_within="50ms", keep_daily=9, interval=5)
        while vm.qmp("query-cp")["stored-bytes"] < 60 << 20:
            first, *later = vm.qmp("query-cp-list")
            assert first["id"] == 0
            assert all("ancestor" in entry and "damaged" not in entry for entry in later)
        assert listed(vm)[1] > 1 and vm.stderr == ""


def test_ago_loads_the_newest_that_is_old_enough(vm, clock, where):
    states = []
    for id in range(4):
        vm.qmp("cont")
        advance(vm)
        vm.qmp("stop")
        assert (take(vm) if id else start(vm, where))["id"] == id
        states.append(state(vm))
        clock.advance(MINUTE)
    for ago, id in ("0s", 3), ("1m", 3), ("60001ms", 2), ("120s", 2), ("2m1s", 1), ("0d0h4m", 0):
        assert go_back(vm, ago) == id
        assert_state(vm, states[id])
    vm.qmp("cont")
    assert not Bare(vm).wait_rounds().mismatches


def test_ago_stays_on_the_vm_s_own_branch(vm, clock, where):
    start(vm, where)
    take_each(vm, clock, HOUR, 3)
    vm.qmp("load-cp", id=1)
    assert go_back(vm, "0s") == 1
    take_each(vm, clock, HOUR, 2)
    assert go_back(vm, "1h") == 4
    assert vm.hmp("load-cp ago=61m") == "Loaded checkpoint 1\n"


def test_ago_crosses_dropped_checkpoints(clock, where):
    # It writes enough for several collections, which erase slots in memory.
    churn = Workload(mib=2, pages=500, churn=True, ram_mib=32)
    with VM(churn.args("tcg"), wrapper=clock.wrapper) as vm:
        advance(vm)
        start(vm, where, keep=2, keep_daily=5)
        for _ in range(60):
            Bare(vm).wait_rounds(1)
            take_each(vm, clock, HOUR, 1)
        assert listed(vm) == [0, 11, 35, 59, 60]
        assert [go_back(vm, ago) for ago in ("2h", "2d", "60h")] == [35, 11, 0]
        assert not Bare(vm).wait_rounds().mismatches


def test_ago_works_from_a_checkpoint_that_is_pruned(vm, clock, store):
    start(vm, store)
    take_each(vm, clock, MINUTE, 3)
    tool.run("prune", store, "--keep", "0-1")
    assert go_back(vm, "1s") == 1
    take_each(vm, clock, MINUTE, 1)
    vm.qmp("load-cp", id=0)
    tool.run("prune", store, "--keep-last", 1)
    with pytest.raises(CommandError, match=r"Checkpoint 0 .* no ancestor of it is left"):
        go_back(vm, "1s")


def test_ago_after_the_clock_was_set_back(vm, clock, store):
    start(vm, store)
    take_each(vm, clock, HOUR, 2)
    take_each(vm, clock, -90 * MINUTE, 1)
    clock.advance(MINUTE)
    assert go_back(vm, "1m") == 3
    assert go_back(vm, "2m") == 0


def test_a_new_vm_looks_back_from_the_newest_that_is_no_crash(vm, clock, store):
    start(vm, store, recover=True)
    take_each(vm, clock, DAY, 2)
    vm.qmp("load-cp", id=0)
    take_each(vm, clock, DAY, 2)
    vm.hmp("o/b 0x505 1")
    vm.wait_event("CP_RECOVERED")
    vm.kill()
    for ago, id in ("0s", 4), ("1d", 3), ("25h", 0):
        with VM(
            [*ARGS, "-S", "-load-cp", f"{escape(store)},ago={ago}"], wrapper=clock.wrapper
        ) as new:
            assert new.qmp("query-cp")["parent"] == id
            new.qmp("load-cp", label="crash")
            assert go_back(new, "0s") == 4
    with pytest.raises(QemuDied, match="is 5d old; the oldest is checkpoint 0, from 4d ago"):
        VM([*ARGS, "-load-cp", f"{escape(store)},ago=5d"], wrapper=clock.wrapper)


def test_ago_refuses_to_guess_past_damage(vm, clock, store):
    start(vm, store)
    take_each(vm, clock, MINUTE, 2)
    damage_entry(store, 1)
    assert go_back(vm, "0s") == 2
    with pytest.raises(CommandError, match="Checkpoint 1 may be the one, but cannot be read"):
        go_back(vm, "1m")


def test_mistakes_with_ago_are_explained_and_change_nothing(vm, clock, store):
    with pytest.raises(CommandError, match="no current store"):
        go_back(vm, "1s")
    start(vm, store)
    clock.advance(90.5)
    take(vm, label="end")
    mistakes = {
        "ago=2m": "is 2m old; the oldest is checkpoint 0, from 1m30s500ms ago",
        "ago=1s id=0": "Give ago or an id, not both",
        "end ago=1s": "Give ago or a label, not both",
        "ago=1000001d": "ago must be at most 1000000d",
        f"ago={'9' * 30}ms": "ago must be at most",
    }
    for text in "", "2", "m", "-2m", "+2m", "1.5h", "2M", "2min", " 2m", "1m7d", "1s1s", "1y":
        mistakes[f"'ago={text}'"] = f"ago takes a whole number with ms, s, m, h or d.*'{text}'"
    for words, message in mistakes.items():
        assert re.match(f"Error: .*{message.replace('+', '.')}", vm.hmp(f"load-cp {words}")), words
    assert not vm.events("STOP") and vm.qmp("query-cp")["parent"] == 1
    advance(vm)


def test_the_commands_of_the_guide(tmp_path):
    lines = manual.commands("docs/history.md")
    output = manual.type_in(lines, tmp_path, wrapper=Clock(tmp_path, tick=MINUTE).wrapper)
    for text in "GUEST TIME", "Loaded checkpoint", "Keeping: all within", "Would keep", "Kept":
        assert text in output
