# SPDX-License-Identifier: GPL-2.0-or-later
"""What record and run tell while they work."""

import os
import pty
import time
from contextlib import suppress

import pytest

from rig import lab, tool
from rig.paths import QEMU_LAB
from rig.qmp import CommandError
from rig.vm import VM
from rig.wait import wait_until

SAID = b"Illegal instruction\r\n\x1b[1mstill\a here\r\n"


def talker(folder, end=lab.POWER_OFF):
    code = f"""
        mov $text, %esi; mov ${len(SAID)}, %ecx; mov $0x3f8, %dx; rep outsb; {end}
        text: .byte {", ".join(map(str, SAID))}
    """
    # Without -nodefaults, the machine has its serial port.
    return lab.assembled(folder, code)[1:]


@pytest.mark.parametrize("serial", [[], ["-serial", "stdio"], ["-nographic"]])
def test_the_console_is_kept_wherever_it_goes(store, tmp_path, serial):
    done = lab.run("record", store, "--", *talker(tmp_path), *serial)
    assert (store / "console.log").read_bytes().endswith(SAID)
    assert "Illegal instruction" in (done.stdout if serial else done.stderr)
    assert str(store / "console.log") in done.stdout
    assert tool.run("verify", store).stderr == ""


def test_run_keeps_it_with_the_results(out, tmp_path):
    assert "Illegal" in lab.run("run", "--out", out, "--", *talker(tmp_path)).stderr
    assert (out / "console.log").read_bytes().endswith(SAID)


def test_an_encrypted_recording_has_a_log_only_on_request(tmp_path):
    (tmp_path / "key").write_text("secret")
    args = "--key-file", tmp_path / "key", "--", *talker(tmp_path)
    lab.run("record", tmp_path / "a.cp", *args)
    assert not list(tmp_path.rglob("*.log"))
    lab.run("record", tmp_path / "b.cp", "--console-log", tmp_path / "my.log", *args)
    assert (tmp_path / "my.log").read_bytes().endswith(SAID)


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_the_console_s_last_line(store, tmp_path, terminal):
    ours, theirs = pty.openpty() if terminal else os.pipe()
    args = "record", store, "--interval", 100, "--", *talker(tmp_path, "9: hlt; jmp 9b")
    shown, deadline = b"", time.monotonic() + 120
    with lab.started(*args, stderr=theirs) as process, open(ours, "rb", 0) as stream:
        os.close(theirs)
        while b"Console: still? here" not in shown or b"checkpoints" not in shown:
            assert time.monotonic() < deadline, shown[-500:]
            shown += stream.read(4096)
        lab.ctrl_c(process)
        with suppress(OSError):
            stream.readall()
        assert process.wait(60) == 0
    assert b"\a" not in shown


def test_run_simulates_from_the_label_that_it_starts_at(out):
    program = [QEMU_LAB, "run", "--out", out, "--start-at", "go", "--interval", "20", "--"]
    with VM(lab.ticks_args(length="endless"), program=program) as vm:
        wait_until(lambda: vm.qmp("query-cp")["completed"], "the first checkpoint")
        vm.wait_event("CP_COMPLETED", id=vm.qmp("take-cp", label="other")["id"])
        assert vm.qmp("query-cp")["interval"] == 0
        vm.wait_event("CP_COMPLETED", id=vm.qmp("take-cp", label="go")["id"] + 2)
        vm.quit()
    assert lab.spans(lab.result(out))[:2] == [(2, 3), (3, 4)]
    assert "Checkpoint 1 is labelled 'other'" in vm.stderr


@pytest.mark.parametrize("command", [["record"], ["run", "--out"]])
def test_a_label_that_never_comes_is_named(out, tmp_path, command):
    args = *command, out, "--start-at", "og", "--", *talker(tmp_path)
    assert "'og'" in lab.run(*args, status=1).stderr


def test_the_monitor_says_why_it_cannot_log(tmp_path):
    with VM(lab.ticks_args()) as vm:
        assert "none/log" in vm.hmp(f"log-cp-console {tmp_path}/none/log")
        vm.qmp("log-cp-console", file=str(tmp_path / "log"))
        with pytest.raises(CommandError, match="already"):
            vm.qmp("log-cp-console", file=str(tmp_path / "other"))
