# SPDX-License-Identifier: GPL-2.0-or-later
"""Changing a paused VM through QEMU's gdb stub."""

import re
import socket
from pathlib import Path


class Gdb:
    def __init__(self, path: Path) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(60)
        self._socket.connect(str(path))
        self._received = b""
        # The stub takes single registers only from a client that has asked about them.
        self._ask("qXfer:features:read:target.xml:0,1")
        self._do("Qqemu.PhyMemMode:1")

    def close(self) -> None:
        self._socket.close()

    def _ask(self, command: str) -> str:
        self._socket.sendall(f"${command}#{sum(command.encode()) % 256:02x}".encode())
        # A packet that starts with T only says that the VM has stopped.
        while not (found := re.search(rb"\$(?!T)([^#]*)#..", self._received)):
            if not (more := self._socket.recv(4096)):
                raise ConnectionError("QEMU's gdb stub has gone")
            self._received += more
        self._received = self._received[found.end() :]
        self._socket.sendall(b"+")
        return found[1].decode()

    def _do(self, command: str) -> None:
        if (answer := self._ask(command)) != "OK":
            raise RuntimeError(f"The gdb stub answered {answer!r} to {command!r}")

    def write(self, address: int, data: bytes) -> None:
        """To guest-physical memory."""
        self._do(f"M{address:x},{len(data):x}:{data.hex()}")

    def flip_register(self, number: int, bit: int) -> None:
        """Of the first vCPU: 0 to 15 are the general registers, and 16 is RIP."""
        value = bytearray.fromhex(self._ask(f"p{number:x}"))
        value[bit // 8] ^= 1 << bit % 8
        self._do(f"P{number:x}={value.hex()}")
