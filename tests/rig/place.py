# SPDX-License-Identifier: GPL-2.0-or-later
"""Where a QEMU process runs.  This is the host; rig.nested has the other place."""

import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

from rig.paths import escape

# The parent-death signal follows the thread that forked, so that thread has
# to last as long as the interpreter.
_forker = ThreadPoolExecutor(max_workers=1)


class Process(Protocol):
    pid: int

    def poll(self) -> int | None: ...

    def kill(self) -> None: ...


class Place:
    """`folder` is the working directory of the QEMUs started here."""

    # Where VMs keep their private files; None is the usual temporary folder.
    exchange: Path | None = None

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder

    def listen(self, path: Path) -> tuple[socket.socket, str]:
        """Return a listening socket and the -chardev options that connect to it."""
        return socket.create_server(str(path), family=socket.AF_UNIX), f"path={escape(path)}"

    def spawn(self, argv: list[str], log: Path) -> Process:
        with log.open("ab") as output:
            return _forker.submit(
                lambda: subprocess.Popen(
                    ["setpriv", "--pdeathsig", "KILL", *argv],
                    cwd=self.folder,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                )
            ).result()

    def push(self, path: Path) -> None:
        """Let QEMUs here see the host's version of a file or tree in `folder`."""

    def pull(self, path: Path) -> None:
        """Let the host see the version of a file or tree in `folder` that is here."""
