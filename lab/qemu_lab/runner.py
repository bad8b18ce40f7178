# SPDX-License-Identifier: GPL-2.0-or-later
"""Where jobs run."""

import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from qemu_lab import files, programs
from qemu_lab.job import LOG

# The current folder stays off the module path, as with the -P that Python 3.10 lacks.
_PROGRAM = "import sys; sys.path = [*filter(None, sys.path)]; import qemu_lab.worker as w; w.main()"
WORKER = (sys.executable, "-c", _PROGRAM)
POLL_SECONDS = 0.2
_DISMISS_SECONDS = 5


class Runner(Protocol):
    """A job is known by its folder."""

    def room(self) -> int:
        """How many jobs it would take now."""

    def submit(self, folders: list[Path]) -> bool:
        """After False, delete the folders and retry with new ones: the jobs may start even so."""

    def wait(self) -> dict[Path, str]:
        """Wait a little.  Returns the jobs that have ended since, and how."""

    def waiting(self, folder: Path) -> bool:
        """Is the job queued or suspended, as far as we know?  Then its timeout does not run."""
        return False

    def refresh(self) -> None:
        """Bring waiting() up to date."""
        return

    def cancel(self, folder: Path) -> None:
        """Ends the job.  wait() will not return it."""

    def close(self) -> None:
        """Cancel all."""


class _Worker:
    """A process that does one job, and more if it says over the socket that it would."""

    def __init__(self, folder: Path) -> None:
        self.socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, open(folder / LOG, "w", opener=files.private) as log:
            self._process = programs.start(
                [*WORKER, folder, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def takes(self, folder: Path) -> bool:
        (folder / LOG).touch(0o600)
        with suppress(ConnectionError):
            return bool(self.socket.send(os.fsencode(folder)))
        return False

    def stays(self) -> bool:
        """Waits for its job to end.  The socket is closed only by its exit."""
        with suppress(ConnectionError):
            return bool(self.socket.recv(1))
        return False

    def dismiss(self) -> None:
        """An idle one ends its QEMU before it exits."""
        self.socket.shutdown(socket.SHUT_WR)
        self.socket.settimeout(_DISMISS_SECONDS)
        with suppress(TimeoutError):
            self.stays()

    def reap(self) -> int:
        # Kill its process group before wait(), after which the id could be reused.
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self.socket.close()
        return self._process.wait()


class Local(Runner):
    def __init__(self, jobs: int) -> None:
        self._capacity = jobs
        self._running: dict[Path, _Worker] = {}
        self._idle: list[_Worker] = []

    def room(self) -> int:
        return self._capacity - len(self._running)

    def _start(self, folder: Path) -> _Worker:
        while self._idle:
            if (worker := self._idle.pop()).takes(folder):
                return worker
            worker.reap()
        return _Worker(folder)

    def submit(self, folders: list[Path]) -> bool:
        for folder in folders:
            self._running[folder] = self._start(folder)
        return True

    def _ended(self, folder: Path) -> str:
        worker = self._running.pop(folder)
        if not worker.stays():
            return programs.describe_exit(worker.reap())
        self._idle.append(worker)
        return "ended"

    def wait(self) -> dict[Path, str]:
        poll = select.poll()
        folders = {worker.socket.fileno(): folder for folder, worker in self._running.items()}
        for fd in folders:
            poll.register(fd, select.POLLIN)
        return {folders[fd]: self._ended(folders[fd]) for fd, _ in poll.poll(POLL_SECONDS * 1000)}

    def cancel(self, folder: Path) -> None:
        self._running.pop(folder).reap()

    def close(self) -> None:
        for folder in list(self._running):
            self.cancel(folder)
        while self._idle:
            self._idle[-1].dismiss()
            self._idle.pop().reap()
