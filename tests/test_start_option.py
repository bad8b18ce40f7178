# SPDX-License-Identifier: GPL-2.0-or-later
"""-start-cp, and slips in what people type."""

import os
import signal
import socket
import subprocess

import pytest

from rig import tool
from rig.bare import Bare, Workload
from rig.disks import idle_args
from rig.oracle import load_args, power_off, start, status
from rig.paths import QEMU, escape
from rig.vm import VM, QemuDied
from rig.wait import wait_until


def test_checkpoints_begin_with_the_machine(tmp_path):
    store = tmp_path / "a, b.cp"
    with VM([*idle_args(), "-start-cp", f"{escape(store)},recover,interval=20,keep=3"]) as vm:
        wait_until(lambda: vm.qmp("query-cp")["completed"] > 4, "checkpoints")
        assert vm.qmp("query-cp")["recoveries"] == 0
        vm.quit()
    assert len(tool.ids(store)) == 3
    VM([*idle_args(), "-load-cp", escape(store)]).close()


def test_a_daemon_keeps_to_its_relative_store(tmp_path):
    options = ["-display", "none", "-daemonize", "-pidfile", tmp_path / "pid"]
    start_cp = ["-start-cp", "run.cp,interval=10"]
    subprocess.run([QEMU, *idle_args(), *options, *start_cp], cwd=tmp_path, check=True)
    try:
        wait_until(lambda: len(tool.ids(tmp_path / "run.cp")) > 3, "checkpoints")
    finally:
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)


def test_no_event_comes_before_a_clients_greeting_or_its_answer(tmp_path):
    path = tmp_path / "qmp"
    listen = ["-qmp", f"unix:{escape(path)},server=on,wait=off"]
    with VM([*idle_args(), *listen, "-start-cp", "interval=1"]):
        for _ in range(5000):
            with socket.socket(socket.AF_UNIX) as client:
                client.connect(str(path))
                with client.makefile("rb") as lines:
                    assert b'"QMP"' in lines.readline()
                    client.sendall(b'{"execute": "qmp_capabilities"}')
                    assert b'"return"' in lines.readline()


@pytest.mark.parametrize("option", ["", "recover", "interval=50,hold-output", '{"keep": 2}'])
def test_without_a_store_they_go_to_memory(option):
    with VM([*idle_args(), "-start-cp", option]) as vm:
        info = vm.qmp("query-cp")
        assert info["active"] and info["in-memory"]


def test_the_first_checkpoint_is_of_the_loaded_one(accel, store):
    args = Workload(mib=8, pages=100).args(accel)
    with VM(args) as vm:
        Bare(vm).wait_rounds()
        start(vm, store)
    with VM([*args, "-start-cp", f"{escape(store)},interval=0", *load_args(store)]) as vm:
        assert wait_until(lambda: vm.qmp("query-cp").get("last"), "a checkpoint")["parent"] == 0
        assert not Bare(vm).wait_rounds().mismatches
        vm.qmp("load-cp", id=1)
        assert not Bare(vm).wait_rounds().mismatches


def test_a_guest_that_had_powered_off_boots(accel, store):
    args = Workload(mib=8, pages=100).args(accel)
    with VM([*args, "-start-cp", f"{escape(store)},interval=0"]) as vm:
        Bare(vm).wait_rounds()
        vm.hmp("o/b 0x3ff 0x5a")
        power_off(vm)
        assert vm.wait() == 0
    with VM(args + load_args(store)) as vm:
        # The reset has cleared the serial port's scratch register.
        assert vm.hmp("i/b 0x3ff").endswith("0x00\n")
        assert status(vm) == "running" and not Bare(vm).wait_rounds().mismatches


@pytest.mark.parametrize(
    ("word", "meant"),
    [
        ("recovr", "recover"),
        ("hold_output", "hold-output"),
        ("500", "interval="),
        ("keep", "keep="),
    ],
)
def test_a_slip_makes_no_store(word, meant, tmp_path):
    there = ["env", "-C", str(tmp_path)]
    with pytest.raises(QemuDied, match=f"Did you mean {meant} "):
        VM([*idle_args(), "-start-cp", word], wrapper=there)
    with VM(idle_args(), wrapper=there) as vm:
        assert f"Did you mean {meant} " in vm.hmp(f"start-cp {word}")
        assert not list(tmp_path.iterdir())
        assert vm.hmp(f"start-cp store={word}") + vm.hmp("stop-cp") == ""
        assert vm.hmp(f"start-cp {word}") + vm.hmp("stop-cp") == ""
        assert vm.hmp("start-cp run") == ""


@pytest.mark.parametrize("option", ["-load-cp", "-start-cp"])
@pytest.mark.parametrize(
    "argument",
    [
        "store=http://me:hunter2@127.0.0.1:1/run.cp,id=x",
        "store=http://me:hunter2@127.0.0.1:1/run.cp,idd=1",
        "http://me:a,hunter2@127.0.0.1:1/run.cp",
        "http://me:hunter2@127.0.0.1:1/run.cp?token=hunter2",
        "id=1,http://me:hunter2@127.0.0.1:1/run.cp",
    ],
)
def test_no_message_repeats_a_password(option, argument, http_cache):
    with pytest.raises(QemuDied) as died:
        VM([*idle_args(), option, argument])
    assert died.value.status == 1 and "hunter2" not in died.value.stderr


@pytest.mark.parametrize("words", ["run.cp URL", "run.cp 3 URL", "'URL"])
def test_no_answer_repeats_a_password(words):
    with VM(idle_args()) as vm:
        answer = vm.hmp("load-cp " + words.replace("URL", "http://me:hunter2@127.0.0.1:1/run.cp"))
    assert answer.startswith("Error") and "hunter2" not in answer
