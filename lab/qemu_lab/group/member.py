# SPDX-License-Identifier: GPL-2.0-or-later
"""One VM of a group: a QEMU that has its monitor on its standard input and output."""

import asyncio
import hashlib
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from qemu.qmp import ExecuteError, QMPClient, QMPError

from qemu_lab import options, programs
from qemu_lab.errors import LabError
from qemu_lab.group import link_key
from qemu_lab.group.pcap import Pcap
from qemu_lab.group.topology import Topology, Vm
from qemu_lab.machine import generation_id_args
from qemu_lab.qemu import without_none

_QUIT_SECONDS = 10


def link_id(number: int) -> str:
    return f"link{number}"


def _own_seed(seed: int, vm: Vm) -> int:
    """With one seed, all ends of a LAN would lose the same broadcasts."""
    return int.from_bytes(hashlib.sha256(f"{seed} {vm.name}".encode()).digest()[:7], "big")


def link_args(topology: Topology, vm: Vm, pcaps: Mapping[int, Pcap]) -> Iterator[str]:
    for number, link in enumerate(topology.links, 1):
        if vm.name in link.ends:
            settings: dict[str, object] = {**link.settings}
            if link.seed is not None:
                settings["seed"] = _own_seed(link.seed, vm)
            if number in pcaps:
                settings["pcap"] = pcaps[number].file_of(vm)
            id = link_id(number)
            end = link.ends.index(vm.name) + 1
            mac = f"52:54:01:{number >> 8:02x}:{number & 255:02x}:{end:02x}"
            yield from ("-netdev", options.join(settings.items(), f"cp-link,id={id}"))
            yield from ("-device", f"virtio-net-pci,netdev={id},mac={mac},romfile=")


class Member:
    """Its QEMU outlives us if we are killed, so that the guest runs on."""

    def __init__(
        self,
        topology: Topology,
        vm: Vm,
        private: Path,
        secret: bytes,
        accel: str | None,
        more: Sequence[str],
    ) -> None:
        self.vm = vm
        self.off = False
        self.overlays: list[dict[str, str]] = []
        self._keys = link_key.REMOTE_FOLDER if vm.shell else str(private)
        self._credentials: set[str] = set()
        self._qmp = QMPClient(vm.name)
        # The client queues events until they are read, so listen only for the one that we need.
        self._qmp.events.names = {"SHUTDOWN"}
        argv = [str(programs.qemu(vm.arch)), "-S", "-no-shutdown", "-rtc", "clock=vm"]
        argv += ["-chardev", "stdio,id=qemu-lab,signal=off", "-mon", "qemu-lab,mode=control"]
        argv += [*options.headless(vm.args), *options.with_accel(vm.args, accel)]
        argv += [*generation_id_args(vm.arch, vm.args), *more]
        self._socket, theirs = socket.socketpair()
        if vm.shell:
            argv = [*vm.shell, link_key.launcher(topology.folder, argv)]
            self._socket.sendall(secret)
        else:
            argv += ["-pidfile", str(private / f"{vm.name}.pid")]
        with theirs:
            fd = theirs.fileno()
            self._process = subprocess.Popen(
                argv, cwd=topology.folder, stdin=fd, stdout=fd, start_new_session=True
            )

    @property
    def dead(self) -> bool:
        return self._process.poll() is not None

    @property
    def failed(self) -> bool:
        return (self._process.returncode or 0) > 0

    async def death(self) -> LabError:
        await self._wait()
        return LabError(f"'{self.vm.name}' {programs.describe_exit(self._process.returncode)}")

    async def _wait(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._process.wait, _QUIT_SECONDS)
        self._process.kill()
        self._process.wait()

    async def connect(self) -> None:
        try:
            await self._qmp.connect(self._socket)
        except QMPError as error:
            raise await self.death() from error

    async def command(self, name: str, arguments: dict[str, object] | None = None) -> Any:
        try:
            return await self._qmp.execute(name, without_none(arguments))
        except ExecuteError as error:
            raise LabError(f"'{self.vm.name}': {error}") from error
        except QMPError as error:
            raise await self.death() from error

    async def credentials(self, endpoint: str) -> str:
        """The id of its TLS credentials for `endpoint`, which are created at the first call."""
        id = f"qemu-lab-{endpoint}"
        if id not in self._credentials:
            self._credentials.add(id)
            settings = {"id": id, "endpoint": endpoint, "dir": self._keys}
            await self.command("object-add", {"qom-type": "tls-creds-psk", **settings})
        return id

    async def note_overlays(self) -> None:
        """Remembers its overlay files, so that we can name them if it is killed."""
        status = await self.command("query-cp")
        self.overlays = [{**each, "member": self.vm.name} for each in status.get("overlays", [])]

    def read_events(self) -> None:
        for event in self._qmp.events.clear():
            self.off |= event["event"] == "SHUTDOWN"

    async def close(self) -> None:
        with suppress(LabError, asyncio.TimeoutError):
            if self.overlays:
                await asyncio.wait_for(self.note_overlays(), _QUIT_SECONDS)
        with suppress(QMPError, asyncio.TimeoutError):
            await asyncio.wait_for(self._qmp.execute("quit"), _QUIT_SECONDS)
        await self._wait()
        with suppress(QMPError, EOFError, OSError):
            await self._qmp.disconnect()
        self._socket.close()
