# SPDX-License-Identifier: GPL-2.0-or-later
"""Reading a topology file."""

import os
import re
import shlex
import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qemu_lab import arch, options
from qemu_lab.errors import LabError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# A group's checkpoint is one manifest, which has to have room for the maps of all members.
MEMBERS_MAX = 24
_LINKS_MAX = 24  # of one VM, for which PCI has slots
_MICROSECONDS = {"us": 1, "µs": 1, "μs": 1, "ms": 1e3, "s": 1e6}
_BITS = {
    prefix + unit: 1000**power
    for power, prefix in enumerate(["", "k", "m", "g"])
    for unit in ("bit", "bit/s", "bps")
}
# The units of each, the most that it may be, and how to write it
_QUANTITIES: dict[str, tuple[dict[str, float], float, str]] = {
    "delay": (_MICROSECONDS, 3600e6, '"20ms", with us, ms or s, up to an hour'),
    "bandwidth": (_BITS, 1e15, '"100Mbit", with bit, kbit, Mbit or Gbit'),
    "loss": ({"": 1, "%": 0.01}, 1, '0.01 or "1%", up to 1'),
}
_STDIO = ("-nographic", "-daemonize")


@dataclass(frozen=True)
class Vm:
    name: str
    arch: str
    args: list[str]
    shell: list[str]  # runs a command line on its host; empty for this one
    address: str | None  # where it may listen for other hosts


@dataclass(frozen=True)
class Link:
    ends: list[str]
    delay_us: int
    bandwidth: int  # bits a second, or 0
    loss: float
    seed: int | None = None
    pcap: Path | None = None

    @property
    def settings(self) -> dict[str, int]:
        """By QEMU's names."""
        ppm = round(self.loss * 1e6)
        return {"delay-us": self.delay_us, "bandwidth": self.bandwidth, "loss-ppm": ppm}


@dataclass(frozen=True)
class Topology:
    folder: Path
    vms: dict[str, Vm]
    links: list[Link]


def _table(value: object, where: str, keys: Collection[str] | None) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{where} must be a table")
    for key in value:
        if keys is not None and key not in keys:
            raise ValueError(f"{where} has an unknown key '{key}'; it takes {', '.join(keys)}")
    return value


def _words(value: object, where: str) -> list[str]:
    if isinstance(value, list) and all(isinstance(word, str) for word in value):
        return value
    if not isinstance(value, str):
        raise ValueError(f"{where} must be a string, or a list of them")
    words = shlex.shlex(value.replace("\\\n", ""), posix=True)
    words.whitespace += "\N{NO-BREAK SPACE}"  # as pasted from a web page
    words.whitespace_split, words.commenters = True, ""
    try:
        return list(words)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from error


def _vm(name: str, value: object) -> Vm:
    where = f"[vm.{name}]"
    table = _table(value, where, ("arch", "args", "shell", "address"))
    if not re.fullmatch(r"[\w-]{1,32}", name, re.ASCII):
        raise ValueError(f"{where}: a name has 1 to 32 letters, digits, '-' and '_'")
    if "args" not in table:
        raise ValueError(f"{where} has no args")
    args = _words(table["args"], f"args of {where}")
    for arg in args:
        if options.has([arg], *_STDIO) or re.match(r"(mon:)?stdio(,|$)", arg):
            raise ValueError(f"{where} cannot have '{arg}'; give its console a file or a socket")
    if not isinstance(address := table.get("address"), str | None):
        raise ValueError(f"address of {where} must be a string")
    try:
        named = arch.choose(table.get("arch"), args, "arch = ")
    except LabError as error:
        raise ValueError(f"{where}: {error}") from error
    return Vm(name, named, args, _words(table.get("shell", []), f"shell of {where}"), address)


def quantity(key: str, value: object, where: str) -> float:
    """A link's delay in microseconds, its bandwidth in bits a second, or its loss as a fraction."""
    units, most, like = _QUANTITIES[key]
    value = f"{value:.9f}" if type(value) is float else value
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(\S*)\s*", str(value))
    # A capital B may mean bytes.
    if found and not found[2].endswith("Bps"):
        scale = units.get(found[2].lower(), 0 if float(found[1]) == 0 else None)
        if scale is not None and float(found[1]) * scale <= most:
            return float(found[1]) * scale
    raise ValueError(f"{where} is {value!r}; write it like {like}")


def _link(number: int, value: object, vms: dict[str, Vm], folder: Path) -> Link:
    where = f"link {number}"
    table = _table(value, where, ("ends", *_QUANTITIES, "seed", "pcap"))
    ends = table.get("ends")
    if not isinstance(ends, list) or len(ends) < 2:
        raise ValueError(f'{where} needs two or more ends, as in ends = ["a", "b"]')
    for index, end in enumerate(ends):
        if not isinstance(end, str) or end not in vms:
            raise ValueError(f"{where} has the end {end!r}, but there is no [vm.{end}]")
        if end in ends[:index]:
            raise ValueError(f"{where} has the end '{end}' twice")
        for pair in ((vms[other], vms[end]) for other in ends[:index]):
            if any(vm.shell for vm in pair) and not any(vm.address for vm in pair):
                raise ValueError(f"{where}: give '{pair[0].name}' or '{end}' an address")

    delay, bandwidth, loss = (
        quantity(key, table.get(key, 0), f"{key} of {where}") for key in _QUANTITIES
    )
    seed, pcap = table.get("seed"), table.get("pcap")
    if seed is not None and not re.fullmatch(r"\s*[0-9]{1,20}\s*", str(seed)):
        raise ValueError(f"seed of {where} is {seed!r}; write a whole number, like 1")
    if pcap is not None and not (isinstance(pcap, str) and pcap and min(pcap) >= " "):
        raise ValueError(f'pcap of {where} is {pcap!r}; write a file\'s name, like "link.pcap"')
    return Link(
        *(ends, round(delay), round(bandwidth), loss),
        seed=None if seed is None else int(seed),
        pcap=folder / pcap if pcap else None,
    )


def _topology(document: dict[str, Any], folder: Path) -> Topology:
    _table(document, "the file", ("vm", "link"))
    tables = _table(document.get("vm", {}), "vm", None)
    if not 1 <= len(tables) <= MEMBERS_MAX:
        raise ValueError(f"a group has 1 to {MEMBERS_MAX} [vm.NAME] tables, not {len(tables)}")
    vms = {name: _vm(name, table) for name, table in tables.items()}
    if not isinstance(listed := document.get("link", []), list):
        raise ValueError("write each link as [[link]], with two brackets")
    links = [_link(number, table, vms, folder) for number, table in enumerate(listed, 1)]
    pcaps = [os.path.realpath(link.pcap) for link in links if link.pcap]
    if twice := [path for path in pcaps if pcaps.count(path) > 1]:
        raise ValueError(f"two links have the pcap '{twice[0]}'; give each its own")
    for name in vms:
        if sum(name in link.ends for link in links) > _LINKS_MAX:
            raise ValueError(f"'{name}' has more than {_LINKS_MAX} links")
    return Topology(folder, vms, links)


def read(path: Path) -> Topology:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return _topology(document, path.absolute().parent)
    except UnicodeDecodeError as error:
        raise LabError(f"'{path}' is not UTF-8 text; save it as that") from error
    except ValueError as error:
        raise LabError(f"'{path}': {error}") from error
