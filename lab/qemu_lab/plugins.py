# SPDX-License-Identifier: GPL-2.0-or-later
"""The plugins that the user names."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from qemu_lab import programs
from qemu_lab.errors import LabError, UsageError
from qemu_lab.options import escape

OURS = ("insn", "cache", "bbv", "champsim")


@dataclass(frozen=True)
class Plugin:
    name: str  # one of OURS, or else its absolute path
    args: str  # as QEMU takes them

    @property
    def path(self) -> Path:
        return programs.plugin(self.name) if self.name in OURS else Path(self.name)

    @property
    def option(self) -> str:
        return f"file={escape(self.path)}" + (f",{self.args}" if self.args else "")

    @property
    def identity(self) -> list[str]:
        """What must be unchanged for earlier results to be reused, including its code."""
        return [self.name, self.args, hashlib.sha256(self.path.read_bytes()).hexdigest()]


def _parse(text: str) -> Plugin:
    words = text.split(",")
    if words[0] in OURS:
        return Plugin(words[0], ",".join(words[1:]))
    # A path may have commas too.
    for count in range(len(words), 0, -1):
        if os.path.isfile(path := ",".join(words[:count])):
            return Plugin(os.path.abspath(path), ",".join(words[count:]))
    raise LabError(f"Plugin '{words[0]}' is no file, and none of ours: {', '.join(OURS)}")


def parse(texts: list[str]) -> list[Plugin]:
    plugins = [_parse(text) for text in texts]
    names = [plugin.name for plugin in plugins]
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"Plugin '{name}' is given twice; a process can load it only once")
    return plugins
