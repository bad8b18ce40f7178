# SPDX-License-Identifier: GPL-2.0-or-later
"""A QEMU as qemu_lab has it, but in any place, and with ways to look into it."""

import hashlib
import os
import re
import select
import socket
import tempfile
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from qemu_lab.errors import QemuDied as QemuDied
from qemu_lab.qemu import Instance
from qemu_lab.qmp import Monitor
from qemu_lab.serial import Console
from rig.gdb import Gdb
from rig.paths import QEMU
from rig.place import Place
from rig.wait import wait_until

_PIECE = 8 << 20  # containers have a small /dev/shm


class VM(Instance):
    """Starts QEMU at once, and kills it on close() or at the end of a `with` block.

    `wrapper` is a command that execs QEMU, such as prlimit or taskset.  `program` takes
    QEMU's arguments in its place.
    """

    exit_timeout = 60  # `program` may have work left after QEMU

    def __init__(
        self,
        args: Iterable[str | Path],
        *,
        place: Place | None = None,
        wrapper: Iterable[str] = (),
        program: Iterable[str | Path] = (QEMU,),
    ) -> None:
        super().__init__()
        self._second: Monitor | None = None
        try:
            self._launch([*wrapper, *map(str, program)], list(map(str, args)), place or Place())
        except BaseException:
            self.close()
            raise

    def _launch(self, program: list[str], args: list[str], place: Place) -> None:
        """QEMU connects to us, since it may be elsewhere, or be started by another program."""
        # Not the test's folder, whose path may be too long for a socket.
        private = tempfile.TemporaryDirectory(prefix="vm-", dir=place.exchange)
        self._private = Path(self._cleanup.enter_context(private))
        # A file in memory is several times faster, where QEMU can reach one.
        self._scratch = self._private if place.exchange else Path("/dev/shm")
        log = self._private / "stderr"
        log.touch()

        argv = [*program, "-display", "none"]
        listeners = []
        for name in ("rig-qmp", "rig-qmp2", "rig-console"):
            listener, address = place.listen(self._private / name)
            listeners.append(self._cleanup.enter_context(listener))
            argv += ["-chardev", f"socket,id={name},{address}"]
        argv += ["-mon", "rig-qmp,mode=control", "-mon", "rig-qmp2,mode=control"]
        argv += ["-serial", "chardev:rig-console", *args]

        self._adopt(place.spawn(argv, log), lambda: log.read_text(errors="replace"))
        first, self._spare, serial = map(self._accept, listeners)
        self.console = Console(serial, self.check_alive)
        self._cleanup.callback(self.console.close)
        self.monitor = self._connect(first)
        # QEMU answers only once the machine is complete, so a bad device
        # or a failed load is reported here and not by some later command.
        self.qmp("query-status")

    def _accept(self, listener: socket.socket) -> socket.socket:
        def connecting() -> bool:
            self.check_alive()
            return bool(select.select([listener], [], [], 0.02)[0])

        wait_until(connecting, "QEMU to start", interval=0)
        return self._cleanup.enter_context(listener.accept()[0])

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
