# SPDX-License-Identifier: GPL-2.0-or-later
"""Starting a stored machine for a person to use."""

import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from qemu_lab import options, programs, store
from qemu_lab.errors import LabError
from qemu_lab.machine import Machine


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
    terminal_free = not any("stdio" in arg for arg in user_args)
    with tempfile.TemporaryDirectory(prefix="qemu-lab-") as scratch:
        machine = Machine(info["machine"], Path(scratch), user_args, not backing_dir)
        args = machine.args("mon:stdio" if terminal_free else "null")
        args += [*options.headless(user_args), *options.load_cp(where, info["id"], backing_dir)]
        if accel:
            args += ["-accel", accel]
        if gdb_port:
            args += ["-S", "-gdb", f"tcp:127.0.0.1:{gdb_port}"]
            print(f"In gdb: target remote 127.0.0.1:{gdb_port}", file=sys.stderr)
        for name in machine.unplugged:
            hint = f"-- -netdev user,id={name}"
            print(f"Network '{name}' leads nowhere; to connect it, add {hint}", file=sys.stderr)
        if "mon:stdio" in args and sys.stdin.isatty():
            print("Ctrl-A X quits; Ctrl-A C switches to the monitor.", file=sys.stderr)
        elif terminal_free and not machine.has_serial and sys.stdin.isatty():
            args += ["-monitor", "stdio"]
        stdout = sys.stderr if stdout_to_stderr else None
        with programs.start([programs.qemu(), *args], signal.SIGTERM, stdout=stdout) as qemu:
            try:
                qemu.wait()
            except KeyboardInterrupt:
                qemu.terminate()
                qemu.wait()
    if qemu.returncode:
        raise LabError(f"QEMU {programs.describe_exit(qemu.returncode)}")
    return int(info["id"])
