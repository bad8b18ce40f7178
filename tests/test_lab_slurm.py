# SPDX-License-Identifier: GPL-2.0-or-later
"""qemu-lab on a real Slurm with two nodes."""

import ctypes
import json
import os
import select
import shutil
import subprocess

import pytest

from rig import lab, manual, slurm
from rig.nginx import Nginx
from rig.wait import wait_until

pytestmark = [
    pytest.mark.xdist_group("slurm"),
    pytest.mark.skipif(not slurm.can_unshare(), reason="no permission to make namespaces"),
]


@pytest.fixture(scope="module")
def daemons(tmp_path_factory):
    cluster = slurm.Cluster(tmp_path_factory.mktemp("slurm"))
    yield cluster
    cluster.close()


@pytest.fixture
def cluster(daemons):
    with daemons.inside():
        wait_until(daemons.idle, "the last test's jobs to end")
        yield daemons


def hosts(result):
    return {a["host"] for i in result["intervals"] for a in i["attempts"] if "host" in a}


def test_two_nodes_give_the_serial_result_though_a_job_is_killed(cluster, timeless, serial, out):
    args = "--json", "simulate", timeless, "--out", out, "--slurm", "--plugin", "insn"
    with lab.started(*args) as process:
        pid = lab.busy_job(out)
        with open(f"/proc/{pid}/environ") as file:
            job = dict(item.split("=", 1) for item in file.read().split("\0") if item)
        id = "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format(**job)
        subprocess.run(["scancel", id], check=True)
        result = json.loads(process.communicate(timeout=600)[0])
    assert process.returncode == 0
    assert result["instructions"] == lab.result(serial)["instructions"]
    assert result["metrics"] == lab.result(serial)["metrics"]
    assert hosts(result) == set(slurm.NODES)
    assert any(id in a.get("error", "") for i in result["intervals"] for a in i["attempts"])


def test_nodes_give_the_slices_that_this_machine_does(cluster, store, tmp_path, out):
    lab.run("record", store, "--exact", "--interval", 500, "--", *lab.ticks_args())
    args = "--slice", "10K", "--plugin", "cache"
    there = lab.simulate(store, out, *args, "--slurm")
    here = lab.simulate(store, tmp_path / "here", *args)
    assert hosts(there) <= set(slurm.NODES) and len(there["intervals"]) > 2
    assert [i["metrics"] for i in there["intervals"]] == [i["metrics"] for i in here["intervals"]]


def test_options_reach_sbatch_and_paths_stay_text(cluster, timeless, tmp_path):
    out = tmp_path / "it's $(touch x) %j, `é`\n;"
    store = shutil.copytree(timeless, tmp_path / 'a "store", $HOME')
    result = lab.simulate(store, out, "--slurm", "--sbatch", "-p second", "--to", "2")
    assert result["ends"] == {"matched": 2}
    assert hosts(result) == {"two"}


def test_the_store_may_be_behind_a_url(cluster, timeless, tmp_path, http_cache, out):
    store = shutil.copytree(timeless, tmp_path / "run.cp")
    with Nginx(tmp_path, cluster.wrapper) as nginx:
        assert lab.simulate(nginx.url(store), out, "--slurm", "--to", "2")["ends"] == {"matched": 2}


def test_a_store_that_the_nodes_lack_is_caught_by_one_probe(cluster, timeless, out):
    store = shutil.copytree(timeless, cluster.unshared / "run.cp")
    before = set(cluster.jobs("all"))
    error = lab.simulate(store, out, "--slurm", status=1)["error"]
    assert error.startswith(("On one:", "On two:")) and str(store) in error
    assert len(set(cluster.jobs("all")) - before) == 1


def test_a_folder_that_the_nodes_lack_is_named(cluster, timeless):
    out = cluster.unshared / "out"
    assert f"reach '{out}'" in lab.simulate(timeless, out, "--slurm", status=1)["error"]


def test_a_missing_plugin_submits_nothing(cluster, timeless, out):
    before = set(cluster.jobs("all"))
    assert "no.so" in lab.simulate(timeless, out, "--slurm", "--plugin", "no.so", status=1)["error"]
    assert set(cluster.jobs("all")) <= before


def test_sbatch_s_complaint_is_passed_on(cluster, timeless, out):
    error = lab.simulate(timeless, out, "--slurm", "--sbatch", "-p none", status=1)["error"]
    assert "invalid partition" in error.lower()


def test_ctrl_c_cancels_every_job(cluster, timeless, out):
    with lab.started("simulate", timeless, "--out", out, "--slurm", "--exec", "sleep 600") as p:
        wait_until(lambda: len(cluster.jobs()) == 6 and len(cluster.jobs("R")) == 2, "the jobs")
        lab.ctrl_c(p)
        assert p.wait(60) == 130
    assert not cluster.jobs()


def test_the_jobs_of_a_killed_call_are_cancelled_by_the_next(cluster, timeless, out):
    with lab.started("simulate", timeless, "--out", out, "--slurm", "--exec", "sleep 600"):
        wait_until(lambda: len(cluster.jobs()) == 6, "the jobs")
    assert lab.simulate(timeless, out, "--slurm", "--to", "1")["ends"] == {"matched": 1}


def test_the_command_of_the_manual(cluster, tmp_path):
    record = manual.commands("docs/qemu-lab.md")[0]
    [on_slurm] = [line for line in manual.commands("docs/simulation.md") if "--slurm" in line]
    manual.type_in([record, on_slurm], tmp_path)
    assert lab.result(tmp_path / "sim")["complete"]


def gated(tmp_path):
    """A simulator that makes progress until the file exists."""
    gate = tmp_path / "gate"
    return gate, f'until [ -e {gate} ]; do echo >>"$QEMU_CP_OUT/log"; sleep 0.2; done'


def simulating(out):
    return wait_until(lambda: next(out.rglob("log"), None), "the simulator to start", 300)


def test_a_suspended_job_is_not_taken_for_stalled(cluster, timeless, out, tmp_path):
    gate, command = gated(tmp_path)
    args = "--slurm", "--to", 1, "--exec", command, "--timeout", 8, "--retries", 0
    with lab.started("--json", "simulate", timeless, "--out", out, *args) as process:
        simulating(out)
        (id,) = cluster.jobs("R")
        subprocess.run(["scontrol", "suspend", id], check=True)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(14)
        subprocess.run(["scontrol", "resume", id], check=True)
        gate.touch()
        assert json.loads(process.communicate(timeout=300)[0])["complete"]


def test_a_requeued_job_is_waited_for(cluster, timeless, out, tmp_path):
    gate, command = gated(tmp_path)
    args = "--slurm", "--sbatch=--requeue", "--to", 1, "--exec", command, "--timeout", 8
    with lab.started("--json", "simulate", timeless, "--out", out, *args) as process:
        simulating(out)
        (id,) = cluster.jobs("R")
        subprocess.run(["scontrol", "requeuehold", "State=SpecialExit", id], check=True)
        wait_until(lambda: cluster.jobs("SE") == [id], "the job to be requeued")
        gate.touch()
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(14)
        subprocess.run(["scontrol", "release", id], check=True)
        subprocess.run(["scontrol", "update", f"JobId={id}", "StartTime=now"], check=True)
        (interval,) = json.loads(process.communicate(timeout=300)[0])["intervals"]
    assert [attempt["end"] for attempt in interval["attempts"]] == ["bounded"]


@pytest.mark.parametrize("name", ["100%a", "back\\slash %a"])
def test_slurm_s_reason_for_ending_a_job_is_passed_on(cluster, timeless, tmp_path, name):
    out = tmp_path / name
    args = "--slurm", "--to", 1, "--exec", gated(tmp_path)[1], "--retries", 0
    with lab.started("--json", "simulate", timeless, "--out", out, *args) as process:
        simulating(out)
        subprocess.run(["scancel", *cluster.jobs("R")], check=True)
        (interval,) = json.loads(process.communicate(timeout=300)[0])["intervals"]
    assert "CANCELLED AT" in interval["error"]


def test_arrays_shrink_to_what_the_cluster_takes(cluster, timeless, out):
    assert lab.simulate(timeless, out, "--slurm", "--exec", "true")["ends"] == {"bounded": 6}


@pytest.fixture
def play(cluster, tmp_path, monkeypatch):
    """Puts a script before one of Slurm's commands, $real, for what takes an accounting daemon."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def install(name, script):
        real = shutil.which(name)
        (folder / name).write_text(f'#!/bin/bash\nreal={real}\n{script}\nexec $real "$@"\n')
        (folder / name).chmod(0o755)

    return install


def test_a_submit_limit_and_a_lost_answer_only_delay_the_jobs(play, timeless, out, tmp_path):
    script = f"""
        echo >>{tmp_path}/calls
        case $(wc -l <{tmp_path}/calls) in 1|4)
            $real "$@" >/dev/null
            echo 'Batch job submission failed: Socket timed out on send/recv operation' >&2
            exit 1
        esac
        array=${{@: -1}}
        if (( $(squeue -hr | wc -l) + ${{array##*-}} >= 2 )); then
            echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2
            exit 1
        fi"""
    play("sbatch", script)
    done = lab.run("simulate", timeless, "--out", out, "--slurm", "--to", 3, "--exec", "true")
    assert [len(interval["attempts"]) for interval in lab.result(out)["intervals"]] == [1] * 3
    assert "Waiting to submit more jobs" in done.stderr


def test_jobs_on_another_cluster_are_followed_and_cancelled(play, cluster, timeless, out):
    play("sbatch", 'echo "$($real "${@/-Mother/--nice=0}");other"; exit')
    here_or_there = """
        rest=()
        for word; do [[ $word = --clusters=other ]] || rest+=("$word"); done
        [[ ${#rest[@]} = "$#" && $* = *qemu-lab-* ]] && exit
        set -- "${rest[@]}"
    """
    for name in "squeue", "scancel":
        play(name, here_or_there)
    command = 'sleep $((QEMU_CP_FROM ? 600 : 7)); echo >"$QEMU_CP_OUT/log"'
    args = "--slurm", "--sbatch=-Mother", "--to", 2, "--exec", command, "--retries", 0
    with lab.started("simulate", timeless, "--out", out, *args) as process:
        wait_until((out / "intervals/0/log").exists, "the first interval", 120)
        assert cluster.jobs()
        lab.ctrl_c(process)
        assert process.wait(60) == 130
    assert not cluster.jobs()


def test_the_folders_of_queued_jobs_are_left_alone(cluster, timeless, out):
    libc, in_open = ctypes.CDLL(None), 0x20
    args = "--slurm", "--exec", "sleep 600", "--timeout", 600
    with lab.started("simulate", timeless, "--out", out, *args) as process:
        wait_until(lambda: len(cluster.jobs()) == 6, "the jobs")
        wait_until(lambda: len(list(out.rglob("exec.log"))) == 2, "two to start", 300)
        queued = [p.parent for p in out.rglob("job.json") if not p.with_name("job.log").exists()]
        assert len(queued) == 4
        with open(libc.inotify_init()) as events:
            for folder in queued:
                assert libc.inotify_add_watch(events.fileno(), bytes(folder), in_open) >= 0
            assert not select.select([events], [], [], 3)[0]
        lab.ctrl_c(process)
        process.wait(60)
