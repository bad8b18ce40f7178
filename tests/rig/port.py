# SPDX-License-Identifier: GPL-2.0-or-later
"""Guests with a checkpoint-port, and its registers from outside."""

import struct
from pathlib import Path

from rig import guests
from rig.linux import Linux, linux_args
from rig.paths import escape
from rig.qtest import Qtest, qtest_args
from rig.virtio import configure
from rig.vm import VM

SLOT = 9
ADDRESS = 0xE000_0000
SHARED_ADDRESS = 0xE010_0000

# These mirror guest/port.h.
ID, COMMAND, STATUS, HEARTBEAT, KEY, PAGES, BYTES, DROP, SHARED_SIZE = range(0, 0x48, 8)
LABEL = 0x100
CHECKPOINT, ROLLBACK, EXCLUDE, PERSIST = range(1, 5)
DONE, RESUMED, BUSY, OFF, INVALID, NOT_FOUND, NOT_RAM, TOO_MANY, FAILED = range(9)


def device_args(shared: Path | None = None) -> list[str]:
    device = f"checkpoint-port,addr={SLOT}"
    if not shared:
        return ["-device", device]
    backend = f"memory-backend-file,id=shared,size=1M,share=on,mem-path={escape(shared)}"
    return ["-object", backend, "-device", f"{device},memdev=shared"]


def initrd() -> Path:
    return guests.built("port") / "initrd.cpio"


def linux_with_port(
    accel: str = "tcg", shared: Path | None = None, ram: int = 256, cpus: int = 1
) -> list[str | Path]:
    return [
        *linux_args(accel, ram=ram, cpus=cpus, append="oops=panic"),
        *("-initrd", initrd(), "-device", "pvpanic-pci"),
        *device_args(shared),
    ]


def boot(vm: VM) -> Linux:
    guest = Linux(vm)
    guest.wait_boot()
    guest.run("insmod /lib/pvpanic.ko && insmod /lib/pvpanic-pci.ko")
    return guest


def shared_words(shared: Path) -> tuple[int, ...]:
    with shared.open("rb") as file:
        return struct.unpack("<2Q", file.read(16))


def map_port(vm: VM) -> None:
    """Give it its addresses, as firmware would."""
    for register, value in (0x10, ADDRESS), (0x18, SHARED_ADDRESS), (0x1C, 0), (0x04, 2):
        configure(vm, SLOT, register, value)


class Registers:
    """Through QEMU's qtest socket.  Give `args` to QEMU."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.args = qtest_args(path)

    def connect(self, vm: VM) -> None:
        map_port(vm)
        self._qtest = Qtest(self._path)

    def ask(self, line: str) -> int:
        return int(self._qtest.ask(line) or "0", 16)

    def read(self, offset: int) -> int:
        return self.ask(f"readq {ADDRESS + offset}")

    def write(self, offset: int, value: int) -> None:
        self.ask(f"writeq {ADDRESS + offset} {value}")

    def command(self, command: int, label: bytes = b"") -> int:
        for at in range(0, min(len(label) + 1, 256), 8):
            self.write(LABEL + at, int.from_bytes(label[at : at + 8], "little"))
        self.write(COMMAND, command)
        while (status := self.read(STATUS)) == BUSY:
            pass
        return status
