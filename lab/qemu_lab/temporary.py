# SPDX-License-Identifier: GPL-2.0-or-later
"""A temporary store, which goes with its last user, and also if we are killed."""

import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qemu_lab.errors import LabError


class TemporaryStore:
    def __init__(self) -> None:
        folder = Path(tempfile.mkdtemp(prefix="qemu-lab-")).absolute()
        self.path = str(folder / "store")
        self._lock = threading.Lock()
        self._users = 0
        # The read ends when we say so or die.  In its own session, our signals pass it by.
        self._remover = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r line; command -p rm -rf -- "$0"', folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if self._remover.stdin and self._remover.stdin.closed:
                raise LabError(
                    "That checkpoint was in a temporary store, which went with the last VM that "
                    "used it; to keep checkpoints, give their VM a store"
                )
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._remover.communicate(b"\n")
