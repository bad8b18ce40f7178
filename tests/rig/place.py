# SPDX-License-Identifier: GPL-2.0-or-later
"""Where a QEMU process runs.  This is the host; rig.nested has the other place."""

import socket
import subprocess
from pathlib import Path

from qemu_lab import programs
from qemu_lab.qemu import Process as Process
from rig.paths import escape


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
            return programs.start(
                argv, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )

    def push(self, path: Path) -> None:
        """Let QEMUs here see the host's version of a file or tree in `folder`."""

    def pull(self, path: Path) -> None:
        """Let the host see the version of a file or tree in `folder` that is here."""
