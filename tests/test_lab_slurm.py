# SPDX-License-Identifier: GPL-2.0-or-later
"""qemu-lab on a real Slurm with two nodes."""

import json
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
    record, *_, on_slurm = manual.commands("docs/qemu-lab.md")
    assert "--slurm" in on_slurm
    manual.type_in([record, on_slurm], tmp_path)
    assert lab.result(tmp_path / "sim")["complete"]
