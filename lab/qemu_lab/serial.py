# SPDX-License-Identifier: GPL-2.0-or-later
"""Talking to a guest's serial port."""

import codecs
import re
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from qemu_lab.errors import add_note
from qemu_lab.progress import printable, without_escapes

T = TypeVar("T")

_TAIL_LINES, _TAIL_BYTES = 20, 8000
_POLL_SECONDS = 0.001, 0.02  # at first, and at most
_READ_SIZE = 1 << 16


class Console:
    """Reads all the time, because a guest stalls when its output is not taken.

    It takes over `connection`.  `check_alive` raises an error if QEMU is gone.  `tidy` takes
    noise out of the text that an error shows.
    """

    def __init__(
        self,
        connection: socket.socket,
        check_alive: Callable[[], None],
        tidy: Callable[[str], str] = str,
    ) -> None:
        self._tidy = tidy
        self._socket = connection
        self._check_alive = check_alive
        self._reading = threading.Lock()
        self._received = bytearray()

        # For wait_for(): how much it has decoded, and the text after its last match
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._decoded = 0
        self._unmatched = ""

        self._reader = threading.Thread(target=self._read, name="console", daemon=True)
        self._reader.start()

    def _read(self) -> None:
        with suppress(ConnectionError):
            # Only a peek, so that no bytes are under way while another thread catches up.
            while self._socket.recv(1, socket.MSG_PEEK):
                self._catch_up()

    def _catch_up(self) -> None:
        """Take all that QEMU has written so far."""
        with self._reading, suppress(OSError):
            while data := self._socket.recv(_READ_SIZE, socket.MSG_DONTWAIT):
                self._received += data

    @property
    def position(self) -> int:
        """How many bytes the guest has printed."""
        return len(self._received)

    def data(self, since: int = 0) -> bytes:
        """What the guest has printed, from an earlier `position` on."""
        self._catch_up()
        return bytes(self._received[since:])

    def text(self, since: int = 0) -> str:
        """The same as text, without carriage returns."""
        return self.data(since).decode(errors="replace").replace("\r", "")

    def describe(self) -> str:
        """Its last lines, for an error message."""
        tail = without_escapes(self.text(max(self.position - _TAIL_BYTES, 0))).replace("\a", "")
        lines = self._tidy(tail).splitlines()[-_TAIL_LINES:]
        if not lines:
            return "The console has shown nothing."
        return "\n".join(["The console last showed:", *(f"  {printable(line)}" for line in lines)])

    def wait_until(
        self, probe: Callable[[], T | None], what: str, timeout: float, began: float | None = None
    ) -> T:
        """Call probe() until it returns something true, and return that."""
        deadline = (began or time.monotonic()) + timeout
        pause, longest = _POLL_SECONDS
        while not (result := probe()):
            try:
                self._check_alive()
            except Exception as error:
                # The guest may have printed it just before it powered off.
                if result := probe():
                    break
                add_note(error, self.describe())
                raise
            if time.monotonic() > deadline:
                raise TimeoutError(f"Waited {timeout} s for {what}. {self.describe()}")
            time.sleep(pause)
            pause = min(pause * 1.1, longest)
        return result

    def wait_for(self, text: str | re.Pattern[str], timeout: float = 60) -> re.Match[str]:
        """Wait for a text or a compiled pattern, in what follows the last match."""
        pattern = re.compile(re.escape(text)) if isinstance(text, str) else text

        def search() -> re.Match[str] | None:
            data = self.data(self._decoded)
            self._decoded += len(data)
            self._unmatched += self._decoder.decode(data).replace("\r", "")
            return pattern.search(self._unmatched)

        shown = text if isinstance(text, str) else text.pattern
        match = self.wait_until(search, repr(shown), timeout)
        self._unmatched = self._unmatched[match.end() :]
        return match

    def skip(self) -> None:
        """Let wait_for() ignore all that the guest has printed so far."""
        self._catch_up()
        self._decoder.reset()
        self._decoded = self.position
        self._unmatched = ""

    def forget(self) -> None:
        """Drop all that the guest has printed so far."""
        self.skip()
        del self._received[: self._decoded]
        self._decoded = 0

    def send(self, text: str | bytes, timeout: float = 60) -> None:
        """Type it.  This waits only if the guest is far behind with its reading."""
        rest = memoryview(text.encode() if isinstance(text, str) else text)

        def sent() -> bool:
            nonlocal rest
            with suppress(BlockingIOError, ConnectionError):
                rest = rest[self._socket.send(rest, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL) :]
            return not rest

        self._check_alive()
        self.wait_until(sent, "the guest to take its input", timeout)

    def close(self) -> None:
        """Hang up.  The text stays."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._reader.join()
        self._socket.close()
