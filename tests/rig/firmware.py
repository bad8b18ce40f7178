# SPDX-License-Identifier: GPL-2.0-or-later
"""Firmware that does in ring 0 what it is told; see tests/guests/firmware."""

import struct
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from rig import guests
from rig.vm import VM
from rig.wait import wait_until

STI_OFFSET = 0x800  # a NOP follows
OTHER_CMOS_BYTE = 0x5A
TIMER_START, TIMER_HZ = 0xFFFFFFFF, 10**9 // 128  # the APIC's; that is nine minutes
DEADLINE_TICKS = 1 << 32
_REPORT = struct.Struct("<3I4s4I")


class Order(IntEnum):
    RESET = 1
    SELECT_OTHER = 2
    RAISE_INTERRUPT = 3
    READ_TSC_PAGE = 4
    SET_TSC_PAGE = 5
    ENABLE_SVM = 6
    ENTER_GUEST = 7
    START_ONE_SHOT = 8
    START_PERIODIC = 9
    SET_DEADLINE = 10


class Deadline(IntEnum):
    ARMED = 1
    ON_TIME = 2
    TOO_EARLY = 3


class Report(NamedTuple):
    boots: int
    rounds: int
    stuck: int
    vendor: bytes  # its first four letters
    interrupted_at: int
    tsc_page: int
    timer_count: int
    deadline: int


def args(accel: str) -> list[str | Path]:
    rom = guests.built("firmware") / "firmware.rom"
    return ["-nodefaults", "-accel", accel, "-m", "8", "-bios", rom]


def report(vm: VM) -> Report:
    return Report(*_REPORT.unpack(vm.read_memory(0x500, _REPORT.size)))


def wait_more(vm: VM, counter: str = "rounds") -> Report:
    """Wait until a field of the report has grown by two, which takes in a whole round."""
    goal = getattr(report(vm), counter) + 2
    wait_until(lambda: getattr(report(vm), counter) >= goal, f"more {counter}", interval=0.001)
    return report(vm)


def order(vm: VM, what: Order) -> None:
    """It must have made a round, which selects that byte of the CMOS."""
    vm.hmp(f"o/b 0x71 {what:d}")
