# SPDX-License-Identifier: GPL-2.0-or-later
"""simulate --slice and --sample: cutting a recording by instructions, and choosing among them."""

import random
from collections import Counter
from contextlib import closing
from itertools import accumulate

import pytest

from qemu_lab.slices import Slices
from qemu_lab.task import Interval
from rig import lab, tool
from rig.qmp import CommandError
from rig.vm import VM
from test_lab_exact import recorded

TOP = 0x100100
ROUNDS = 6
# Each round sweeps 3 MiB and then 16 KiB, with other code.  A REP spans many slices.
GUEST = """
        jmp top; .org 0x100
    top: mov $0x200000, %esi; mov $49152, %ecx
    1:  add %edi, (%esi); add $64, %esi; loop 1b
        mov $300, %ebx
    2:  mov $0x600000, %esi; mov $256, %ecx
    3:  inc %eax; xor (%esi), %eax; add $64, %esi; loop 3b
        dec %ebx; jnz 2b
        mov $0x700000, %edi; mov $30000, %ecx; rep stosb
        jmp top
"""


@pytest.fixture(scope="module")
def rounds(tmp_path_factory):
    """Interval 0 has the boot and a round, and each later one a round.  Also QEMU's arguments."""
    folder = tmp_path_factory.mktemp("rounds")
    args = lab.assembled(folder, GUEST)
    with recorded(folder / "run.cp", [*args, "-S"], 0) as vm, closing(vm.debugger()) as gdb:
        for _ in range(ROUNDS):
            lab.run_until(vm, gdb, TOP + 5)
            lab.run_until(vm, gdb, TOP)
            vm.qmp("take-cp")
    return folder / "run.cp", args


@pytest.fixture(scope="module")
def whole(rounds):
    """One serial simulation."""
    out = rounds[0].with_name("whole")
    plugins = [arg for name in lab.PLUGINS for arg in ("--plugin", name)]
    lab.simulate(rounds[0], out, *plugins, "--checkpoints", f"0,{ROUNDS}")
    return out


@pytest.mark.parametrize(
    ("size", "more"), [(9973, []), (1_000_000, []), (10**9, []), (400_000, ["--", "-name", "each"])]
)
def test_slices_are_equal_and_add_up_to_the_serial_run(rounds, whole, out, size, more):
    plugins = [arg for name in lab.PLUGINS for arg in ("--plugin", name)]
    result = lab.simulate(rounds[0], out, *plugins, "--slice", size, "--retries", 0, *more)
    serial, slices = lab.result(whole), result["intervals"]
    full, rest = divmod(serial["instructions"], size)
    lengths = [size] * full + [rest] * bool(rest)
    assert [each["instructions"] for each in slices] == lengths
    assert [each["metrics"]["kernel-instructions"] for each in slices] == lengths
    assert result["metrics"] == serial["metrics"]
    assert sum(map(Counter, lab.vectors(out)), Counter()) == lab.vectors(whole)[0]

    traces = lab.table(out / "traces.csv")
    pieces = [lab.trace(out / row["file"]) for row in traces]
    assert [len(piece) // 64 for piece in pieces] == lengths
    assert b"".join(pieces) == lab.trace(whole / "cpu0.champsim.xz")
    assert sum(float(row["weight"]) for row in traces) == pytest.approx(1)

    rows = lab.table(out / "results.csv")
    assert [int(row["first-instruction"]) for row in rows] == [0, *accumulate(lengths[:-1])]
    assert sum(int(row["l1d-misses"]) for row in rows) == serial["metrics"]["l1d-misses"]


def test_a_slice_may_end_at_a_checkpoint(rounds, out):
    size = tool.query("list", rounds[0])[2]["instructions"]
    result = lab.simulate(rounds[0], out, "--from", 1, "--slice", size, "--plugin", "cache")
    assert [each["instructions"] for each in result["intervals"]] == [size] * (ROUNDS - 1)
    # Every round is like the one before, so the first has had its warm-up too.
    assert len({tuple(each["metrics"].values()) for each in result["intervals"]}) == 1


def test_another_plugin_sees_just_its_slice(rounds, out):
    result = lab.simulate(rounds[0], out, "--slice", "700K", "--plugin", "contrib/cache")
    for each in result["intervals"]:
        log = (out / "intervals" / str(each["slice"]) / "plugin.log").read_text()
        # The table's fifth column has the fetches.
        assert int(log.splitlines()[1].split()[4]) == each["instructions"]


def test_slices_are_resumed_and_not_mixed_with_others(rounds, out):
    args = "--slice", "100K", "--plugin", "cache"
    first = lab.simulate(rounds[0], out, *args)
    (out / "intervals/7/interval.json").unlink()
    again = lab.simulate(rounds[0], out, *args)
    assert 0 < again["resumed"] < len(first["intervals"]) and again["metrics"] == first["metrics"]
    for other in ["--slice", "200K"], []:
        assert "slices" in lab.simulate(rounds[0], out, *args[2:], *other, status=1)["error"]


def test_simpoint_s_own_choice_may_be_of_slices(rounds, tmp_path, out):
    profile = lab.simulate(rounds[0], tmp_path / "profile", "--slice", "50K", "--plugin", "bbv")
    every = lab.simulate(rounds[0], tmp_path / "every", "--slice", "50K", "--plugin", "cache")
    (tmp_path / "s").write_text("12 0\n13 1\n31 2\n")
    (tmp_path / "w").write_text("0.5 0\n0.2 1\n0.3 2\n")
    args = "--simpoints", tmp_path / "s", "--weights", tmp_path / "w", "--plugin", "cache"
    result = lab.simulate(rounds[0], out, *args)
    assert result["instructions"] == profile["instructions"]
    for each, index in zip(result["intervals"], (12, 13, 31), strict=True):
        assert each["metrics"] == pytest.approx(every["intervals"][index]["metrics"], rel=0.002)
    assert "--only" in lab.simulate(rounds[0], out, *args, "--only", "user", status=1)["error"]


def test_a_run_too_short_to_gain_is_not_sampled(rounds, whole, out):
    result = lab.simulate(rounds[0], out, "--plugin", "cache", "--sample", "simpoint")
    assert result["metrics"]["l1d-misses"] == lab.result(whole)["metrics"]["l1d-misses"]
    assert "weight" not in result["intervals"][0]


def test_a_sample_is_a_tenth_and_estimates_the_whole(store, tmp_path, out):
    code = GUEST.replace("jmp top;", "mov $1200, %ebp; jmp top;").removesuffix("jmp top\n")
    guest = lab.assembled(tmp_path, f"{code} dec %ebp; jnz top; {lab.POWER_OFF}")
    lab.run("record", store, "--exact", "--interval", 200, "--", *guest)
    args = "--plugin", "cache,l2-size=256K"
    full = lab.simulate(store, tmp_path / "full", *args)
    result = lab.simulate(
        store, out, *args, "--plugin", "champsim,limit=1K", "--sample", "simpoint"
    )
    assert result["instructions"] == full["instructions"] >= 10 * result["simulated"]
    for name in "l1d-accesses", "l1d-misses", "l2-misses":
        assert result["metrics"][name] == pytest.approx(full["metrics"][name], rel=0.05)
    weights = [each["weight"] for each in result["intervals"]]
    assert sum(weights) == pytest.approx(1)
    assert [float(row["weight"]) for row in lab.table(out / "traces.csv")] == weights
    # The choice is also there as SimPoint would have written it.
    files = "--simpoints", out / "sample-pass/simpoints", "--weights", out / "sample-pass/weights"
    again = lab.simulate(store, tmp_path / "again", *files)
    assert [each["weight"] for each in again["intervals"]] == pytest.approx(weights)


@pytest.mark.parametrize(("size", "clusters", "chosen"), [("50K", 3, 3), ("1G", 3, 1)])
def test_a_sample_has_the_clusters_asked_for_if_it_can(rounds, out, size, clusters, chosen):
    args = "--sample", "simpoint", "--slice", size, "--clusters", clusters
    assert len(lab.simulate(rounds[0], out, *args)["intervals"]) == chosen


def test_a_sample_tells_the_same_code_on_other_data_apart(tmp_path, out):
    # Three of 40 rounds go through 8 MiB, and the others through 4 KiB.
    code = f"""
            mov $40, %ebx
        1:  mov $0xfff, %edx; mov %ebx, %eax; and $15, %eax; cmp $7, %eax
            mov $0x7fffff, %eax; cmove %eax, %edx; mov $200000, %ecx
        2:  add $64, %esi; and %edx, %esi; incl 0x400000(%esi); loop 2b
            dec %ebx; jnz 1b; {lab.POWER_OFF}
    """
    lab.run("record", tmp_path / "run.cp", "--exact", "--", *lab.assembled(tmp_path, code))
    args = "--plugin", "cache,l2-size=256K", "--slice", "200K"
    full = lab.simulate(tmp_path / "run.cp", tmp_path / "full", *args)["metrics"]
    some = lab.simulate(tmp_path / "run.cp", out, *args, "--sample", "simpoint")["metrics"]
    assert some["l2-misses"] == pytest.approx(full["l2-misses"], rel=0.05)


def test_many_short_slices_count_as_progress(rounds, out):
    args = "--from", 1, "--to", 2, "--slice", 300, "--timeout", 6, "--retries", 0
    assert lab.simulate(rounds[0], out, *args, "--plugin", "cache")["complete"]


def test_a_warm_up_grows_until_the_misses_are_a_serial_run_s(tmp_path):
    # It comes back to its 1 MiB only after 200 million instructions.
    code = """
            jmp top; .org 0x100
        top: mov $0x200000, %esi; mov $16384, %ecx
        1:  add %edi, (%esi); add $64, %esi; loop 1b
            .org 0x180, 0x90; mov $100000000, %ecx; 2: loop 2b
            .org 0x200, 0x90; mov $100000000, %ecx; 3: loop 3b
            jmp top
    """
    args = [*lab.assembled(tmp_path, code), "-S"]
    with recorded(tmp_path / "run.cp", args, 0) as vm, closing(vm.debugger()) as gdb:
        for address in 0x100180, 0x100200, TOP, 0x100180:
            lab.run_until(vm, gdb, address)
            vm.qmp("take-cp")

    def last(name, *more):
        args = "--out", tmp_path / name, "--plugin", "cache", "--intervals", 3, *more
        said = lab.run("simulate", tmp_path / "run.cp", *args).stderr
        (interval,) = lab.result(tmp_path / name)["intervals"]
        return interval["metrics"]["l2-misses"], interval["warm-up"] // 10**8, "too short" in said

    assert last("given", "--warmup", 1) == (pytest.approx(16384, abs=5), 1, True)
    assert last("default") == (0, 2, False)


@pytest.mark.parametrize("seed", range(200))
def test_a_route_counts_just_its_slices_after_their_warm_ups(seed):
    pick = random.Random(seed)
    counts = [pick.choice([0, 0, 10, 20, pick.randrange(50)]) for _ in range(8)] + [7, 0]
    track = [Interval(id, id + 1, 1, 1, count, [id + 1]) for id, count in enumerate(counts)]
    size = pick.choice([1, 5, 10, 33])
    indexes = range(-(-sum(counts) // size))
    chosen = dict.fromkeys(pick.sample(indexes, pick.randint(1, len(indexes))), 1)
    plan, seen = Slices(track, counts, size, pick.random() < 0.3, chosen), []
    for task in plan.tasks({}):
        lengths = {part.key: pick.choice([0, 3, 40]) for part in task.parts}
        route = plan.route(task, lengths, 0)
        position = warm = sum(counts[: route.interval.start])
        for step in route.steps:
            if step.kind == "count":
                assert position == step.key * size and warm <= max(position - lengths[step.key], 0)
                seen.append(step.key)
            position += sum(counts) - position if step.instructions is None else step.instructions
            warm = position if step.kind == "skip" else warm
        assert position <= sum(counts[: route.interval.end])
    assert seen == sorted(chosen)


@pytest.mark.parametrize(
    ("args", "status", "word"),
    [
        (["--slice", "1"], 1, "the limit is 100,000"),
        (["--slice", "0"], 2, "'0'"),
        (["--slice", "1.5"], 2, "such as 100M"),
        (["--slice", "1M", "--intervals", 1], 2, "--from"),
        (["--slice", "1M", "--exec", "true"], 2, "--exec"),
        (["--slice", "1M", "--only", "user"], 1, "no instruction"),
        (["--only", "users"], 2, "'users'"),
        (["--only", "user,kernel"], 2, "not both"),
        (["--only", "program"], 1, "qemu-cp-guest mark"),
        (["--sample", "random"], 2, "simpoint"),
        (["--clusters", 3], 2, "--sample"),
    ],
)
def test_what_cannot_be_done_is_named(rounds, out, args, status, word):
    assert word in lab.simulate(rounds[0], out, *args, status=status)["error"]
    assert not (out / "result.json").exists()


def test_only_an_exact_recording_has_slices(timeless, out):
    assert "--exact" in lab.simulate(timeless, out, "--slice", "1M", status=1)["error"]


def test_run_slices_what_it_records(out):
    result = lab.query("run", "--out", out, "--slice", "20K", "--", *lab.ticks_args())
    recorded = sum(row.get("instructions", 0) for row in tool.query("list", out / "run.cp"))
    assert result["instructions"] == recorded
    assert {each["instructions"] for each in result["intervals"][:-1]} == {20_000}


def test_a_run_that_has_stopped_partway_goes_on_or_is_cancelled(rounds):
    def run_to(**more):
        vm.qmp("run-to-cp", id=2, **more)
        reached = vm.wait_event("CP_REACHED")["data"]
        return reached["end"], reached["instructions"]

    store, args = rounds
    length = tool.query("list", store)[2]["instructions"]
    replay = "-icount", "shift=2,rr=replay", "-rtc", "clock=vm", "-S"
    with VM([*args, *replay, "-load-cp", f"store={store},id=1"]) as vm:
        assert run_to(stop_after=1000) == ("partway", 1000)
        for command, more in ("run-to-cp", {"id": 3}), ("load-cp", {"id": 1}):
            with pytest.raises(CommandError, match="cancel-run-to-cp"):
                vm.qmp(command, **more)
        vm.qmp("cancel-run-to-cp")
        assert vm.wait_event("CP_REACHED")["data"]["end"] == "failed"
        vm.qmp("load-cp", id=1)
        assert run_to(stop_after=0) == ("partway", 0)
        assert run_to(stop_after=5) == ("partway", 5)
        vm.qmp("stop")
        vm.qmp("cont")
        assert run_to() == ("exact", length - 5)
        vm.qmp("load-cp", id=1)
        assert run_to(stop_after=5) == ("partway", 5)
        vm.quit()
