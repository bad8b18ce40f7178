# SPDX-License-Identifier: GPL-2.0-or-later
"""qemu_lab's VMs: how they start, go back, multiply and end."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import qemu_lab
from qemu_lab import CommandError, LabError, QemuDied
from rig import lab, tool
from rig.bare import Workload
from rig.host import fill
from rig.wait import wait_until

IDLE = "-nodefaults -m 16 -S"


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """Each test runs in its own folder, and must leave no process, file, thread or descriptor."""
    (folder := tmp_path / "temporary, é").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    threads, fds = set(threading.enumerate()), set(os.listdir("/proc/self/fd"))
    yield folder
    wait_until(lambda: set(lab.processes_in(tmp_path)) <= {os.getpid()}, "processes to end", 10)
    wait_until(lambda: set(threading.enumerate()) <= threads, "threads to end", 10)
    assert not list(folder.iterdir())
    assert len(os.listdir("/proc/self/fd")) <= len(fds)


def scratch(vm, value=None):
    """The serial port's spare register, as a piece of state that the monitor can set."""
    if value is not None:
        vm.hmp(f"o /b 0x3ff {value}")
    return int(vm.hmp("i /b 0x3ff").split()[-1], 16)


def test_rollback_by_object_label_and_id():
    with qemu_lab.boot(IDLE, store="a, é.cp") as vm:
        with pytest.raises(LabError, match="no checkpoint to go back to"):
            vm.rollback()
        taken = {value: (scratch(vm, value), vm.checkpoint(f"v{value}"))[1] for value in (1, 2, 3)}
        assert tool.query("list", "a, é.cp")[-1]["id"] == taken[3].id
        for to, value in (None, 3), (taken[1], 1), ("v2", 2), (None, 2), (taken[3].id, 3):
            scratch(vm, 9)
            vm.rollback(to)
            assert scratch(vm) == value and not vm.qmp("query-status")["running"]
        vm.qmp("cont")
        with pytest.raises(LabError, match="no checkpoint 'nonsense'"):
            vm.rollback("nonsense")
        with pytest.raises(CommandError, match="99"):
            vm.rollback(replace(taken[1], id=99))
        assert vm.qmp("query-status")["running"]


def test_a_name_keeps_its_meaning_once_a_clone_has_its_own_store(monkeypatch):
    monkeypatch.setattr("qemu_lab.vm._LISTED_AT_ONCE", 1)
    with qemu_lab.boot(IDLE, store="a.cp") as vm:
        for value, label in (1, "theirs"), (2, "both"):
            scratch(vm, value)
            vm.checkpoint(label)
    with qemu_lab.load("a.cp", args="-S") as vm:
        vm.rollback(0)
        assert scratch(vm) == 1
        for value, label in (3, "mine"), (4, "both"):
            scratch(vm, value)
            vm.checkpoint(label)
        for label, value in ("theirs", 1), ("mine", 3), ("both", 4):
            vm.rollback(label)
            with vm.clone(label, "-S") as clone:
                assert scratch(vm) == scratch(clone) == value
        with pytest.raises(LabError, match="id 0 could be"):
            vm.rollback(0)
        with pytest.raises(LabError, match="nonsense"):
            vm.rollback("nonsense")


def test_clones_outlive_their_parent_and_its_temporary_store(temporary):
    with qemu_lab.boot(IDLE) as parent:
        scratch(parent, 1)
        clone = parent.clone(args="-S")
        generation = parent.qmp("query-vm-generation-id")
    with clone:
        assert clone.qmp("query-vm-generation-id") != generation
        scratch(clone, 2)
        with clone.clone(args="-S") as grandchild:
            clone.rollback(clone.origin)
            assert (scratch(clone), scratch(grandchild)) == (1, 2)
    assert not list(temporary.iterdir())
    with pytest.raises(LabError, match="was in a temporary store"):
        qemu_lab.load(clone.origin)


def test_a_clone_has_the_accelerator_of_its_checkpoint(accel):
    with qemu_lab.boot(Workload(ram_mib=64).args(accel), store="run.cp") as vm:
        vm.checkpoint()
    for args, kvm in ("", accel == "kvm"), ("-machine accel=tcg", False):
        with qemu_lab.load("run.cp", args=args) as clone:
            assert clone.qmp("query-kvm")["enabled"] == kvm


def test_a_passphrase_goes_on_to_clones_and_to_no_other_vm():
    Path("key").write_text("sesame")
    with qemu_lab.boot(IDLE, store="secret.cp", key_file="key") as vm, vm.clone() as clone:
        clone.checkpoint()
        clone.rollback(clone.origin)
        assert clone.qmp("query-cp")["encrypted"]
        with qemu_lab.boot(IDLE) as other:
            other.checkpoint()
            assert not other.qmp("query-cp")["encrypted"]
    with pytest.raises(LabError, match="encrypted"):
        qemu_lab.load("secret.cp")


def test_a_checkpoint_that_is_not_written_is_an_error(small_disk):
    with qemu_lab.boot([*Workload(ram_mib=64).args("tcg"), "-S"], store=small_disk / "s") as vm:
        vm.checkpoint()
        fill(small_disk)
        vm.qmp("cont")
        wait_until(lambda: "CPL=3" in vm.hmp("info registers"), "work")
        with pytest.raises(CommandError, match="No space left"):
            vm.checkpoint()


@pytest.mark.parametrize("args", ["-nonsense", "-device nonsense", "-load-cp nonsense"])
def test_a_failed_start_has_qemu_s_last_words(args):
    with pytest.raises(QemuDied, match=r"status 1\n.*nonsense"):
        qemu_lab.boot(args)


def test_a_start_that_hangs_is_ended():
    with pytest.raises(TimeoutError, match=r"(?s)QEMU to start.*waiting for connection"):
        qemu_lab.boot("-chardev socket,id=never,path=never,server=on", timeout=1)


@pytest.mark.parametrize(
    "call",
    [
        lambda vm: vm.qmp("query-status"),
        lambda vm: vm.wait_event("RESUME"),
        lambda vm: vm.console.wait_for("never"),
        lambda vm: vm.console.send(bytes(10_000_000)),
        lambda vm: vm.run("true"),
        lambda vm: vm.checkpoint(),
    ],
)
def test_a_death_ends_every_wait(call):
    with qemu_lab.boot(IDLE) as vm:
        os.kill(vm.pid, signal.SIGSTOP)
        threading.Timer(0.05, vm.kill).start()
        with pytest.raises(QemuDied, match="signal 9") as died:
            call(vm)
        assert died.value.status == -9


def test_a_hung_qemu_times_out_and_is_closed():
    with qemu_lab.boot(IDLE) as vm:
        os.kill(vm.pid, signal.SIGSTOP)
        vm.monitor.timeout = 0.1
        with pytest.raises(TimeoutError, match="query-status"):
            vm.qmp("query-status")
    with pytest.raises(LabError, match="closed"):
        vm.qmp("query-status")


def test_a_timeout_shows_the_console():
    with qemu_lab.boot(IDLE) as vm:
        for byte in b"ab\x1bab":
            vm.hmp(f"o /b 0x3f8 {byte}")
        vm.console.wait_for("ab")
        vm.console.wait_for("ab")
        for wait in vm.console.wait_for, vm.wait_event, vm.run:
            with pytest.raises(TimeoutError, match=r"last showed:\n  ab\?ab"):
                wait("ab", timeout=0.05)
        with pytest.raises(TimeoutError, match="not running; its status is 'prelaunch'"):
            vm.run("true", timeout=0.05)


def test_a_vm_outlives_the_thread_that_started_it():
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(lambda: (threading.get_native_id(), qemu_lab.boot(IDLE)))
    thread, vm = future.result()
    with vm:
        wait_until(lambda: not Path(f"/proc/self/task/{thread}").exists(), "the thread to end")
        assert vm.hmp("info status").startswith("VM status: paused")


@pytest.mark.parametrize("end", ["os.kill(os.getpid(), 9)", "os.killpg(0, 9)", "pass"])
def test_nothing_outlives_python(end, temporary):
    script = f"""if True:
        import os, threading, qemu_lab
        thread = threading.Thread(target=lambda: print(qemu_lab.boot({IDLE!r}).clone().origin))
        thread.start()
        thread.join()
        {end}"""
    argv = [sys.executable, "-uc", script]
    done = subprocess.run(argv, capture_output=True, text=True, start_new_session=True, timeout=60)
    assert str(temporary) in done.stdout and not done.stderr
    wait_until(lambda: not list(temporary.iterdir()), "the temporary store to go", 10)
