# SPDX-License-Identifier: GPL-2.0-or-later
"""Starting a stored machine for a person to use."""

import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qemu_lab import options, programs, store
from qemu_lab.errors import LabError
from qemu_lab.machine import Machine


def on_terminal(machine: Machine, user_args: Sequence[str]) -> list[str]:
    """The machine's arguments, with its first serial port and the monitor on the terminal."""
    terminal_free = not any("stdio" in arg for arg in user_args)
    args = [*machine.args("mon:stdio" if terminal_free else "null"), *options.headless(user_args)]
    if "mon:stdio" in args and sys.stdin.isatty():
        print("Ctrl-A X quits; Ctrl-A C switches to the monitor.", file=sys.stderr)
    elif terminal_free and not machine.has_serial and sys.stdin.isatty():
        args += ["-monitor", "stdio"]
    return args


def invite_gdb(port: int) -> None:
    print(f"In gdb: target remote 127.0.0.1:{port}", file=sys.stderr)


def wait_for(qemu: subprocess.Popen[Any]) -> None:
    """Until the user ends it, as Ctrl-C does too."""
    try:
        qemu.wait()
    except KeyboardInterrupt:
        qemu.terminate()
        qemu.wait()
    if qemu.returncode:
        raise LabError(f"QEMU {programs.describe_exit(qemu.returncode)}")


def _warn_of_live_run(where: str, id: int, exact: bool) -> None:
    command = shlex.join(["qemu-lab", "replay", store.shown(where), str(id)])
    advice = f"use {command}" if exact else "record with --exact, and use qemu-lab replay"
    print(
        "The guest will run live, and not as it did when it was recorded. "
        f"To debug that run, backwards too, {advice}",
        file=sys.stderr,
    )


def reopen(
    where: str,
    checkpoint: str | None,
    user_args: Sequence[str],
    *,
    accel: str | None,
    gdb_port: int | None,
    backing_dir: str | None,
    stdout_to_stderr: bool,
) -> int:
    """Returns the checkpoint's id, once QEMU has ended."""
    info = store.info(where, checkpoint)
    with tempfile.TemporaryDirectory(prefix="qemu-lab-") as scratch:
        machine = Machine(info["machine"], Path(scratch), user_args, not backing_dir)
        args = [*on_terminal(machine, user_args), *options.load_cp(where, info["id"], backing_dir)]
        if accel:
            args += ["-accel", accel]
        if gdb_port:
            args += ["-S", "-gdb", f"tcp:127.0.0.1:{gdb_port}"]
            _warn_of_live_run(where, info["id"], bool(machine.icount_shift))
            invite_gdb(gdb_port)
        for name in machine.unplugged:
            hint = f"-- -netdev user,id={name}"
            print(f"Network '{name}' leads nowhere; to connect it, add {hint}", file=sys.stderr)
        stdout = sys.stderr if stdout_to_stderr else None
        argv = [str(programs.qemu(machine.arch)), *args]
        with programs.start(argv, signal.SIGTERM, stdout=stdout) as qemu:
            wait_for(qemu)
    return int(info["id"])
