# SPDX-License-Identifier: GPL-2.0-or-later
"""VM.run()'s exchange, with the host's shells on a terminal in place of a guest."""

import os
import pty
import select
import signal
import socket
import subprocess
import threading
from contextlib import closing, contextmanager, suppress

import pytest

from qemu_lab import Console, GuestError, Result, shell

AWKWARD = 'it\'s "é" $HOME `id` !! \\n %s\t\x03\x15\x1b[A\r\n\n# .1'


@contextmanager
def terminal(command, garble=lambda data: data):
    """A function like VM.run(), and the console."""
    ours, theirs = socket.socketpair()
    master, slave = pty.openpty()
    env = {"PATH": os.defpath, "LANG": "C.UTF-8", "TERM": "xterm", "HISTFILE": "/dev/null"}
    # A job in the background ignores Ctrl-C, and would hand that on to the shell.
    argv = ["setsid", "--ctty", "env", "--default-signal", *command.split()]
    process = subprocess.Popen(argv, stdin=slave, stdout=slave, stderr=slave, env=env)

    def pump():
        with suppress(OSError):
            while True:
                if master in select.select([master, theirs], [], [])[0]:
                    theirs.sendall(garble(os.read(master, 4096)))
                elif not os.write(master, theirs.recv(4096)):
                    return

    (thread := threading.Thread(target=pump)).start()
    try:
        with closing(Console(ours, lambda: None, shell.readable)) as console:

            def run(command, check=True, timeout=20):
                return shell.run(console, command, check, timeout)

            yield run, console
    finally:
        process.kill()
        process.wait()
        thread.join()
        theirs.close()
        os.close(master)
        os.close(slave)


@pytest.mark.parametrize("command", ["dash", "bash --norc", "busybox sh"])
def test_text_goes_both_ways_unchanged(command):
    with terminal(command) as (run, console):
        console.send("a half-typed 'line")
        assert run("") == Result("", 0)
        text = AWKWARD * 200
        assert run(f"cat <<'END'\n{text}\nEND").output == text
        assert run("cat; echo out; echo error >&2; exit 7", False) == Result("out\nerror", 7)
        with pytest.raises(GuestError, match="status 2"):
            run("'")
        with pytest.raises(TimeoutError, match="sleep 100"):
            run("sleep 100", timeout=1)
        assert run("sleep 1 >/dev/null 2>&1 & echo mine >/dev/tty # echoed").output == ""
        assert "echoed" not in console.wait_for("mine").string


@pytest.mark.parametrize("command", ["dash", "bash --norc", "busybox sh"])
def test_a_command_may_kill_its_process_group(command):
    with terminal(command) as (run, _):
        result = run("echo 1.0; kill 0; echo more", False)
        assert result.status == 128 + signal.SIGTERM and result.output.split()[0] == "1.0"


@pytest.mark.parametrize("command", ["dash", "bash --norc", "busybox sh"])
def test_an_error_shows_commands_and_output_without_the_exchange(command):
    with terminal(command) as (run, console):
        console.send("PS1='> '\n")
        run("")
        console.forget()
        run("echo '[é]'; echo aside >/dev/tty")
        with pytest.raises(TimeoutError, match=r"Waited 1 s") as late:
            run("sleep 100", timeout=1)
    lines = [line.strip("> ") for line in str(late.value).splitlines()[1:]]
    expected = ["echo '[é]'; echo aside >/dev/tty", "aside", "[é]", "sleep 100"]
    assert list(filter(None, lines)) == expected


@pytest.mark.parametrize("noise", [b"[   1.000000] oops\r\n", b"oops\r\n"])
@pytest.mark.parametrize("where", [b"NEEDLE", b":8><"])
def test_the_kernel_s_messages_stay_out_of_the_output(noise, where, tmp_path):
    noises = [noise]

    def garble(data):
        if where in data and noises:
            return data.replace(where, where[:2] + noises.pop() + where[2:], 1)
        return data

    with terminal("dash", garble) as (run, _):
        assert run(f"echo needle | tee -a {tmp_path}/ran | tr a-z A-Z").output == "NEEDLE"
    assert not noises and (tmp_path / "ran").read_text() == "needle\n"
