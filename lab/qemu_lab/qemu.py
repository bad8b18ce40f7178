# SPDX-License-Identifier: GPL-2.0-or-later
"""A QEMU process and its QMP connection."""

import logging
import signal
import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from qemu.qmp import ExecuteError, QMPError
from qemu.qmp.legacy import QEMUMonitorProtocol

from qemu_lab import programs
from qemu_lab.errors import LabError

_LOG_LINES = 5
_EXIT_SECONDS = 10  # for QEMU to end in, once the connection is lost

# Silence the library, which logs each lost connection.  We report how QEMU ended instead.
logging.getLogger("qemu.qmp").addHandler(logging.NullHandler())


def without_none(arguments: dict[str, object] | None) -> dict[str, object]:
    return {key: value for key, value in (arguments or {}).items() if value is not None}


class QemuGone(LabError):
    pass


class Qemu:
    """With a `log`, QEMU's output goes there, and its last lines into our error messages.

    If we die, QEMU gets the signal `orphaned`.  It takes over `fds`.
    """

    def __init__(
        self,
        args: Sequence[str],
        *,
        cwd: Path | None = None,
        log: Path | None = None,
        stdout: IO[str] | None = None,
        orphaned: signal.Signals = signal.SIGKILL,
        fds: Sequence[socket.socket] = (),
    ) -> None:
        self._log = log
        ours, theirs = socket.socketpair()
        monitor = ["-chardev", f"socket,id=qemu-lab,fd={theirs.fileno()}"]
        monitor += ["-mon", "qemu-lab,mode=control"]
        with theirs, open(log or "/dev/null", "w") as output:
            self.process = programs.start(
                [programs.qemu(), *monitor, *args],
                orphaned,
                cwd=cwd,
                stdin=subprocess.DEVNULL if log else None,
                stdout=output if log else stdout,
                stderr=output if log else None,
                pass_fds=[each.fileno() for each in (theirs, *fds)],
            )
        for each in fds:
            each.close()
        self._qmp = QEMUMonitorProtocol(ours)
        with self._talking():
            self._qmp.connect()

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except ExecuteError as error:
            raise LabError(str(error)) from error
        except (QMPError, EOFError, ConnectionError) as error:
            raise self._gone() from error

    def _gone(self) -> QemuGone:
        try:
            message = f"QEMU {programs.describe_exit(self.process.wait(_EXIT_SECONDS))}"
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
            message = "QEMU ran on after its QMP connection was lost, so it was killed"
        if self._log:
            lines = self._log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
            message += "".join(f"\n{line}" for line in lines if ": info: " not in line)
        return QemuGone(message)

    def command(self, name: str, arguments: dict[str, object] | None = None) -> Any:
        with self._talking():
            return self._qmp.cmd(name, **without_none(arguments))

    def event(self, timeout: float) -> dict[str, Any] | None:
        """The next event; None if none comes in time, or if QEMU is gone."""
        with suppress(TimeoutError):
            event = self._qmp.pull_event(wait=max(timeout, 1e-3))
            return dict(event) if event else None
        return None

    def quit(self) -> None:
        """End it in the orderly way, in which plugins write their results."""
        with suppress(QemuGone):
            self.command("quit")
        if self.process.wait():
            raise self._gone()

    def hang_up(self) -> None:
        """Close the connection, and let QEMU run on."""
        with suppress(QMPError, EOFError, ConnectionError):
            self._qmp.close()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.hang_up()
