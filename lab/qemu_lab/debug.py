# SPDX-License-Identifier: GPL-2.0-or-later
"""qemu-lab replay: an exact recording under gdb."""

import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from qemu_lab import options, reopen, store
from qemu_lab.errors import LabError, UsageError
from qemu_lab.machine import Machine
from qemu_lab.qemu import Qemu

_WHY_NOT = (
    "only a store that was recorded with --exact can be replayed, and only between checkpoints "
    "that no prune has parted"
)


def choose(where: str, checkpoint: str | None, at_end: bool) -> tuple[int, int]:
    """The checkpoint to begin at, and the last of the newest recording that passes it."""
    if checkpoint is not None and at_end:
        raise UsageError("Give a checkpoint or --end, not both")
    known = store.require_checkpoints(where)
    parents = {c.id: c.parent for c in known.values() if c.exact and c.parent in known}
    if checkpoint is None:
        if not parents:
            raise LabError(f"'{store.shown(where)}' has no replay log: {_WHY_NOT}")
        start = last = max(parents)
        while not at_end and (parent := parents.get(start)) is not None and parent < start:
            start = parent
        return start, last
    start = store.info(where, checkpoint)["id"]
    reached = {start}
    for child, parent in parents.items():
        if parent in reached:
            reached.add(child)
    if len(reached) == 1 and start not in parents:
        raise LabError(f"No replay log leads to or from checkpoint {start}: {_WHY_NOT}")
    return start, max(reached)


def _listen(qemu: Qemu, port: int) -> None:
    """Not with -gdb, or a quick gdb could come before the replay has begun."""
    address = {"type": "inet", "data": {"host": "127.0.0.1", "port": str(port)}}
    socket = {"addr": address, "server": True, "wait": False, "nodelay": True}
    qemu.command(
        "chardev-add", {"id": "qemu-lab-gdb", "backend": {"type": "socket", "data": socket}}
    )
    qemu.hmp("gdbserver chardev:qemu-lab-gdb")


def serve(
    where: str,
    start: int,
    last: int,
    user_args: Sequence[str],
    gdb_port: int,
    backing_dir: str | None,
    stdout_to_stderr: bool,
) -> None:
    """Returns once QEMU has ended."""
    description = store.info(where, start)["machine"]
    with tempfile.TemporaryDirectory(prefix="qemu-lab-") as scratch:
        machine = Machine(description, Path(scratch), user_args, not backing_dir)
        args = ["-accel", "tcg", "-S", "-icount", f"shift={machine.icount_shift},rr=replay"]
        args += options.load_cp(where, start, backing_dir, "scratch")
        args += reopen.on_terminal(machine, user_args)
        stdout = sys.stderr if stdout_to_stderr else None
        qemu = Qemu(machine.arch, args, stdout=stdout, orphaned=signal.SIGTERM)
        try:
            qemu.command("replay-cp", {"last": last})
            _listen(qemu, gdb_port)
            print(qemu.hmp("info cp-position").strip(), file=sys.stderr)
            reopen.invite_gdb(gdb_port)
            # Its events would pile up.
            qemu.monitor.close()
            reopen.wait_for(qemu.process)
        finally:
            # That gives the terminal back as it was.
            qemu.process.terminate()
            qemu.process.wait()
            qemu.close()
