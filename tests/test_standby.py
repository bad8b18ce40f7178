# SPDX-License-Identifier: GPL-2.0-or-later
"""qemu-cp copy --follow beside a running guest: a standby, failing over, and back."""

import signal
import time
from dataclasses import replace

from rig import disks, group, manual, oracle, reader, tool
from rig.bare import MIB, Bare, State, Workload
from rig.clock import Clock
from rig.lab import best_accel
from rig.served import Recording
from rig.standby import Follower, SlowLink, newest_id
from rig.vm import VM
from rig.wait import wait_until

SMALL = Workload(mib=4, pages=100, work_us=100)


def run(vm, store, **options):
    Bare(vm).wait_running()
    return oracle.start(vm, store, 50, keep=8, **options)


def completed_by(vm, when):
    """The newest checkpoint that had been announced at that time.time()."""
    vm.qmp("query-status")
    return max(
        event["data"]["id"]
        for event in vm.events("CP_COMPLETED")
        if event["timestamp"]["seconds"] + event["timestamp"]["microseconds"] / 1e6 < when
    )


def test_the_guest_goes_on_from_a_copy_behind_a_slow_link(nginx, store, tmp_path):
    """The first copy takes five times as long as a checkpoint lasts."""
    guest = Workload(mib=40, pages=400, churn=True, work_us=100, rounds=230)
    args, dest = guest.args(best_accel()), tmp_path / "standby.cp"
    with VM(replace(guest, work_us=0).args(best_accel())) as vm:
        expected = Bare(vm).wait_done().checksum

    with VM(args) as vm, SlowLink(nginx, 10e6) as link:
        run(vm, store)
        oracle.completed(vm, id=10)
        began = time.monotonic()
        with Follower(link.url(store), dest) as follower:
            id = follower.reach(0)["id"]
            assert 20e6 < link.sent < 10.1e6 * (time.monotonic() - began)
            for _ in range(4):
                before = time.time()
                status = follower.reach(id + 1)
                id, behind = status["id"], status["behind-us"] / 1e6
                assert behind < time.time() - status["time-us"] / 1e6 + 0.5
                assert completed_by(vm, before - behind) <= id <= newest_id(dest)
                tool.run("verify", dest)
            # The host dies, with its web server.
            assert Bare(vm).mailbox().state == State.RUNNING
            vm.kill()
            nginx.kill()

            with VM([*args, "-S", *oracle.load_args(dest)]) as standby:
                assert 0 < Bare(standby).mailbox().rounds < guest.rounds
                first = oracle.start(standby, dest, 50, keep=8)
                assert first["parent"] >= id
                standby.qmp("cont")
                assert follower.end() == 1 and "A VM writes its own" in follower.output
                done = Bare(standby).wait_done()
                standby.quit()
    assert (done.checksum, done.mismatches) == (expected, 0)
    tool.run("verify", dest)


def test_a_folder_is_followed_until_its_vm_ends_and_the_copy_stays_small(store, tmp_path):
    args, dest = replace(SMALL, pages=500, work_us=1, noise=True).args("tcg"), tmp_path / "to.cp"
    with VM(args) as vm:
        run(vm, store)
        booted = oracle.take(vm, label="booted")["id"]
        with Follower(store, dest) as follower:
            follower.wait_for(lambda status: status["fetched-bytes"] > 100 * MIB)
            assert tool.query("info", dest)["disk-bytes"] < 65 * MIB
            oracle.take(vm, label="moves")
            vm.qmp("load-cp", label="booted")
            moved = oracle.take(vm, label="moves")["id"]
            follower.reach(moved + 10)
            vm.qmp("stop")
            vm.qmp("stop-cp")
            expected = oracle.state(vm)
            assert follower.end() == 0
    ours, theirs = tool.query("list", dest), tool.query("list", store)
    for one in *ours, *theirs:
        del one["stored-bytes"]
    # Ancestors and labels too
    assert ours == theirs and [booted, moved] == tool.ids(dest)[:2]
    assert follower.statuses()[-1]["missing"] == 0
    assert tool.query("info", dest)["disk-bytes"] < 1.5 * tool.query("info", store)["disk-bytes"]
    oracle.assert_loads(args, dest, ours[-1]["id"], expected)


def test_the_lag_grows_in_an_outage_whatever_the_clocks_say(nginx, store, tmp_path):
    dest = tmp_path / "to.cp"
    with VM(SMALL.args("tcg"), wrapper=Clock(tmp_path).wrapper) as vm:
        run(vm, store)
        with Follower(nginx.url(store), dest, "--keep-last", 12) as follower:
            follower.reach(15)
            nginx.kill()
            down = time.monotonic()
            time.sleep(1.2)
            least = time.monotonic() - down
            status = follower.wait_for(lambda status: True)
            assert least < status["behind-us"] / 1e6 < time.monotonic() - down + 5

            nginx.start("location ~ run.cp { return 403; }")
            follower.wait_for(lambda status: "403" in status.get("trouble", ""))
            nginx.start()
            status = follower.reach(oracle.take(vm)["id"])
            assert "trouble" not in status and status["behind-us"] / 1e6 < time.monotonic() - down
        with Follower(nginx.url(store), dest, "--keep-last", 12, "--wait", "1s") as follower:
            follower.reach(oracle.take(vm)["id"])
            vm.quit()
            assert follower.end() == 0
    assert set(tool.ids(store)) < set(tool.ids(dest)) and len(tool.ids(dest)) == 12


def test_a_copy_that_can_never_be_whole_says_so_and_stays_small(nginx, store, tmp_path):
    dest = tmp_path / "to.cp"
    guest = Workload(mib=8, pages=2048, work_us=0, noise=True)
    with VM(guest.args(best_accel())) as vm, SlowLink(nginx, 10e6) as link:
        Bare(vm).wait_running()
        oracle.start(vm, store, 20, keep=1)
        with Follower(link.url(store), dest) as follower:
            follower.wait_for(lambda status: "pruned faster" in status.get("trouble", ""))
            follower.wait_for(lambda status: status["fetched-bytes"] > 50 * MIB)
            assert tool.query("info", dest)["disk-bytes"] < 35 * MIB
            stays = oracle.take(vm, label="stays")["id"]
            wait_until(lambda: stays in tool.ids(dest), "the one with a label")
            assert follower.end(signal.SIGINT) == 0
    tool.run("verify", dest)


def test_a_first_copy_needs_no_list_of_live_chunks(nginx, store, tmp_path):
    nginx.start("location ~ /live$ { return 404; }")
    guest = Workload(mib=24, pages=400, churn=True, work_us=10)
    with VM(guest.args(best_accel())) as vm, SlowLink(nginx, 10e6) as link:
        run(vm, store)
        oracle.completed(vm, id=10)
        with Follower(link.url(store), tmp_path / "to.cp") as follower:
            status = follower.reach(0, timeout=30)
    assert status["fetched-bytes"] < 30 * MIB


def test_fail_over_and_back(store, tmp_path):
    original = Recording.new(tmp_path)
    original.args = [*SMALL.args("tcg"), *disks.drive(tmp_path / "disk.raw")]
    dest, aside = tmp_path / "standby.cp", tmp_path / "aside.cp"
    with VM(original.args) as vm:
        original.step(vm)
        with Follower(store, dest) as follower:
            follower.reach(original.step(vm))
        for _ in range(3):
            original.step(vm)
    assert (tool.ids(store), tool.ids(dest)) == ([0, 1, 2, 3, 4], [0, 1])

    standby = replace(original, store=dest, states={1: original.states[1]}, images={})
    with standby.load(dest, None) as vm:
        original.assert_at(vm, 1)
        oracle.start(vm, dest)
        disks.Drive(vm, tmp_path).write(0x5B, 2 * MIB)
        assert standby.step(vm) == 3
        # Neither the old follower, if it comes back, nor the new one may mix the two lines.
        before = tool.query("list", store)
        assert "A VM writes" in tool.run("copy", "--follow", store, dest, status=1).stderr
        refusal = tool.run("copy", "--follow", dest, store, status=1).stderr
        assert "3 checkpoints (2 to 4)" in refusal and "--set-aside" in refusal
        for wrong in store, dest:
            tool.run("copy", "--follow", dest, store, "--set-aside", wrong, status=1)
        with original.load(store, 4):
            back = tool.run("copy", "--follow", dest, store, "--set-aside", aside, status=1)
            assert "end that VM" in back.stderr
        assert tool.query("list", store) == before

        with Follower(dest, store, "--set-aside", aside) as follower:
            follower.wait_for(lambda status: status.get("id") == 3)
            assert "no checkpoint 4" in tool.run("info", store, 4, status=1).stderr
            last = standby.step(vm)
            vm.qmp("stop-cp")
            assert follower.end() == 0 and "Moved 3 checkpoints" in follower.output

    assert tool.ids(store) == tool.ids(dest) and tool.ids(aside) == [2, 3, 4]
    original.assert_loads(aside, 4)
    standby.assert_loads(store, last)
    # The copy is a standby again, as it is.
    with standby.load(store, None) as vm:
        oracle.start(vm, store)
        last = standby.step(vm)
    tool.run("copy", "--follow", store, dest)
    standby.assert_loads(dest, last)


def test_failing_back_leaves_the_checkpoints_that_were_seen_but_not_copied(nginx, store, tmp_path):
    args, dest = SMALL.args("tcg"), tmp_path / "standby.cp"
    with VM(args) as vm:
        oracle.advance(vm)
        oracle.start(vm, store)
        with Follower(nginx.url(store), dest) as follower:
            follower.reach(0)
            nginx.start("location ~ segments { return 403; }")
            oracle.take(vm)
            follower.wait_for(lambda status: "403" in status.get("trouble", ""))
    assert "not been copied" in tool.run("info", dest, 1, status=1).stderr
    with VM([*args, *oracle.load_args(dest)]) as vm:
        assert oracle.start(vm, dest)["id"] == 2
    assert "keeps checkpoint 1, which" in tool.run("copy", "--follow", dest, store).stderr
    assert [one.get("parent") for one in tool.query("list", store)] == [None, 0, 0]


def test_an_encrypted_group_with_a_backing_image(nginx, store, tmp_path):
    (key := tmp_path / "key").write_text("of the source")
    (new := tmp_path / "new").write_text("of the copy")
    image = disks.overlay(tmp_path / "a.qcow2", disks.create(tmp_path / "base.raw"))
    vms = {"a": [*SMALL.args("tcg"), *disks.drive(image)], "b": SMALL.args("tcg")}
    dest, keys = tmp_path / "to.cp", ("--key-file", key, "--new-key-file", new)
    with group.started(tmp_path, vms, "", "run", store, "--interval", 50, *keys[:2]) as running:
        wait_until(lambda: newest_id(store), "a checkpoint")
        with Follower(nginx.url(store), dest, *keys) as follower:
            follower.reach(5)
        assert follower.output.count(f"backing image '{tmp_path}/base.raw'") == 1
        with Follower(store, dest, *keys) as follower:
            follower.reach(newest_id(store) + 3)
            last = running.stop()[-1]
            assert follower.end() == 0
    ours, theirs = reader.Store(dest, b"of the copy"), reader.Store(store, b"of the source")
    assert ours.encrypted and ours.ids() == theirs.ids()
    for name in "vm/a/ram/pc.ram", "vm/b/ram/pc.ram", "vm/b/devices", "group":
        assert ours.read(last, name) == theirs.read(last, name)


def test_the_commands_of_the_manual(tmp_path):
    assert "At checkpoint" in manual.type_in(manual.commands("docs/standby.md"), tmp_path)
    assert tool.ids(tmp_path / "backup.cp")[-1] == tool.ids(tmp_path / "standby.cp")[-1] > 1
