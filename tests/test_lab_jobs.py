# SPDX-License-Identifier: GPL-2.0-or-later
"""Jobs that die or hang, resuming, and simulating while the recording goes on."""

import json
import os
import pty
import signal
from contextlib import suppress

import pytest

from rig import lab, tool
from rig.bare import Bare
from rig.oracle import start, take
from rig.paths import QEMU_LAB
from rig.vm import VM
from rig.wait import wait_until


def attempts(result):
    return [attempt for interval in result["intervals"] for attempt in interval["attempts"]]


@pytest.mark.parametrize(("kill", "word"), [(True, "signal 9"), (False, "no progress for 5 s")])
def test_a_killed_or_hung_job_is_retried(timeless, serial, out, kill, word):
    with lab.started("simulate", timeless, "--out", out, "--timeout", 5) as process:
        pid = lab.busy_job(out)
        if kill:
            os.kill(pid, signal.SIGKILL)
        assert process.wait(300) == 0
    result = lab.result(out)
    assert result["instructions"] == lab.result(serial)["instructions"]
    assert any(word in attempt.get("error", "") for attempt in attempts(result))
    assert not lab.processes_in(out)


@pytest.mark.parametrize("gently", [True, False], ids=["ctrl-c", "sigkill"])
def test_an_interrupted_simulation_leaves_no_job_and_resumes(timeless, serial, out, gently):
    args = "--plugin", "insn", "-j", 1
    with lab.started("simulate", timeless, "--out", out, *args) as process:
        wait_until((out / "intervals" / "1").exists, "two intervals", 300)
        lab.busy_job(out)
        if gently:
            lab.ctrl_c(process)
            assert process.wait(60) == 130
    wait_until(lambda: not lab.processes_in(out), "the jobs to end")
    assert not (out / "result.json").exists()
    first = (out / "intervals/0/interval.json").read_text()
    result = lab.simulate(timeless, out, *args)
    assert 2 <= result["resumed"] < 6
    assert result["intervals"][0] == {**json.loads(first), "first-instruction": 0}
    assert result["metrics"] == lab.result(serial)["metrics"]


CTRL_C_AT = {
    "a fork": "os.register_at_fork(after_in_parent=ctrl_c)",
    "a fork's child": "os.register_at_fork(after_in_child=ctrl_c)",
    "a finalizer": "subprocess.Popen.__del__ = ctrl_c",
}


@pytest.mark.parametrize("moment", CTRL_C_AT)
def test_ctrl_c_counts_where_python_drops_exceptions(timeless, out, tmp_path, monkeypatch, moment):
    (tmp_path / "sitecustomize.py").write_text(
        f"""
import os, signal, subprocess
group = os.getpgrp()
def ctrl_c(*_):
    if os.environ.pop("PYTHONPATH", None):
        os.killpg(group, signal.SIGINT)
{CTRL_C_AT[moment]}
"""
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "Interrupted" in lab.simulate(timeless, out, "--exec", "true", status=130)["error"]
    assert not (out / "result.json").exists()


def test_only_failed_intervals_are_done_again(timeless, out, tmp_path):
    command = f"test $QEMU_CP_FROM != 2 -o -e {tmp_path}/mended"
    assert lab.simulate(timeless, out, "--exec", command, status=1)["ends"]["failed"] == 1
    (tmp_path / "mended").touch()
    assert lab.simulate(timeless, out, "--exec", command)["resumed"] == 5


@pytest.mark.parametrize(
    ("args", "word"),
    [
        (["--plugin", "insn"], "plugins"),
        (["--warmup", 1], "--warmup"),
        (["--checkpoints", "0,2"], "to 2"),
    ],
)
def test_results_of_other_settings_are_neither_mixed_in_nor_lost(timeless, out, args, word):
    result = lab.simulate(timeless, out, "--to", 1)
    assert word in lab.simulate(timeless, out, *args, status=1)["error"]
    assert lab.result(out) == result


def test_someone_else_s_folder_is_left_alone(timeless, out):
    (out / "work").mkdir(parents=True)
    assert "'work'" in lab.simulate(timeless, out, status=1)["error"]
    assert (out / "work").exists()


@pytest.mark.parametrize(
    "name", ["vectors.bb", "blocks.csv", "cpu3.champsim.xz", "recording.json", "results.csv"]
)
def test_someone_else_s_file_is_left_alone(timeless, out, name):
    out.mkdir()
    (out / name).write_text("mine")
    assert f"'{name}'" in lab.simulate(timeless, out, "--exec", "true", status=1)["error"]
    assert (out / name).read_text() == "mine"


def test_a_merge_that_is_cut_short_leaves_no_result(timeless, out):
    args = "--to", 1, "--plugin", "bbv"
    lab.simulate(timeless, out, *args)
    (out / "intervals/0/bbv.counts").write_bytes(b"x")
    assert "cut short" in lab.simulate(timeless, out, *args, status=1)["error"]
    assert not (out / "result.json").exists()


def test_two_simulations_do_not_share_a_folder(timeless, out):
    with lab.started("simulate", timeless, "--out", out):
        lab.busy_job(out)
        assert "Another" in lab.simulate(timeless, out, status=1)["error"]


def test_a_terminal_shows_the_time_left(timeless, out):
    ours, theirs = pty.openpty()
    shown = b""
    with lab.started("simulate", timeless, "--out", out, "--exec", "true", stderr=theirs):
        os.close(theirs)
        with open(ours, "rb", 0) as terminal, suppress(OSError):
            while True:
                shown += terminal.read(4096)
    assert b"6/6" in shown and b"left" in shown


def test_follow_simulates_while_the_store_grows(store, out):
    with (
        lab.started("--json", "simulate", store, "--out", out, "--follow") as process,
        VM(lab.TIMELESS.args("tcg")) as vm,
    ):
        Bare(vm).wait_rounds()
        start(vm, store)
        for id in range(2):
            Bare(vm).wait_rounds()
            vm.qmp("stop")
            vm.qmp("take-cp")
            wait_until((out / "intervals" / str(id)).exists, "its simulation", 300)
            vm.qmp("cont")
        vm.quit()
        assert json.loads(process.communicate(timeout=300)[0])["ends"] == {"matched": 3}


@pytest.mark.parametrize("pruned", [False, True], ids=["branched", "pruned"])
def test_follow_fails_once_an_interval_leaves_the_line(store, out, pruned):
    args = "--json", "simulate", store, "--out", out, "--follow", "--exec", "true"
    with VM(lab.TIMELESS.args("tcg")) as vm:
        start(vm, store, **({"keep": 3} if pruned else {}))
        take(vm)
        take(vm)
        with lab.started(*args) as process:
            wait_until((out / "intervals/1").exists, "its simulation", 300)
            if not pruned:
                vm.qmp("load-cp", id=1)
            take(vm)
            vm.quit()
            answer = json.loads(process.communicate(timeout=300)[0])
    assert process.returncode == 1
    assert f"branched or was pruned at checkpoint {0 if pruned else 1};" in answer["error"]
    assert not (out / "result.json").exists()


def test_run_records_and_simulates_and_has_nothing_to_do_again(out):
    args = "run", "--out", out, "--exact", "--interval", 800, "--", *lab.ticks_args(length="long")
    result = lab.query(*args)
    ids = tool.ids(out / "run.cp")
    assert result["ends"] == {"exact": len(ids) - 1} and len(ids) > 3
    assert lab.query(*args) == result
    assert "another recording" in lab.query(*args, "-m", 32, status=1)["error"]


def test_an_interrupted_run_goes_on_recording(out):
    args = "run", "--out", out, "--exact", "--interval", 800, "--", *lab.ticks_args(length="long")
    with lab.started(*args) as process:
        wait_until(lambda: len(tool.query("list", out / "run.cp", status=None)) > 2, "checkpoints")
        lab.ctrl_c(process)
        assert process.wait(60) == 130
    result = lab.query(*args)
    whole = lab.query("run", "--out", out / "whole", *args[3:])
    assert result["complete"]
    assert result["instructions"] == whole["instructions"]


def test_auto_moves_the_interval_to_the_model_s_optimum(out):
    program = [QEMU_LAB, "run", "--out", out, "--interval", "auto", "--runtime", "1e6"]
    with VM(lab.TIMELESS.args("tcg"), program=[*program, "-j", "2", "--exec", "true", "--"]) as vm:
        # A long run, and a simulator that takes no time, leave only the pauses to be spread out.
        wait_until(lambda: vm.qmp("query-cp").get("interval", 0) > 2000, "a longer interval", 120)
        vm.quit()
