# SPDX-License-Identifier: GPL-2.0-or-later
"""Reading along in the log of a guest's console."""

import re
from pathlib import Path

from qemu_lab.progress import printable, without_escapes

# What Linux and its shells say when a program or the kernel dies
_ALARM = re.compile(
    r"Illegal instruction|Segmentation fault|Bus error|segfault at |traps: |Kernel panic"
    r"|Out of memory: "
)
_LINE_MAX = 200
_READ_MAX = 1 << 20


class Console:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.last = ""  # line
        self._position = path.stat().st_size
        self._rest = b""

    def alarms(self) -> list[str]:
        """Reads on, and returns the new lines that tell of a crash."""
        if not self.path.is_file():
            return []
        with self.path.open("rb") as file:
            file.seek(self._position)
            data = file.read(_READ_MAX)
        self._position += len(data)
        *whole, rest = (self._rest + data).split(b"\n")
        self._rest = rest[-_LINE_MAX:]
        lines = [without_escapes(line.decode(errors="replace")).strip() for line in whole]
        if last := next(filter(None, reversed(lines)), None):
            self.last = printable(last[:_LINE_MAX])
        return [printable(line[:_LINE_MAX]) for line in lines if _ALARM.search(line)]
