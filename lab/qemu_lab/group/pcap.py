# SPDX-License-Identifier: GPL-2.0-or-later
"""A link's capture file.

Each end writes the frames that it sends.  Those on this host append to the file itself.  Appends
from several hosts would overwrite each other, so an end on another host has a part of its own,
which is merged in when the group ends.
"""

import heapq
import os
import secrets
import shlex
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import IO

from qemu_lab import files, programs
from qemu_lab.errors import LabError
from qemu_lab.group.topology import Vm

# As checkpoint/group/link-pcap.c has them
_HEADER = struct.pack("<IHHIIII", 0xA1B2C3D4, 2, 4, 0, 0, 262144, 1)
_RECORD = struct.Struct("<IIII")  # seconds, microseconds, and the size twice


def _create(wanted: Path) -> Path:
    """Leaves a file that exists alone, and takes the first free name of NAME.1.pcap and so on."""
    path, numbers = wanted, count(1)
    while True:
        with suppress(FileExistsError), open(path, "xb", opener=files.private) as file:
            file.write(_HEADER)
            return path
        path = wanted.with_name(f"{wanted.stem}.{next(numbers)}{wanted.suffix}")


def _records(file: IO[bytes]) -> Iterator[tuple[int, int, bytes]]:
    """With their times.  A last one that a kill has cut short is left out."""
    file.seek(len(_HEADER))
    while len(head := file.read(_RECORD.size)) == _RECORD.size:
        seconds, microseconds, size, _ = _RECORD.unpack(head)
        if len(frame := file.read(size)) == size:
            yield seconds, microseconds, head + frame


class Pcap:
    def __init__(self, wanted: Path, ends: list[Vm]) -> None:
        if wanted.is_dir():
            raise LabError(f"The pcap '{wanted}' is a folder; name a file")
        self.path = _create(wanted)
        self._remote = [vm for vm in ends if vm.shell]
        # No part that an earlier run has left on a host may be taken for ours.
        self._token = secrets.token_hex(4)

    def file_of(self, vm: Vm) -> Path:
        return Path(f"{self.path}.{vm.name}-{self._token}") if vm.shell else self.path

    def _on_host(self, vm: Vm, *argv: str, stdout: IO[bytes] | int = subprocess.DEVNULL) -> int:
        """Runs a program on the part of `vm`."""
        line = f"exec {shlex.join([*argv, str(self.file_of(vm))])}"
        return subprocess.run(
            [*vm.shell, line], stdin=subprocess.DEVNULL, stdout=stdout, start_new_session=True
        ).returncode

    def _fetch(self, vm: Vm, part: IO[bytes]) -> None:
        if status := self._on_host(vm, "cat", stdout=part):
            raise LabError(f"the shell of '{vm.name}' {programs.describe_exit(status)}")
        part.seek(0)
        if part.read(len(_HEADER)) != _HEADER:
            raise LabError(f"the shell of '{vm.name}' has sent something else")

    def _merge(self, parts: list[IO[bytes]]) -> None:
        fd, draft = tempfile.mkstemp(dir=self.path.parent, prefix=f".{self.path.name}.")
        try:
            with open(fd, "wb") as merged, self.path.open("rb") as ours:
                merged.write(_HEADER)
                records = heapq.merge(*map(_records, [ours, *parts]), key=lambda each: each[:2])
                merged.writelines(record for _, _, record in records)
                merged.flush()
                os.fsync(fd)
            os.replace(draft, self.path)
        finally:
            Path(draft).unlink(missing_ok=True)

    def collect(self) -> None:
        """Once the VMs have ended.  A part stays on its host unless its frames are in the file."""
        parts: dict[str, IO[bytes]] = {}
        causes = []
        try:
            with ExitStack() as stack:
                for vm in self._remote:
                    part = stack.enter_context(tempfile.TemporaryFile(dir=self.path.parent))
                    try:
                        self._fetch(vm, part)
                        parts[vm.name] = part
                    except LabError as error:
                        causes.append(str(error))
                if parts:
                    self._merge(list(parts.values()))
        except OSError as error:
            parts.clear()
            causes.append(str(error))
        left = [f"'{self.file_of(vm)}'" for vm in self._remote if vm.name not in parts]
        self._remove([vm for vm in self._remote if vm.name in parts])
        if left:
            raise LabError(
                f"'{self.path}' lacks the frames in {', '.join(left)} on other hosts: "
                + "; ".join(causes)
            )

    def _remove(self, remote: list[Vm]) -> None:
        for vm in remote:
            with suppress(OSError):
                self._on_host(vm, "rm", "-f")

    def discard(self) -> None:
        """If the group could not start."""
        self.path.unlink(missing_ok=True)
        self._remove(self._remote)
