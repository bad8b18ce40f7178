# SPDX-License-Identifier: GPL-2.0-or-later
"""Messages to and from the guest's init; guest/measure/measure.h describes them."""

import os
import select
import socket
import struct
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from qemu_lab.errors import LabError
from qemu_lab.progress import printable

Message = tuple[str, bytes]

FILE, CONTENTS, SYNC = "FC?"
FOLDER, LINK, WORDS, TIME, RUN, INPUT, COLLECT, _BATCH = "DLWTRIGB"
STDOUT, STDERR, EXIT, _ERROR = "12X!"
ENTRY = struct.Struct("<qQ")
SIZE_MAX = 65536
BUFFER_SIZE = 8 << 20
_HEADER = struct.Struct("<II")


class GuestGone(LabError):
    pass


def contents(file: BinaryIO) -> Iterator[Message]:
    while data := file.read(SIZE_MAX):
        yield CONTENTS, data


def _encode(message: Message) -> bytes:
    return _HEADER.pack(ord(message[0]), len(message[1])) + message[1]


class Channel:
    """Nothing here blocks for long, since the guest may be waiting for us, or be dead."""

    def __init__(self) -> None:
        self._socket, self.theirs = socket.socketpair()
        self.buffer = os.memfd_create("qemu-lab")  # which the guest sees too
        os.ftruncate(self.buffer, BUFFER_SIZE)
        self._socket.setblocking(False)
        self._unsent = b""
        self._received = bytearray()

    @property
    def idle(self) -> bool:
        return not self._unsent

    def send(self, kind: str, data: bytes = b"") -> None:
        self._unsent += _encode((kind, data))

    def send_batches(self, messages: Iterable[Message]) -> Iterator[int]:
        """Yields the size of each batch, and must go on only once the guest has taken that."""
        size = 0
        for data in map(_encode, messages):
            if size + len(data) > BUFFER_SIZE:
                self.send(_BATCH, struct.pack("<I", size))
                yield size
                size = 0
            size += os.pwrite(self.buffer, data, size)
        self.send(_BATCH, struct.pack("<I", size))
        yield size

    def _read(self) -> Iterator[Message]:
        if not (data := self._socket.recv(4 * SIZE_MAX)):
            raise ConnectionResetError
        self._received += data
        while len(self._received) >= _HEADER.size:
            kind, size = _HEADER.unpack_from(self._received)
            if size > SIZE_MAX or kind > 0x7F:
                raise LabError("The guest has sent a malformed message")
            if len(self._received) < _HEADER.size + size:
                break
            data = bytes(self._received[_HEADER.size : _HEADER.size + size])
            del self._received[: _HEADER.size + size]
            if chr(kind) == _ERROR:
                raise LabError(f"In the guest, {printable(data.decode(errors='replace'))}")
            yield chr(kind), data

    def exchange(self, timeout: float, also: list[int] | None = None) -> list[Message]:
        """Waits until something can be sent or received, or a descriptor in `also` be read."""
        ours = self._socket.fileno()
        readable, writable, _ = select.select(
            [ours, *(also or [])], [ours] * (not self.idle), [], timeout
        )
        try:
            if writable:
                self._unsent = self._unsent[self._socket.send(self._unsent) :]
            return list(self._read()) if ours in readable else []
        except ConnectionError:
            raise GuestGone("The guest has stopped") from None

    def close(self) -> None:
        """Do this before QEMU is asked to stop: it cannot while a write to us is blocked."""
        self._socket.close()
        self.theirs.close()
        if self.buffer >= 0:
            os.close(self.buffer)
            self.buffer = -1
