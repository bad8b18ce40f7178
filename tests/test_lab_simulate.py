# SPDX-License-Identifier: GPL-2.0-or-later
"""qemu-lab simulate: where intervals end, which are chosen, and what is merged."""

import shutil
from collections import Counter
from dataclasses import replace
from itertools import compress

import pytest

from qemu_lab import programs
from qemu_lab.intervals import Choice
from qemu_lab.store import checkpoints
from rig import lab, tool
from rig.bare import Bare
from rig.linux import Linux, create_job_disk, drive_args, linux_args
from rig.nested import linux_kvm
from rig.oracle import advance, load_args, start, take
from rig.paths import QEMU_LAB
from rig.vm import VM
from rig.wait import wait_until


def test_a_deterministic_guest_adds_up_to_the_serial_run(timeless, serial, out):
    result = lab.simulate(timeless, out, "--plugin", "insn", "--plugin", "bbv")
    whole = lab.result(serial)
    assert lab.spans(result) == [(id, id + 1) for id in range(6)]
    assert (result["ends"], whole["ends"]) == ({"matched": 6}, {"matched": 1})
    assert result["instructions"] == whole["instructions"] > 1e6
    assert result["metrics"] == {
        "user-instructions": whole["instructions"],
        "kernel-instructions": 0,
    }
    assert [sum(v.values()) for v in lab.vectors(out)] == [
        i["instructions"] or 1 for i in result["intervals"]
    ]
    vectors = compress(lab.vectors(out), (i["instructions"] for i in result["intervals"]))
    assert [sum(map(Counter, vectors), Counter())] == lab.vectors(serial)
    assert result == lab.result(out)


def test_plugins_do_not_change_the_count(timeless, serial, out):
    assert lab.simulate(timeless, out)["instructions"] == lab.result(serial)["instructions"]


def test_a_leg_stops_with_the_checkpoint_s_memory(timeless):
    args = [*lab.TIMELESS.args("tcg"), "-icount", "shift=0,rr=record", "-S"]
    area = lab.TIMELESS.base, lab.TIMELESS.mib << 20
    with VM([*args, *load_args(timeless, 3)]) as vm:
        wanted = Bare(vm).mailbox(), vm.memory_digest(*area)
        vm.qmp("load-cp", id=1)
        vm.qmp("run-to-cp", id=3)
        assert vm.wait_event("CP_REACHED")["data"]["end"] == "matched"
        assert (Bare(vm).mailbox(), vm.memory_digest(*area)) == wanted
        vm.qmp("run-to-cp", id=6, **{"max-instructions": 12345})
        reached = vm.wait_event("CP_REACHED", id=6)["data"]
        assert (reached["end"], reached["instructions"]) == ("bounded", 12345)


def test_several_vcpus_are_matched(store, out, tmp_path):
    with VM(replace(lab.TIMELESS, cpus=2).args(lab.best_accel())) as vm:
        Bare(vm).wait_rounds()
        start(vm, store)
        # Not by the clock: a busy host may not run a vCPU at all in a short interval.
        for _ in range(3):
            Bare(vm).wait_rounds()
            take(vm)
    result = lab.simulate(store, out, "--to", 3, "--plugin", "insn")
    assert result["ends"] == {"matched": 3}
    assert sum(result["metrics"].values()) == result["instructions"]
    whole = lab.simulate(store, tmp_path / "serial", "--checkpoints", "0,3")
    assert whole["instructions"] == result["instructions"]


def test_a_sleeping_guest_ends_at_the_right_tick(accel, store, out):
    """Among many short intervals, some end as the vCPU wakes, or just after a tick."""

    def ticks(id):
        # Without record/replay, the checkpoint of the power-off would boot anew.
        with VM(
            [*lab.ticks_args(), "-icount", "shift=0,rr=record", "-S", *load_args(store, id)]
        ) as vm:
            return int.from_bytes(vm.read_memory(0x101000, 4), "little")

    lab.run("record", store, "--interval", 40, "--", *lab.ticks_args(accel), "-serial", "null")
    ids = tool.ids(store)
    # The firmware's intervals depend on the accelerator's speed.
    first = next(id for id in ids if ticks(id))
    result = lab.simulate(store, out, "--from", first)
    assert result["ends"] == {"matched": ids[-1] - first}
    assert ticks(ids[-1]) == 150
    assert result["instructions"] == pytest.approx(208 * (150 - ticks(first)), abs=208)


def test_an_interval_may_end_before_a_power_off_is_carried_out(tmp_path, out):
    """A recording's vCPU goes on until the main loop acts, and a checkpoint may come first."""
    code = """
        mov $1000000, %ecx
    1:  loop 1b
        mov $0x604, %dx; mov $0x2000, %ax; out %ax, %dx
        movb $1, 0x200000; hlt
    """
    guest = lab.assembled(tmp_path, code)
    for attempt in range(200):
        store = tmp_path / f"{attempt}.cp"
        lab.run("record", store, "--interval", 1, "--", *guest, "-serial", "null")
        running = [c["id"] for c in tool.query("list", store) if not c.get("powered-off")]
        with VM([*guest, "-S", *load_args(store, running[-1])]) as vm:
            if len(running) > 1 and vm.read_memory(0x200000, 1) == b"\1":
                break
    else:
        pytest.fail("No checkpoint came between the request and the power-off")
    assert lab.simulate(store, out, "--from", running[-2])["ends"] == {"matched": 2}


def test_a_leg_can_end_at_any_turn_of_a_loop(store):
    """Also at the turn where the test for the end is translated anew."""
    guest = lab.ticks_args(length="endless")
    lab.run("record", store, "--interval", 200, "--count", 9, "--", *guest, "-serial", "null")
    first, last = tool.ids(store)[-5], tool.ids(store)[-1]
    args = [*guest, "-icount", "shift=0,rr=record", "-rtc", "clock=vm", "-S"]
    with VM([*args, *load_args(store, first)]) as vm:

        def run_to(to, **budget):
            vm.qmp("load-cp", id=first)
            vm.qmp("run-to-cp", id=to, **budget)
            reached = vm.wait_event("CP_REACHED")["data"]
            return reached["end"], reached["instructions"]

        # The turns of the third tick's loop
        for count in range(2 * 208 + 3, 3 * 208 - 5, 2):
            assert run_to(last, max_instructions=count) == ("bounded", count)
            here = start(vm, store)["id"]
            vm.qmp("stop-cp")
            assert run_to(here, max_instructions=2 * count) == ("matched", count)


def test_a_guest_that_reads_its_clock_is_bounded_by_the_given_rate(store, out):
    lab.record_bare(store, replace(lab.TIMELESS, timeless=False), count=3)
    done = lab.run("simulate", store, "--out", out, "--mips", 10, "--estimate")
    assert "estimates" in done.stderr
    for interval in lab.result(out)["intervals"]:
        assert (interval["end"], interval["budget"]) == ("bounded", "user")
        assert interval["instructions"] == pytest.approx(interval["guest-ns"] / 100, abs=2)


def test_an_interrupt_that_is_due_is_not_taken_in_an_interval_of_no_time(store, tmp_path, out):
    # It lets NMIs in, and spins.
    with VM(lab.assembled(tmp_path, "movl $0x400, 0xfee00360; .org 0x100, 0x90; jmp .")) as vm:
        wait_until(lambda: "EIP=00100100" in vm.hmp("info registers"), "the guest to boot")
        vm.qmp("stop")
        vm.qmp("inject-nmi")
        start(vm, store)
        take(vm)
    (interval,) = lab.simulate(store, out, "--estimate")["intervals"]
    assert (interval["end"], interval["instructions"]) == ("matched", 0)


def test_a_recorded_count_is_the_budget(store, out):
    # -icount fills the field that a PMU fills under KVM.
    with VM([*linux_args(), "-icount", "shift=2"]) as vm:
        Linux(vm).wait_boot()
        vm.console.send("while :; do cat /proc/uptime; done | md5sum\n")
        vm.qmp("start-cp", store=str(store), interval=100, count=5)
        vm.wait_event("CP_COMPLETED", id=4)
    # On a busy host, the guest may not get to run between two of them.
    counts = [checkpoint.get("instructions", 0) for checkpoint in tool.query("list", store)[1:]]
    assert any(counts)
    intervals = lab.simulate(store, out, "--estimate")["intervals"]
    for interval, count in zip(intervals, counts, strict=True):
        if interval["end"] == "bounded":
            assert (interval["budget"], interval["instructions"]) == ("counter", count)
        else:
            assert interval["instructions"] <= 2 * count


@pytest.mark.xdist_group("nested")
def test_linux_from_kvm_is_simulated_to_the_end(tmp_path, out):
    disk = create_job_disk(tmp_path / "disk.qcow2")
    store = tmp_path / "run.cp"
    with linux_kvm(tmp_path) as place:
        place.push(disk)
        with VM([*linux_args("kvm"), *drive_args(disk)], place=place) as vm:
            guest = Linux(vm)
            guest.wait_boot()
            guest.start_job()
            vm.qmp("start-cp", store=str(store), interval=300, count=4)
            vm.wait_event("CP_COMPLETED", 600, id=3)
            vm.quit()
        place.pull(store)
    result = lab.simulate(store, out, "--plugin", "insn", "--mips", 50, "--estimate")
    assert result["complete"] and len(result["intervals"]) == 3
    assert sum(result["metrics"].values()) == result["instructions"] > 0


@pytest.fixture(scope="module")
def branched(tmp_path_factory):
    """0 - 1 "a b" - 2 - 3, and 4 - 5 from 1"""
    store = tmp_path_factory.mktemp("branched") / "run.cp"
    with VM(lab.TIMELESS.args("tcg")) as vm:
        advance(vm)
        start(vm, store)
        for id in range(1, 6):
            if id == 4:
                vm.qmp("load-cp", id=1)
            advance(vm)
            take(vm, **({"label": "a b"} if id == 1 else {}))
    return store


@pytest.mark.parametrize(
    ("args", "spans"),
    [
        ([], [(0, 1), (1, 4), (4, 5)]),
        (["--from", "a b", "--to", 3], [(1, 2), (2, 3)]),
        (["--checkpoints", "0, 2-3"], [(0, 2), (2, 3)]),
        (["--intervals", "0,4"], [(0, 1), (4, 5)]),
    ],
)
def test_the_chosen_intervals_follow_one_ancestry(branched, out, args, spans):
    result = lab.simulate(branched, out, "--exec", "true", *args)
    assert lab.spans(result) == spans


@pytest.mark.parametrize(
    ("args", "status", "word"),
    [
        (["--from", 2], 1, "does not descend from 2"),
        (["--to", 9], 1, "no checkpoint 9"),
        (["--to", 0], 1, "no interval"),
        (["--from", "nowhere"], 1, "'nowhere'"),
        (["--checkpoints", "2,5"], 1, "another branch"),
        (["--checkpoints", "3-1"], 2, "'3-1'"),
        (["--intervals", 5], 1, "starts at checkpoint 5"),
        (["--simpoints", "x"], 2, "--weights"),
        (["-j", 0], 2, "'0'"),
        (["--sbatch", "-p x"], 2, "--slurm"),
    ],
)
def test_a_wrong_choice_is_named(branched, out, args, status, word):
    assert word in lab.simulate(branched, out, *args, status=status)["error"]


@pytest.mark.parametrize(
    ("first", "cuts", "spans"), [("0", "5,6", [(0, 5), (5, 6)]), ("2", "0,6", [(2, 6)])]
)
def test_a_growing_store_has_no_interval_until_a_cut_follows_the_first(
    timeless, monkeypatch, first, cuts, spans
):
    monkeypatch.setattr(programs, "folder", lambda: QEMU_LAB.parent)
    known = checkpoints(str(timeless))
    choice = Choice(first=first, checkpoints=cuts)
    assert choice.tasks({id: known[id] for id in range(4)}, growing=True) == []
    assert [task.interval.span for task in choice.tasks(known, growing=True)] == spans


def test_pruned_checkpoints_are_bridged(timeless, serial, store, out):
    shutil.copytree(timeless, store)
    tool.run("prune", store, "--keep", "0,4,6")
    result = lab.simulate(store, out)
    assert lab.spans(result) == [(0, 4), (4, 6)]
    assert result["instructions"] == lab.result(serial)["instructions"]


@pytest.mark.parametrize(
    ("points", "weights", "word"),
    [
        ("6 0", "1 0", "only 6"),
        ("1 0", "1 1", "Cluster 0"),
        ("1 0", "0,5 0", "line 1"),
        ("1 0\n2 0", "1 0", "line 2"),
        ("", "", "no weight"),
    ],
)
def test_bad_simpoints_are_named(timeless, out, tmp_path, points, weights, word):
    (tmp_path / "s").write_text(points)
    (tmp_path / "w").write_text(weights)
    args = "--simpoints", tmp_path / "s", "--weights", tmp_path / "w"
    assert word in lab.simulate(timeless, out, *args, status=1)["error"]


def test_a_store_behind_a_url(timeless, serial, store, nginx, out):
    url = nginx.url(shutil.copytree(timeless, store)).replace("//", "//me:secret@")
    assert lab.simulate(url, out)["instructions"] == lab.result(serial)["instructions"]
    assert not [f for f in out.rglob("*") if f.is_file() and b"secret" in f.read_bytes()]


def test_a_disk_s_backing_image_may_have_moved(store, tmp_path, out):
    image = tmp_path / "base.raw"
    image.write_bytes(b"x" * 65536)
    args = [*lab.ticks_args(length="endless"), *drive_args(image, "raw"), "-snapshot"]
    lab.run("record", store, "--exact", "--interval", 100, "--count", 3, "--", *args)
    (tmp_path / "moved").mkdir()
    image.rename(tmp_path / "moved" / image.name)
    assert "base.raw" in lab.simulate(store, out, status=1)["error"]
    assert lab.simulate(store, out, "--backing-dir", tmp_path / "moved")["ends"] == {"exact": 2}
