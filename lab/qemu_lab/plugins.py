# SPDX-License-Identifier: GPL-2.0-or-later
"""The plugins that the user names."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from qemu_lab import programs
from qemu_lab.errors import LabError, UsageError
from qemu_lab.options import escape

OURS = ("insn", "cache", "bbv", "champsim", "reuse")
_CONTRIB = "contrib/"
_UNFIT = {
    "ips": "it takes over the guest's clock, which has to follow the recording",
    "stoptrigger": "it ends QEMU in the middle of an interval; use --to or --slice",
}


@dataclass(frozen=True)
class Plugin:
    name: str  # one of OURS, contrib/NAME for one of QEMU's, or else its absolute path
    args: str  # as QEMU takes them

    @property
    def path(self) -> Path:
        if self.name.startswith(_CONTRIB):
            return programs.plugin(f"{_CONTRIB}lib{self.name.removeprefix(_CONTRIB)}")
        return programs.plugin(self.name) if self.name in OURS else Path(self.name)

    @property
    def text(self) -> str:
        return ",".join(filter(None, [self.name, self.args]))

    @property
    def option(self) -> str:
        return f"file={escape(self.path)}" + (f",{self.args}" if self.args else "")

    @property
    def identity(self) -> list[str]:
        """What must be unchanged for earlier results to be reused, including its code."""
        return [self.name, self.args, hashlib.sha256(self.path.read_bytes()).hexdigest()]


def _contrib() -> list[str]:
    files = programs.plugin("insn").with_name("contrib").glob("lib*.so")
    return sorted({file.stem.removeprefix("lib") for file in files} - _UNFIT.keys())


def _parse(text: str) -> Plugin:
    words = text.split(",")
    if words[0] in OURS:
        return Plugin(words[0], ",".join(words[1:]))
    # A path may have commas too.
    for count in range(len(words), 0, -1):
        if os.path.isfile(path := ",".join(words[:count])):
            return Plugin(os.path.abspath(path), ",".join(words[count:]))
    if (name := words[0].removeprefix(_CONTRIB)) in _UNFIT:
        raise LabError(f"Plugin '{name}' cannot run in a simulation: {_UNFIT[name]}")
    if name in _contrib():
        return Plugin(_CONTRIB + name, ",".join(words[1:]))
    theirs = ", ".join(_CONTRIB * (name in OURS) + name for name in _contrib())
    raise LabError(
        f"Plugin '{words[0]}' is no file, none of ours ({', '.join(OURS)}), and none of QEMU's "
        f"({theirs})"
    )


def _geometry(args: str) -> str:
    """The plugin wants a name first.  By default that is made of the options."""
    words = args.split(",") if args else []
    names = [word for word in words if word.startswith("name=")]
    rest = [word for word in words if word not in names]
    if len(names) > 1:
        return args
    return ",".join([*(names or [f"name={'+'.join(rest) or 'default'}"]), *rest])


def parse(texts: list[str]) -> list[Plugin]:
    """Each `cache` is a geometry of one plugin."""
    plugins = [_parse(text) for text in texts]
    caches = [plugin.args for plugin in plugins if plugin.name == "cache"]
    if len(caches) > 1 or (caches and "name=" in caches[0]):
        plugins = [plugin for plugin in plugins if plugin.name != "cache"]
        plugins.append(Plugin("cache", ",".join(map(_geometry, caches))))
    names = [plugin.name for plugin in plugins]
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"Plugin '{name}' is given twice; a process can load it only once")
    return plugins
