# SPDX-License-Identifier: GPL-2.0-or-later
"""A guest's serial port."""

import contextlib
import socket
import threading


class Console:
    """Reads all the time, because a guest stalls when its output is not taken."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._received = bytearray()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        with contextlib.suppress(ConnectionError):
            while data := self._socket.recv(65536):
                self._received += data

    @property
    def connected(self) -> bool:
        return self._reader.is_alive()

    @property
    def position(self) -> int:
        return len(self._received)

    def text(self, since: int = 0) -> str:
        """What the guest has printed, from an earlier `position` on."""
        return self._received[since:].decode(errors="replace").replace("\r", "")

    def send(self, text: str) -> None:
        self._socket.sendall(text.encode())

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._reader.join()
        self._socket.close()
