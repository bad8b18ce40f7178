# SPDX-License-Identifier: GPL-2.0-or-later
"""qemu-lab plan, against the published examples."""

import itertools

import pytest

from qemu_lab import models
from rig import lab, tool

UNLIMITED = "--runtime 3600 --sim-slowdown 100 --log-slowdown 1.08 --pause 0.1 --init 1"
LIMITED = "--runtime 600 --sim-slowdown 31 --init 3.7 --cp-slowdown 1.024"


def plan(text, status=0):
    return lab.query("plan", *text.split(), status=status)


def test_unlimited_nodes():
    answer = plan(f"speedup {UNLIMITED}")
    assert (round(answer["interval"], 3), answer["nodes"]) == (2.049, 90)
    assert round(answer["speedup"], 2) == 84.34
    assert answer["seconds"] == pytest.approx(100 * 3600 / answer["speedup"])


def test_four_nodes():
    answer = plan(f"speedup {LIMITED} --nodes 4")
    assert (round(answer["interval"], 2), round(answer["speedup"], 3)) == (11.64, 3.920)


@pytest.mark.parametrize("inputs", [UNLIMITED, f"{LIMITED} --nodes 4"])
def test_other_intervals_are_worse(inputs):
    best = plan(f"speedup {inputs}")
    for factor in 0.9, 1.1:
        other = plan(f"speedup {inputs} --interval {best['interval'] * factor}")
        assert other["speedup"] < best["speedup"]


def test_nodes_that_would_idle_are_counted():
    assert plan(f"speedup {UNLIMITED} --nodes 500") == plan(f"speedup {UNLIMITED}") | {
        "idle-nodes": 410
    }
    assert "410" in lab.run("plan", "speedup", *UNLIMITED.split(), "--nodes", 500).stdout


def test_the_interval_is_one_that_the_nodes_keep_up_with():
    answer = plan("speedup --runtime 100 --sim-slowdown 10 --init 5 --pause 0.001 --nodes 13")
    assert answer["interval"] == pytest.approx(5 / (13 - 10))


def test_the_chosen_interval_gives_the_same_plan_when_it_is_given():
    for *inputs, nodes in itertools.product(
        (1, 100, 3600),
        (0.5, 10, 100),
        (0.1, 5),
        (0, 0.001, 0.1),
        (1, 1.08),
        (1, 1.024),
        range(1, 130),
    ):
        run = models.Run(*inputs)
        best = models.speedup(run, None, nodes)
        assert models.speedup(run, best.interval, nodes) == best, (run, nodes)


def test_recovery():
    answer = plan("recovery --rate 0.0599 --interval 50")
    assert (round(answer["newest"], 3), round(answer["older"], 4)) == (0.317, 0.0159)
    assert plan(f"recovery --rate 0.0599 --risk {answer['older']}") == pytest.approx(answer)


def test_inputs_come_from_a_store(timeless):
    answer = lab.query("plan", "speedup", "--from", timeless, "--sim-slowdown", 50, "--init", 1)
    assert answer["interval"] == pytest.approx(
        lab.query("plan", "recovery", "--rate", 1, "--from", timeless)["interval"] / 1000
    )
    assert answer["nodes"] > 1


def test_inputs_come_from_a_simulation(timeless, out):
    result = lab.simulate(timeless, out, "-j", 2)
    answer = lab.query("plan", "speedup", "--from", out)
    assert answer["nodes"] == 2
    assert 6e9 * answer["interval"] == pytest.approx(
        sum(i["guest-ns"] for i in result["intervals"])
    )


@pytest.mark.parametrize(
    ("text", "word"),
    [
        ("speedup --runtime 1", "--sim-slowdown, --init"),
        (f"speedup {LIMITED}", "--pause"),
        (f"speedup {UNLIMITED} --nodes 0", "--nodes"),
        (f"speedup {UNLIMITED} --interval nan", "'nan'"),
        (f"speedup {UNLIMITED} --pause 0", "--interval"),
        ("recovery --rate -1 --interval 5", "--rate"),
        ("recovery --rate 1", "--risk"),
        ("recovery --rate 1 --risk 1", "--risk"),
    ],
)
def test_a_wrong_call_is_named(text, word):
    assert word in plan(text, status=2)["error"]


def test_an_exact_recording_took_the_hosts_time_and_not_the_guests(store, out):
    args = lab.ticks_args(length="endless")
    lab.run("record", store, "--exact", "--interval", 200, "--count", 4, "--", *args)
    first, *_, last = tool.query("list", store)
    lab.simulate(store, out)
    for source in [out], [store, "--sim-slowdown", 5, "--init", 1]:
        interval = lab.query("plan", "speedup", "--from", *source)["interval"]
        assert 3e6 * interval == pytest.approx(last["time-us"] - first["time-us"])
