# SPDX-License-Identifier: GPL-2.0-or-later
"""VMs that share the RAM of a checkpoint."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from rig.paths import escape
from rig.vm import VM


def clone_args(store: Path | str, id: int = 0) -> list[str]:
    return ["-load-cp", f"store={escape(store)},id={id},share-ram=on,disks=scratch"]


def templates(pid: int) -> list[Path]:
    """The descriptors of those that the process has open."""
    found = []
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if os.readlink(fd).startswith("/memfd:cp-template"):
                found.append(fd)
    return found


def template(vm: VM) -> os.stat_result:
    (only,) = templates(vm.pid)
    return only.stat()


def _kib(path: str, key: str) -> int:
    found = re.search(rf"^{key}:\s*(\d+) kB", Path(path).read_text(), re.MULTILINE)
    assert found
    return int(found[1])


def mappings(vm: VM) -> list[str]:
    """The entries of its smaps."""
    text = Path(f"/proc/{vm.pid}/smaps").read_text()
    return re.split(r"^(?=[0-9a-f]+-)", text, flags=re.MULTILINE)[1:]


def private_mib(entries: Iterable[str]) -> float:
    return sum(map(int, re.findall(r"^Anonymous: +(\d+)", "".join(entries), re.MULTILINE))) / 1024


def written_mib(vm: VM) -> float:
    """Only a clone's RAM is both kept from children and denied huge pages."""
    return private_mib(each for each in mappings(vm) if re.search("VmFlags:.* dc .* nh ", each))


def footprint_mib(vms: Iterable[VM]) -> float:
    """What they take together, with page tables and with shared pages that none has touched."""
    kib = 0
    files: dict[int, int] = {}
    for vm in vms:
        sums = f"/proc/{vm.pid}/smaps_rollup"
        kib += _kib(sums, "Pss") - _kib(sums, "Pss_Shmem") + _kib(f"/proc/{vm.pid}/status", "VmPTE")
        files |= {each.st_ino: each.st_blocks // 2 for each in map(Path.stat, templates(vm.pid))}
    return (kib + sum(files.values())) / 1024
