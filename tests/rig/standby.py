# SPDX-License-Identifier: GPL-2.0-or-later
"""A follower in the background, and a slow link to its source."""

import json
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qemu_lab.errors import add_note
from rig import tool
from rig.nginx import Nginx
from rig.paths import QEMU_CP
from rig.place import Place
from rig.reader import COMMITTED
from rig.wait import wait_until

if TYPE_CHECKING:
    from typing_extensions import Self

Status = dict[str, Any]

_PIECE = 64 << 10
_BURST_S = 0.01


def newest_id(store: Path) -> int | None:
    """By its catalog alone, which is cheap enough to ask often."""
    try:
        slots = (store / "catalog").read_bytes()
    except FileNotFoundError:
        return None
    id = slots[::64].rfind(COMMITTED)
    return id if id >= 0 else None


class SlowLink:
    """A relay to nginx that passes `rate` bytes a second, over all connections together.

    nginx's own limit_rate is for each request, and lets a short one through at full speed.
    """

    def __init__(self, nginx: Nginx, rate: float) -> None:
        self.rate = rate
        self.sent = 0
        self._nginx = nginx
        self._lock = threading.Lock()
        self._free_at = 0.0
        self._listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *exception: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def url(self, path: Path) -> str:
        port = self._listener.getsockname()[1]
        return self._nginx.url(path).replace(f":{self._nginx.port}/", f":{port}/", 1)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        address = "127.0.0.1", self._nginx.port
        with client, suppress(OSError), socket.create_connection(address) as server:
            requests = threading.Thread(target=self._pump, args=[client, server], daemon=True)
            requests.start()
            self._pump(server, client, limited=True)
            requests.join()

    def _pump(self, source: socket.socket, to: socket.socket, limited: bool = False) -> None:
        with suppress(OSError):
            to.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(_PIECE):
                if limited:
                    self._take_turn(len(data))
                to.sendall(data)
        with suppress(OSError):
            to.shutdown(socket.SHUT_RDWR)

    def _take_turn(self, size: int) -> None:
        with self._lock:
            now = time.monotonic()
            self._free_at = max(self._free_at, now - _BURST_S) + size / self.rate
            self.sent += size
            wait = self._free_at - now
        if wait > 0:
            time.sleep(wait)


class Follower:
    """qemu-cp copy --follow --json, which is killed at the end of a `with` block."""

    def __init__(self, source: str | Path, dest: Path, *options: tool.Arg) -> None:
        self._log = dest.with_suffix(".log")
        self._log.write_text("")
        argv = [QEMU_CP, "copy", "--follow", "--json", source, dest, *options]
        self._process = Place().spawn([str(arg) for arg in argv], self._log)

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.end(signal.SIGKILL)
        if error:
            add_note(error, f"The follower's last words:\n{self.output[-2000:]}")

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def output(self) -> str:
        """Both stdout and stderr."""
        return self._log.read_text()

    def statuses(self) -> list[Status]:
        return [json.loads(line) for line in self.output.split("\n")[:-1] if line[:1] == "{"]

    def wait_for(self, holds: Callable[[Status], object], timeout: float = 60) -> Status:
        """The first status from now on of which that is true."""
        seen = len(self.statuses())

        def find() -> Status | None:
            running = self._process.poll() is None
            found = next(filter(holds, self.statuses()[seen:]), None)
            assert found or running, "The follower has ended"
            return found

        return wait_until(find, "the follower", timeout)

    def reach(self, id: int, timeout: float = 60) -> Status:
        return self.wait_for(lambda s: s.get("id", -1) >= id and "behind-us" in s, timeout)

    def end(self, by: signal.Signals | None = None) -> int:
        """Wait for its exit status."""
        if by and self._process.poll() is None:
            os.kill(self.pid, by)
        wait_until(lambda: self._process.poll() is not None, "the follower to end", interval=0.005)
        status = self._process.poll()
        assert status is not None
        return status
