# SPDX-License-Identifier: GPL-2.0-or-later
"""Changing a VM through QEMU's gdb stub, which pauses it."""

import re
import socket
from pathlib import Path


def _packet(command: str) -> bytes:
    return f"${command}#{sum(command.encode()) % 256:02x}".encode()


class Gdb:
    def __init__(self, address: Path | tuple[str, int]) -> None:
        if isinstance(address, Path):
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.connect(str(address))
        else:
            self._socket = socket.create_connection(address)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._socket.settimeout(300)
        self._received = b""
        # The stub takes single registers only from a client that has asked about them.
        self._ask("qXfer:features:read:target.xml:0,1")
        # Only this fetches them from KVM.
        self._ask("g")

    def close(self) -> None:
        self._socket.close()

    def _send(self, command: str) -> None:
        self._socket.sendall(_packet(command))

    def _ask(self, command: str, first: bytes = b"(?!T)") -> str:
        """A packet that starts with T only says that the VM has stopped, and is skipped."""
        self._send(command)
        return self._answer(first)

    def _answer(self, first: bytes) -> str:
        while not (found := re.search(rb"\$%s([^#]*)#.." % first, self._received)):
            self._receive()
        self._received = self._received[found.end() :]
        self._socket.sendall(b"+")
        return found[1].decode()

    def _receive(self) -> None:
        if not (more := self._socket.recv(4096)):
            raise ConnectionError("QEMU's gdb stub has gone")
        self._received += more

    def request(self, command: str) -> None:
        if (answer := self._ask(command)) != "OK":
            raise RuntimeError(f"The gdb stub answered {answer!r} to {command!r}")

    def write(self, address: int, data: bytes, physical: bool = True) -> None:
        self.request(f"Qqemu.PhyMemMode:{physical:d}")
        self.request(f"M{address:x},{len(data):x}:{data.hex()}")

    def flip_virtual(self, address: int, bit: int) -> bool:
        """False if nothing is mapped there."""
        self.request("Qqemu.PhyMemMode:0")
        if (old := self._ask(f"m{address:x},1")).startswith("E"):
            return False
        self.write(address, bytes([int(old, 16) ^ 1 << bit]), physical=False)
        return True

    def select(self, thread: int) -> None:
        """Mean that vCPU from now on; the first is 1."""
        self.request(f"Hg{thread:x}")

    def register(self, number: int) -> int:
        """Of the selected vCPU: 0 to 15 are the general registers, and 16 is RIP."""
        return int.from_bytes(bytes.fromhex(self._ask(f"p{number:x}")), "little")

    def set_register(self, number: int, value: int, size: int = 8) -> None:
        self.request(f"P{number:x}={value.to_bytes(size, 'little').hex()}")

    def flip_register(self, number: int, bit: int) -> None:
        self.set_register(number, self.register(number) ^ 1 << bit)

    def set_breakpoint(self, address: int) -> None:
        self.request(f"Z0,{address:x},1")

    def remove_breakpoint(self, address: int) -> None:
        self.request(f"z0,{address:x},1")

    def step(self) -> None:
        self._ask("s", first=b"T")
        self._ask("g")

    def move(self, command: str) -> str:
        """Returns the packet that says why the VM has stopped."""
        return self._ask(command, first=b"(?=T)")

    def interrupt(self, command: str, before: bool = False) -> str:
        """The same, with a Ctrl-C right after the command, or `before` it."""
        packet = _packet(command)
        self._socket.sendall(b"\x03" + packet if before else packet + b"\x03")
        return self._answer(b"(?=T)")

    def watch(self, address: int, size: int, on: bool = True, kind: int = 2) -> None:
        """A `kind` of 2 is for writes, 3 for reads and 4 for both."""
        self.request(f"{'Z' if on else 'z'}{kind},{address:x},{size:x}")

    def resume(self, thread: int | None = None) -> None:
        """All vCPUs, or only one; the first is 1.  Returns once the stub has the command."""
        self._send("vCont;c" + (f":{thread:x}" if thread else ""))
        while b"+" not in self._received:
            self._receive()
