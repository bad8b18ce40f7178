# SPDX-License-Identifier: GPL-2.0-or-later
"""Vectors that SimPoint 3.2 can read, and what its choice is taken to mean."""

import shutil

import numpy as np
import pytest

from qemu_lab import bbv
from rig import lab, tool
from rig.bare import Bare
from rig.oracle import start, take
from rig.vm import VM

ROUNDS = [2, 2, 0, 300, 2]  # the least that the guest does in each interval


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    store = tmp_path_factory.mktemp("uneven") / "run.cp"
    with VM(lab.TIMELESS.args("tcg")) as vm:
        Bare(vm).wait_rounds()
        vm.qmp("stop")
        start(vm, store)
        for rounds in ROUNDS:
            if rounds:
                vm.qmp("cont")
                Bare(vm).wait_rounds(rounds)
                vm.qmp("stop")
            take(vm)
        vm.kill()
    return store


@pytest.fixture(scope="module")
def profiled(uneven):
    """All but the first interval."""
    out = uneven.with_name("profile")
    lab.simulate(uneven, out, "--from", 1, "--plugin", "bbv", "--plugin", "insn")
    return out


@pytest.fixture
def profile(profiled, tmp_path):
    return shutil.copytree(profiled, tmp_path / "profile")


def choice(folder, points, weights):
    (folder / "simpoints").write_text(points)
    (folder / "weights").write_text(weights)
    return "--simpoints", folder / "simpoints", "--weights", folder / "weights"


def test_an_idle_interval_has_a_block_of_its_own(profiled):
    lengths = [interval["instructions"] for interval in lab.result(profiled)["intervals"]]
    first, idle, *rest = lab.vectors(profiled)
    assert lengths[1] == 0 and list(idle.values()) == [1]
    assert all(idle.keys().isdisjoint(vector) for vector in (first, *rest))
    assert "-fixedLength off" in (profiled / "vectors.README").read_text()


def test_a_long_vector_keeps_its_sum_and_its_hottest_blocks(tmp_path):
    blocks = 200_000
    counts = np.random.default_rng(1).permutation(blocks) + 1
    records = np.column_stack([16 * np.arange(blocks), counts, np.ones(blocks)]).astype("<u8")
    records.tofile(tmp_path / "bbv.counts")
    bbv.merge([tmp_path / "bbv.counts"], tmp_path / "vectors.bb", tmp_path / "blocks.csv")
    (vector,) = lab.vectors(tmp_path)
    assert sum(vector.values()) == counts.sum()
    del vector[blocks + 1]
    assert all(counts[id - 1] == count for id, count in vector.items())
    assert len(vector) > 70_000 and min(vector.values()) == blocks + 1 - len(vector)


@pytest.mark.parametrize("text", ["0 0\n2 1\n", "\ufeff2\t1\r\n\r\n 0  0"])
def test_rates_are_weighted_and_scaled_to_the_whole(uneven, profile, out, text):
    args = choice(profile, text, "0.7 0\n0.3 1\n")
    result = lab.simulate(uneven, out, *args, "--from", 1, "--plugin", "cache")
    assert lab.spans(result) == [(1, 2), (3, 4)]
    whole = lab.result(profile)["instructions"]
    a, b = (i["metrics"]["l1d-misses"] / i["instructions"] for i in result["intervals"])
    assert result["instructions"] == whole
    assert result["metrics"]["l1d-misses"] == pytest.approx(whole * (0.7 * a + 0.3 * b))


@pytest.mark.parametrize("where", ["profile", ".", "far/away"])
def test_the_intervals_are_those_of_the_vectors(uneven, profile, out, tmp_path, where):
    (tmp_path / where).mkdir(parents=True, exist_ok=True)
    args = choice(tmp_path / where, "0 0\n", "1 0\n")
    if where == "far/away":
        assert "--vectors" in lab.simulate(uneven, out, *args, status=1)["error"]
        args = *args, "--vectors", profile
    assert lab.spans(lab.simulate(uneven, out, *args)) == [(1, 2)]


def test_the_vectors_outlive_a_simulation_of_their_simpoints(uneven, profile):
    before = lab.vectors(profile)
    args = *choice(profile, "2 0\n", "1 0\n"), "--plugin", "bbv", "--plugin", "insn"
    for _ in range(2):
        assert lab.spans(lab.simulate(uneven, profile, *args)) == [(3, 4)]
    assert lab.vectors(profile) == before


def test_a_choice_that_does_not_fit_is_refused(uneven, timeless, profile, out, store):
    def error(where, *args):
        return lab.simulate(where, out, *args, status=1)["error"]

    args = choice(profile, "0 0\n", "1 0\n")
    assert "other intervals" in error(uneven, *args, "--from", 0)
    assert "another store" in error(timeless, *args)
    tool.run("prune", shutil.copytree(uneven, store), "--keep", "0,1,3-5")
    assert "Checkpoint 2 was pruned" in error(store, *args)
    # What SimPoint gives by default, and a weight for the idle interval
    for points, weights in ("0 0\n2 1\n3 2", "0.5 0\n0.25 1\n0.25 2"), ("1 0", "1 0"):
        assert "-fixedLength off" in error(uneven, *choice(profile, points, weights))


def test_other_vectors_of_an_exact_recording_need_only_their_start(store, out, tmp_path):
    guest = lab.ticks_args(length="endless")
    lab.run("record", store, "--exact", "--interval", 200, "--count", 4, "--", *guest)
    counts = [checkpoint.get("instructions", 0) for checkpoint in tool.query("list", store)[1:]]
    busiest = counts.index(max(counts))
    result = lab.simulate(store, out, *choice(tmp_path, f"{busiest} 0", "1 0"), "--from", 0)
    assert (lab.spans(result), result["instructions"]) == ([(busiest, busiest + 1)], sum(counts))
