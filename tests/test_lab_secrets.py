# SPDX-License-Identifier: GPL-2.0-or-later
"""What qemu-lab writes is private, and it works with encrypted stores."""

import base64
import os
import stat
import subprocess

import pytest

from rig import lab, tool
from rig.paths import QEMU_IMG, QEMU_LAB

SECRET = "correct,horse battery"
GUEST = "--interval", 100, "--count", 3, "--", *lab.ticks_args(length="endless")


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def key_file(tmp_path):
    (tmp_path / "the,key").write_text(SECRET)
    return tmp_path / "the,key"


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def having(folder, text):
    return [f for f in folder.rglob("*") if f.is_file() and text.encode() in f.read_bytes()]


@pytest.mark.parametrize("made_by_user", [False, True])
def test_results_are_private(usual_umask, out, tmp_path, made_by_user):
    if made_by_user:
        out.mkdir(0o755)
    plugins = "--plugin", "bbv", "--plugin", "champsim"
    lab.run("run", "--out", out, "--exact", *plugins, *GUEST)
    assert mode(out) == (0o755 if made_by_user else 0o700)
    assert {"vectors.bb", "cpu0.champsim.xz", "qemu.log"} <= {path.name for path in out.rglob("*")}
    assert not [path for path in out.rglob("*") if mode(path) & 0o077]
    lab.run("report", out, "-o", tmp_path / "report.html")
    assert mode(tmp_path / "report.html") == 0o600


def test_a_url_s_password_is_in_no_message_and_no_result(timeless, out):
    url = "http://me:hunter2@127.0.0.1/run.cp"
    done = lab.run("--json", "simulate", timeless, "--out", out, url, status=2)
    assert "127.0.0.1" in done.stderr and "hunter2" not in done.stderr + done.stdout
    args = "--to", 1, "--retries", 0, "--exec", f"echo {url}; false"
    done = lab.run("simulate", timeless, "--out", out, *args, status=1)
    assert "127.0.0.1" in done.stderr and "hunter2" not in done.stderr
    assert having(out, "hunter2") == [out / "intervals/0/exec.log"]


def test_every_command_takes_the_key_file(store, key_file, out, tmp_path):
    key = "--key-file", key_file
    lab.run("record", store, *key, "--exact", *GUEST)
    assert "--key-file" in lab.simulate(store, out, status=1)["error"]
    assert lab.simulate(store, out, *key, "--plugin", "cache", "--warmup", 1)["complete"]
    lab.run("report", out, *key, "-o", tmp_path / "report.html")
    assert "3 checkpoints" in (tmp_path / "report.html").read_text()
    assert lab.query("plan", "recovery", "--rate", 1, "--from", store, *key)["interval"] > 0
    command = 'qemu-cp verify --key-file "$QEMU_CP_KEY_FILE" "$QEMU_CP_STORE"'
    assert lab.simulate(store, tmp_path / "exec", *key, "--exec", command)["complete"]
    assert having(tmp_path, SECRET) == [key_file]

    argv = [QEMU_LAB, "simulate", store, "--out", tmp_path / "piped", "--key-file", "/dev/stdin"]
    subprocess.run(argv, input=SECRET.encode(), check=True, timeout=300)


@pytest.mark.parametrize("form", ["file", "data", "base64", "snapshot"])
def test_run_simulates_a_vm_with_an_encrypted_drive(key_file, out, tmp_path, form):
    secret = f"file={str(key_file).replace(',', ',,')}"
    image = tmp_path / "disk.luks"
    create = ["create", "-q", "-f", "luks", "--object", f"secret,id=s,{secret}"]
    subprocess.run([QEMU_IMG, *create, "-o", "key-secret=s,iter-time=10", image, "1M"], check=True)
    encoded = base64.b64encode(SECRET.encode()).decode()
    secret = {
        "data": f"data={SECRET.replace(',', ',,')}",
        "base64": f"data={encoded},format=base64",
    }.get(form, secret)
    drive = f"file={image},format=luks,key-secret=s,if=virtio" + ",snapshot=on" * (
        form == "snapshot"
    )
    args = "run", "--out", out, *GUEST, "-object", f"secret,id=s,{secret}", "-drive", drive
    result = lab.query(*args)
    assert result["ends"] == {"exact": 2}
    assert lab.query(*args) == result
    assert not having(out, "horse") + having(out, encoded)
    tool.run("list", out / "run.cp", status=1)
    tool.run("verify", out / "run.cp", "--key-file", key_file)
