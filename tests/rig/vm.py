# SPDX-License-Identifier: GPL-2.0-or-later
"""A headless QEMU with QMP and a serial console."""

import hashlib
import os
import re
import select
import socket
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, Self

from rig.console import Console
from rig.gdb import Gdb
from rig.paths import QEMU
from rig.place import Place
from rig.qmp import Event, Monitor
from rig.wait import wait_until

_PIECE = 8 << 20  # containers have a small /dev/shm


class QemuDied(Exception):
    """QEMU is gone.  A negative status is the signal that ended it."""

    def __init__(self, status: int, stderr: str) -> None:
        super().__init__(f"QEMU exited with status {status}:\n{stderr}")
        self.status = status
        self.stderr = stderr


class VM:
    """Starts QEMU at once, and kills it on close() or at the end of a `with` block.

    `wrapper` is a command that execs QEMU, such as prlimit or taskset.  `program` takes
    QEMU's arguments in its place.
    """

    def __init__(
        self,
        args: Iterable[str | Path],
        *,
        place: Place | None = None,
        wrapper: Iterable[str] = (),
        program: Iterable[str | Path] = (QEMU,),
    ) -> None:
        place = place or Place()
        self._second: Monitor | None = None
        with ExitStack() as self._cleanup:
            # Not the test's folder, whose path may be too long for a socket.
            private = tempfile.TemporaryDirectory(prefix="vm-", dir=place.exchange)
            self._private = Path(self._cleanup.enter_context(private))
            # A file in memory is several times faster, where QEMU can reach one.
            self._scratch = self._private if place.exchange else Path("/dev/shm")
            self._log_path = self._private / "stderr"
            self._log_path.touch()
            self._final_stderr: str | None = None
            self._cleanup.callback(self._keep_stderr)

            argv = [*wrapper, *map(str, program), "-display", "none"]
            listeners = []
            for name in ("rig-qmp", "rig-qmp2", "rig-console"):
                listener, address = place.listen(self._private / name)
                listeners.append(self._cleanup.enter_context(listener))
                argv += ["-chardev", f"socket,id={name},{address}"]
            argv += ["-mon", "rig-qmp,mode=control", "-mon", "rig-qmp2,mode=control"]
            argv += ["-serial", "chardev:rig-console", *map(str, args)]

            self._process = place.spawn(argv, self._log_path)
            self._cleanup.callback(self.kill)
            first, self._spare, serial = map(self._accept, listeners)
            self.console = Console(serial)
            self._cleanup.callback(self.console.close)
            self.monitor = self._connect(first)
            # QEMU answers only once the machine is complete, so a bad device
            # or a failed load is reported here and not by some later command.
            self.qmp("query-status")
            cleanup = self._cleanup.pop_all()
        self._cleanup = cleanup

    def _keep_stderr(self) -> None:
        self._final_stderr = self.stderr

    def _accept(self, listener: socket.socket) -> socket.socket:
        def connecting() -> bool:
            self.check_alive()
            return bool(select.select([listener], [], [], 0.02)[0])

        wait_until(connecting, "QEMU to start", interval=0)
        return self._cleanup.enter_context(listener.accept()[0])

    def _connect(self, connection: socket.socket) -> Monitor:
        monitor = Monitor(connection, lambda: QemuDied(self.wait(), self.stderr))
        self._cleanup.callback(monitor.close)
        return monitor

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close()
        if error and self.stderr and not isinstance(error, QemuDied):
            error.add_note(f"QEMU's stderr:\n{self.stderr}")

    def close(self) -> None:
        self._cleanup.close()

    @property
    def pid(self) -> int:
        return self._process.pid

    def memory_mib(self, key: str = "RssAnon") -> float:
        """A line of /proc/PID/status, for a VM on the host."""
        found = re.search(rf"{key}:\s*(\d+) kB", Path(f"/proc/{self.pid}/status").read_text())
        assert found
        return int(found[1]) / 1024

    def bytes_read(self) -> int:
        """From files and sockets, so far."""
        return int(Path(f"/proc/{self.pid}/io").read_text().split()[1])

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.pid}/fd"))

    @property
    def stderr(self) -> str:
        """All that QEMU has printed, on stdout too."""
        if self._final_stderr is not None:
            return self._final_stderr
        return self._log_path.read_text(errors="replace")

    def check_alive(self) -> None:
        if (status := self._process.poll()) is not None:
            raise QemuDied(status, self.stderr)

    def wait(self, timeout: float = 60) -> int:
        """Wait for QEMU to exit, and return its status."""
        wait_until(lambda: self._process.poll() is not None, "QEMU to exit", timeout, 0.005)
        status = self._process.poll()
        assert status is not None
        return status

    def kill(self) -> None:
        self._process.kill()
        self.wait()

    def quit(self) -> None:
        """End QEMU in the orderly way, and check that it succeeds."""
        self.check_alive()
        # QEMU may exit before it has answered.
        with suppress(QemuDied):
            self.qmp("quit")
        if status := self.wait():
            raise QemuDied(status, self.stderr)

    def qmp(self, command: str, /, **args: Any) -> Any:
        return self.monitor.qmp(command, **args)

    def hmp(self, line: str) -> str:
        return self.monitor.hmp(line)

    def events(self, name: str | None = None) -> list[Event]:
        return self.monitor.events(name)

    def wait_event(self, name: str, timeout: float = 60, **data: Any) -> Event:
        return self.monitor.wait_event(name, timeout, **data)

    def second_monitor(self) -> Monitor:
        """Another QMP connection, which gets events from the first call on."""
        self._second = self._second or self._connect(self._spare)
        return self._second

    def save_memory(self, address: int, size: int, path: Path) -> None:
        """Write guest-physical memory to a file in the VM's place."""
        self.qmp("pmemsave", val=address, size=size, filename=str(path))

    def read_memory(self, address: int, size: int) -> bytes:
        with tempfile.NamedTemporaryFile(dir=self._scratch) as file:
            self.save_memory(address, size, Path(file.name))
            return file.read()

    def write_memory(self, address: int, data: bytes) -> None:
        """To guest-physical memory of a paused VM on the host, as gdb would."""
        with closing(self.debugger()) as gdb:
            gdb.write(address, data)

    def debugger(self) -> Gdb:
        path = self._private / "gdb"
        if not path.exists():
            self.hmp(f"gdbserver unix:{path},server=on,wait=off")
        return Gdb(path)

    def memory_digest(self, address: int, size: int) -> str:
        """The SHA-256 of guest-physical memory, for comparing large ranges."""
        digest = hashlib.sha256()
        with tempfile.NamedTemporaryFile(dir=self._scratch) as file:
            for at in range(0, size, _PIECE):
                self.save_memory(address + at, min(_PIECE, size - at), Path(file.name))
                digest.update(Path(file.name).read_bytes())
        return digest.hexdigest()
