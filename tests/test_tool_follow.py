# SPDX-License-Identifier: GPL-2.0-or-later
"""qemu-cp copy --follow on stores that stand still: kills, damage and wrong calls."""

import itertools
import re
import shutil
import signal

import pytest

from rig import disks, oracle, reader, tool
from rig.bare import Workload
from rig.killer import Killer
from rig.standby import Follower, SlowLink, newest_id
from rig.vm import VM
from rig.wait import wait_until

ARGS = Workload(mib=1, pages=50, work_us=100).args("tcg")


def record(store, count, *more):
    """It ends with a kill, since quit would add a checkpoint."""
    with VM([*ARGS, *more]) as vm:
        oracle.advance(vm, 50)
        oracle.start(vm, store)
        for _ in range(count - 1):
            oracle.advance(vm, 50)
            oracle.take(vm)
    return store


def follow(*args, **options):
    return tool.run("copy", "--follow", *args, **options)


def assert_same(dest, source):
    ours, theirs = reader.Store(dest), reader.Store(source)
    assert ours.ids() == theirs.ids()
    for id in ours.ids():
        assert ours.read(id, "ram/pc.ram") == theirs.read(id, "ram/pc.ram")


def test_a_kill_among_its_writes_leaves_a_whole_checkpoint(store, tmp_path):
    start, dest, killer = tmp_path / "start.cp", tmp_path / "to.cp", Killer(tmp_path)
    follow(record(store, 3), start)
    record(store, 2, *oracle.load_args(store))
    tool.run("prune", store, "--keep-last", 2)
    for call in itertools.count(1, 3):
        shutil.copytree(start, dest)
        with killer.at(call):
            follow(store, dest, wrapper=killer.wrapper, status=None)
        assert tool.query("verify", dest)["checkpoints"] >= 2
        follow(store, dest)
        tool.run("verify", dest)
        assert tool.ids(dest) == [3, 4]
        if not killer.killed:
            break
        shutil.rmtree(dest)
    assert call > 20
    assert_same(dest, store)


def test_a_restart_fetches_only_what_has_not_arrived(nginx, recording, tmp_path):
    dest = tmp_path / "to.cp"
    with SlowLink(nginx, 20e6) as link:
        with Follower(link.url(recording.store), dest):
            wait_until(lambda: link.sent > 0.6 * recording.size, "most of it")
        assert newest_id(dest) is None
        link.rate *= 10
        said = follow(link.url(recording.store), dest, "--wait", "0s").stdout
        assert link.sent < 1.3 * recording.size
    assert re.search(r"At checkpoint 2, 0\.\d\d s behind", said)
    assert_same(dest, recording.store)


@pytest.mark.parametrize("what", ["damaged", "of a twin"])
def test_a_ledger_that_does_not_fit_is_ignored(store, tmp_path, what):
    """The twins have the same secret, and other chunks under the same references."""
    dest, twin = tmp_path / "to.cp", shutil.copytree(record(store, 1), tmp_path / "twin.cp")
    for one in store, twin:
        record(one, 2, *oracle.load_args(one))
    if what == "damaged":
        follow(twin, dest)
        for offset in range(40, (dest / "ledger").stat().st_size - 16, 16):
            disks.flip(dest / "ledger", offset)
        record(twin, 1, *oracle.load_args(twin))
    else:
        follow(store, dest)
    follow(twin, dest, "--set-aside", tmp_path / "aside.cp")
    assert_same(dest, twin)


def test_only_its_own_copies_go_and_no_label_does(store, tmp_path):
    dest = tmp_path / "to.cp"
    tool.run("copy", record(store, 1), dest)
    with VM([*ARGS, *oracle.load_args(store)]) as vm:
        oracle.start(vm, store)
        for label in "gone", "moves", "moves", None, None, None:
            oracle.take(vm, **({"label": label} if label else {}))
    follow(store, dest)
    tool.run("prune", store, "--keep", 5, "--drop-labelled")
    follow(store, dest, "--keep-within", "1h")
    assert tool.ids(dest) == [0, 1, 2, 3, 4, 5]
    follow(store, dest)
    assert tool.ids(dest) == [0, 2, 4, 5]


def damage(store, id):
    """Flip a byte in the checkpoint's last delta."""
    theirs = reader.Store(store)
    theirs.read(id, "ram/pc.ram")
    ref = max(ref for ref in theirs.touched if theirs.entry(ref).depth)
    disks.flip(store / f"segments/{ref // reader.ORDINALS:08x}", theirs.entry(ref).offset)


def test_damage_in_the_source_is_named_and_not_copied(store, tmp_path):
    dest = tmp_path / "to.cp"
    damage(record(store, 3), 2)
    assert re.search("checkpoint 2: .* is damaged: chunk", follow(store, dest, status=1).stderr)
    assert tool.ids(dest) == [0, 1]
    tool.run("verify", dest)


def test_it_does_not_end_well_while_a_checkpoint_is_missing(store, tmp_path):
    """The error at the newest must not be forgotten when a later one arrives."""
    dest = tmp_path / "to.cp"
    damage(record(store, 2), 1)
    with VM(ARGS) as vm:
        oracle.advance(vm)
        later = shutil.copytree(store, tmp_path / "later.cp")
        oracle.start(vm, later)
    with Follower(store, dest, "--wait", "500ms") as follower:
        follower.wait_for(lambda status: "trouble" in status)
        shutil.copytree(later / "segments", store / "segments", dirs_exist_ok=True)
        (later / "catalog").rename(store / "catalog")
        assert follower.end() == 1 and "checkpoint 1" in follower.statuses()[-1]["error"]
    assert tool.ids(dest) == [0, 2]


def test_it_ends_although_failed_copies_take_long(nginx, store, tmp_path):
    """By the time that the last has failed, the first is due again."""
    record(store, 4)
    (store / "segments/00000001").unlink()
    nginx.start("location ~ segments { limit_rate 250; }")
    with Follower(nginx.url(store), tmp_path / "to.cp", "--wait", "0s") as follower:
        assert follower.end() == 1


def test_a_pruned_copy_comes_again(store, tmp_path):
    """Checkpoint 1 is the last to be copied."""
    dest = tmp_path / "to.cp"
    with Follower(record(store, 3), dest, "--wait", "1h") as follower:
        follower.wait_for(lambda status: status["copied"] == 3)
        tool.run("prune", dest, "--keep", "0,2")
        follower.wait_for(lambda status: status["copied"] == 4)
    assert_same(dest, store)


def test_a_copy_of_a_copy_gets_what_arrives_there_late(store, tmp_path):
    middle, dest = tmp_path / "middle.cp", tmp_path / "to.cp"
    with VM([*ARGS, "-S"]) as vm:
        oracle.start(vm, store)
        oracle.take(vm, label="late")
        for _ in range(20):
            oracle.take(vm)
    whole = shutil.copytree(store, tmp_path / "whole.cp")
    tool.run("prune", store, "--keep-last", 1, "--drop-labelled")
    follow(store, middle)
    with Follower(middle, dest, "--wait", "1h") as follower:
        follower.reach(21)
        tool.run("copy", whole, middle, "--checkpoints", "late")
        follower.wait_for(lambda status: status["copied"] == 2, timeout=20)
    assert tool.ids(dest) == [1, 21]


def test_copies_are_dropped_even_if_it_never_catches_up(store, tmp_path):
    dest = tmp_path / "to.cp"
    damage(record(store, 5), 4)
    with Follower(store, dest, "--wait", "1h") as follower:
        follower.wait_for(lambda status: status["copied"] == 4)
        tool.run("prune", store, "--keep-last", 1)
        wait_until(lambda: tool.ids(dest) == [2, 3], "the older copies to go", 20)


@pytest.mark.parametrize("over_http", [False, True])
def test_it_ends_when_the_source_is_replaced(nginx, store, tmp_path, over_http):
    dest, other = tmp_path / "to.cp", record(tmp_path / "other.cp", 3)
    source = nginx.url(store) if over_http else store
    record(store, 2)
    with Follower(source, dest, "--wait", "1h") as follower:
        follower.wait_for(lambda status: status.get("missing") == 0)
        assert "has a follower already" in follow(source, dest, status=1).stderr
        store.rename(tmp_path / "old.cp")
        other.rename(store)
        assert follower.end() == 1 and "replaced" in follower.statuses()[-1]["error"]
    aside = "--set-aside", tmp_path / "aside.cp"
    assert "no checkpoint in common" in follow(source, dest, *aside, status=1).stderr
    assert_same(dest, tmp_path / "old.cp")


def test_a_signal_ends_it_while_the_server_is_away(nginx, store, tmp_path):
    with Follower(nginx.url(record(store, 1)), tmp_path / "to.cp") as follower:
        follower.reach(0)
        nginx.kill()
        follower.wait_for(lambda status: status["behind-us"] > 500_000)
        assert follower.end(signal.SIGTERM) == 0
    assert follower.statuses()[-1]["behind-us"] < 10e6


def test_a_full_disk_ends_it_and_leaves_the_copy_whole(tmp_path, small_disk):
    source = record(tmp_path / "small.cp", 1)
    follow(source, small_disk)
    with VM(Workload(mib=20, noise=True).args("tcg")) as vm:
        oracle.advance(vm)
        oracle.start(vm, source)
    assert "No space left" in follow(source, small_disk, status=1).stderr
    assert tool.query("verify", small_disk)["checkpoints"] == 1


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--follow", "--checkpoints", "0"], "not both"),
        (["--follow", "--standalone"], "copy them once"),
        (["--follow", "--wait", "soon"], "--wait"),
        (["--set-aside", "x"], "go with --follow"),
        (["--keep-last", "3"], "go with --follow"),
    ],
)
def test_wrong_calls(args, message):
    assert message in tool.run("copy", "a.cp", "b.cp", *args, status=2).stderr
