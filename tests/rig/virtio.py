# SPDX-License-Identifier: GPL-2.0-or-later
"""Driving virtio devices from outside, for a guest that has no drivers."""

import struct
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from rig.qtest import Qtest, qtest_args
from rig.vm import VM
from rig.wait import wait_until

_PCI_ADDRESS, _PCI_DATA = 0xCF8, 0xCFC
_COMMAND, _BAR0 = 0x04, 0x10
_IO_AND_BUS_MASTER = 0x5
# The legacy interface
_QUEUE_PAGE, _QUEUE_SELECT, _NOTIFY, _STATUS = 8, 14, 16, 18
_DRIVER_OK = 0x7
# The largest ring, and behind it our requests' headers
_ENTRIES, _AVAILABLE, _USED, _HEADERS = 1024, 0x4000, 0x5000, 0x7100
_NEXT, _WRITABLE, _NO_INTERRUPT = 1, 2, 1
_SECTOR = 512


def _port(slot: int) -> int:
    return 0xC000 + slot * 0x100


def _ring(slot: int, queue: int) -> int:
    """Free in the bare guest, between its mailbox and its gaps."""
    return (6 << 20) + (slot << 17) + (queue << 15)


def configure(vm: VM, slot: int, register: int, value: int) -> None:
    vm.hmp(f"o/w {_PCI_ADDRESS} {1 << 31 | slot << 11 | register}")
    vm.hmp(f"o/w {_PCI_DATA} {value}")


def start_device(vm: VM, slot: int, queues: int) -> None:
    """Give the device in that slot of the root bus empty rings, as a driver would."""
    port = _port(slot)
    configure(vm, slot, _BAR0, port)
    configure(vm, slot, _COMMAND, _IO_AND_BUS_MASTER)
    for queue in range(queues):
        vm.hmp(f"o/h {port + _QUEUE_SELECT} {queue}")
        vm.hmp(f"o/w {port + _QUEUE_PAGE} {_ring(slot, queue) >> 12}")
    vm.hmp(f"o/b {port + _STATUS} {_DRIVER_OK}")


def all_started(vm: VM) -> bool:
    devices = vm.qmp("x-query-virtio")
    return all(vm.qmp("x-query-virtio-status", path=d["path"])["started"] for d in devices)


class Request(NamedTuple):
    write: bool
    offset: int  # on the disk
    address: int  # in guest memory
    size: int


class Block:
    """Real requests, and so real DMA, from a virtio-blk device made with DEVICE."""

    SLOT = 4
    DEVICE = f"virtio-blk-pci,addr={SLOT},num-queues=1,queue-size={_ENTRIES}"
    MOST = 64  # requests at a time

    @staticmethod
    def args(folder: Path) -> list[str]:
        return qtest_args(folder / "qtest")

    @classmethod
    def requests_done(cls, vm: VM) -> int:
        return int.from_bytes(vm.read_memory(_ring(cls.SLOT, 0) + _USED + 2, 2), "little")

    def __init__(self, vm: VM, folder: Path) -> None:
        self._qtest = Qtest(folder / "qtest")
        self._ring = _ring(self.SLOT, 0)
        self._sent = 0
        start_device(vm, self.SLOT, 1)

    def close(self) -> None:
        self._qtest.close()

    def _put(self, offset: int, data: bytes) -> None:
        self._qtest.ask(f"write {self._ring + offset} {len(data)} 0x{data.hex()}")

    def send(self, requests: Sequence[Request]) -> None:
        """The last ones must have been waited for."""
        assert len(requests) <= self.MOST
        table, headers, heads = b"", b"", [0] * _ENTRIES
        for i, (write, offset, address, size) in enumerate(requests):
            header = self._ring + _HEADERS + len(headers)
            headers += struct.pack("<I4xQB15x", write, offset // _SECTOR, 0xFF)
            table += struct.pack("<QIHH", header, 16, _NEXT, 3 * i + 1)
            table += struct.pack("<QIHH", address, size, _NEXT | _WRITABLE * (not write), 3 * i + 2)
            table += struct.pack("<QIHH", header + 16, 1, _WRITABLE, 0)
            heads[(self._sent + i) % _ENTRIES] = 3 * i
        self._sent = (self._sent + len(requests)) & 0xFFFF
        self._put(0, table)
        self._put(_HEADERS, headers)
        self._put(_AVAILABLE + 4, struct.pack(f"<{_ENTRIES}H", *heads))
        self._qtest.ask(f"writel {self._ring + _AVAILABLE} {self._sent << 16 | _NO_INTERRUPT}")
        self._qtest.ask(f"outw {_port(self.SLOT) + _NOTIFY} 0")

    def wait(self) -> None:
        def used() -> int:
            return int(self._qtest.ask(f"readw {self._ring + _USED + 2}"), 16)

        wait_until(lambda: used() == self._sent, "the disk requests", 30, interval=0.001)


class Console:
    """Output, by DMA, from a virtio console on the bus made with BUS."""

    SLOT = 5
    BUS = f"virtio-serial-pci,addr={SLOT},max_ports=1,ioeventfd=off"
    _OUT_QUEUE = 1

    @classmethod
    def send(cls, vm: VM, folder: Path, address: int, size: int) -> None:
        """Only once, to a VM with Block.args()."""
        ring = _ring(cls.SLOT, cls._OUT_QUEUE)
        start_device(vm, cls.SLOT, 2)
        with closing(Qtest(folder / "qtest")) as qtest:
            qtest.ask(f"write {ring} 16 0x{struct.pack('<QIHH', address, size, 0, 0).hex()}")
            qtest.ask(f"writel {ring + _AVAILABLE} {1 << 16 | _NO_INTERRUPT}")
            qtest.ask(f"outw {_port(cls.SLOT) + _NOTIFY} {cls._OUT_QUEUE}")
