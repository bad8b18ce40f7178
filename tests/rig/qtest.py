# SPDX-License-Identifier: GPL-2.0-or-later
"""QEMU's qtest socket: the only way to write to a guest's addresses while it runs."""

import socket
from pathlib import Path

from rig.paths import escape


def qtest_args(path: Path) -> list[str]:
    return ["-qtest", f"unix:{escape(path)},server=on,wait=off", "-qtest-log", "none"]


class Qtest:
    def __init__(self, path: Path) -> None:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(60)
            connection.connect(str(path))
            self._file = connection.makefile("rw")

    def close(self) -> None:
        self._file.close()

    def ask(self, line: str) -> str:
        """What follows OK in the answer."""
        print(line, file=self._file, flush=True)
        answer = self._file.readline()
        assert answer.startswith("OK"), f"{line}: {answer or 'closed'}"
        return answer[2:].strip()
