# SPDX-License-Identifier: GPL-2.0-or-later
"""One end of a link, whose NIC the test plays through a hub, and perhaps its peers."""

import re
import socket
import struct
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from rig import group, lab
from rig.vm import VM
from rig.wait import wait_until

EVERYONE = b"\xff" * 6


def frame(number: int, size: int = 60, source: int = 1, to: bytes = EVERYONE) -> bytes:
    return (to + bytes([2, 0, 0, 0, 0, source]) + struct.pack(">HI", 0x88B5, number)).ljust(size)


def record(epoch: int, data: bytes = b"") -> bytes:
    return struct.pack(">IQ", 8 + len(data), epoch) + data


def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        data += (more := connection.recv(size - len(data)))
        assert more, "the connection has ended"
    return data


def read(connection: socket.socket) -> bytes:
    return _receive(connection, int.from_bytes(_receive(connection, 4), "big"))


def captured(pcap: Path) -> list[tuple[float, bytes]]:
    """The time and the bytes of each frame, as tcpdump reads them."""
    with pcap.open("rb") as file:
        argv = ["tcpdump", "-n", "-q", "-tt", "-xx", "-r", "-"]
        text = subprocess.run(argv, stdin=file, capture_output=True, text=True, check=True).stdout
    return [
        (float(time), bytes.fromhex(re.sub(r"0x\w+:", "", dump)))
        for time, dump in re.findall(r"^(\d+\.\d+) .*\n((?:\t.*\n)+)", text, re.M)
    ]


class End:
    def __init__(self, stack: ExitStack, options: str = "", more: Sequence[str] = ()) -> None:
        self._stack = stack
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        args = ["-netdev", f"cp-link,id=link1{options}"]
        args += ["-netdev", f"socket,id=nic,connect=127.0.0.1:{server.getsockname()[1]}"]
        for id in "link1", "nic":
            args += ["-netdev", f"hubport,id=to-{id},hubid=0,netdev={id}"]
        self.vm = stack.enter_context(VM([*lab.TIMELESS.args("tcg"), *args, *more]))
        self.nic = stack.enter_context(server.accept()[0])
        self.nic.settimeout(60)

    def peer(self) -> socket.socket:
        address = group.new_address()
        self.vm.qmp("connect-cp-link", id="link1", address=address, listen=True)
        peer = self._stack.enter_context(socket.socket(socket.AF_UNIX))
        peer.settimeout(60)
        peer.connect(f"\0{address['path']}")
        assert len(read(peer)) == 8
        return peer

    def send(self, data: bytes) -> None:
        self.nic.sendall(struct.pack(">I", len(data)) + data)

    def wait_count(self, name: str, value: int) -> dict[str, int]:
        wait_until(lambda: group.counts(self.vm)[name] == value, f"{name} to be {value}")
        return group.counts(self.vm)
