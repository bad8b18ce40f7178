# SPDX-License-Identifier: GPL-2.0-or-later
"""Where jobs run."""

import os
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from qemu_lab import files, programs
from qemu_lab.job import LOG

# -P keeps the current folder off the module path.
WORKER = (sys.executable, "-P", "-m", "qemu_lab.worker")
POLL_SECONDS = 0.2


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


class Local(Runner):
    def __init__(self, jobs: int) -> None:
        self._capacity = jobs
        self._running: dict[Path, tuple[subprocess.Popen[bytes], int]] = {}

    def room(self) -> int:
        return self._capacity - len(self._running)

    def submit(self, folders: list[Path]) -> bool:
        for folder in folders:
            with open(folder / LOG, "w", opener=files.private) as log:
                process = programs.start(
                    [*WORKER, folder],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            self._running[folder] = process, os.pidfd_open(process.pid)
        return True

    def _reap(self, folder: Path) -> int:
        process, pidfd = self._running.pop(folder)
        # Kill its process group before wait(), after which the id could be reused.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        os.close(pidfd)
        return process.wait()

    def wait(self) -> dict[Path, str]:
        poll = select.poll()
        folders = {pidfd: folder for folder, (_, pidfd) in self._running.items()}
        for pidfd in folders:
            poll.register(pidfd, select.POLLIN)
        ended = [folders[pidfd] for pidfd, _ in poll.poll(POLL_SECONDS * 1000)]
        return {folder: programs.describe_exit(self._reap(folder)) for folder in ended}

    def cancel(self, folder: Path) -> None:
        self._reap(folder)

    def close(self) -> None:
        for folder in list(self._running):
            self._reap(folder)
