# SPDX-License-Identifier: GPL-2.0-or-later
"""The bare guest: real dirty logging and exact timing, on any KVM and on TCG."""

import functools
import struct
import subprocess
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from rig import guests
from rig.vm import VM
from rig.wait import wait_until

MIB = 1 << 20
GIB = 1 << 30
PAGE = 4096

# These mirror tests/guests/bare/mailbox.h and boot.S.
MAILBOX_ADDRESS = 2 * MIB
GAPS_ADDRESS = 8 * MIB
GAPS_PER_CPU = 65536
MAX_CPUS = 8
LOWEST_BASE = 16 * MIB
MAPPED = 32 * GIB
_HEADER = struct.Struct("<3Q40x")
_CPU = struct.Struct("<7Q8x")
_GAP = struct.Struct("<2Q")

# A step of computing is a multiplication and an addition that depend on the last.
_CYCLES_PER_STEP = 4
_NOMINAL_MHZ = 3000


@functools.cache
def tsc_hz() -> int:
    """The frequency of a guest's TSC, under KVM or TCG without -icount."""
    return int(subprocess.check_output([guests.built("bare") / "tsc-hz"]))


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The final checksum depends only on mib, pages, rounds, sweep, churn and noise."""

    mib: int = 32  # the size of the area, all of which is filled
    pages: int = 1000  # the working set, scattered over the area
    work_us: float = 2  # computing between writes, roughly
    base: int = LOWEST_BASE  # the address of the area
    cpus: int = 1
    rounds: int = 0  # 0 is forever
    sweep: bool = False  # write each page once, in order; ignores pages and rounds
    churn: bool = False  # a write gives half the page new noise, not just three words
    noise: bool = False  # or all of the page, so that nothing compresses
    timeless: bool = False  # never read the TSC, so that every run is the same
    loop: bool = False  # roll back after each round, through a port; see rig.port
    gap_us: float = 100  # the shortest gap to record
    ram_mib: int | None = None  # default: enough for the area

    def __post_init__(self) -> None:
        if not 1 <= self.cpus <= MAX_CPUS:
            raise ValueError(f"cpus must be from 1 to {MAX_CPUS}")
        if not self.sweep and not self.cpus <= self.pages <= self.mib * MIB // PAGE:
            raise ValueError(f"pages must be at least one a vCPU and fit in {self.mib} MiB")
        if self.base % PAGE or not LOWEST_BASE <= self.base < self.end <= MAPPED:
            raise ValueError("The area must be page-aligned, between 16 MiB and 32 GiB")

    @property
    def end(self) -> int:
        return self.base + self.mib * MIB

    def args(
        self, accel: str = "kvm", machine: str = "pc", bios: str | None = "qboot.rom"
    ) -> list[str | Path]:
        """QEMU's arguments.  `accel` and `machine` may have properties: "kvm,dirty-ring-size=4096".

        bios=None gives SeaBIOS, which takes seconds under software KVM.
        """
        parameters = {
            "base": self.base,
            "mib": self.mib,
            "pages": self.pages,
            "cpus": self.cpus,
            "rounds": self.rounds,
            "sweep": int(self.sweep),
            "churn": int(self.churn),
            "noise": int(self.noise),
            "timeless": int(self.timeless),
            "loop": int(self.loop),
            "work": round(self.work_us * _NOMINAL_MHZ / _CYCLES_PER_STEP),
            # Rounded, so that every process arrives at the same command line.
            "gap": round(self.gap_us * round(tsc_hz() / 1e6, -2)),
        }
        return [
            *("-nodefaults", "-accel", accel, "-machine", machine, "-smp", str(self.cpus)),
            # The firmware keeps its tables at the top of RAM.
            *("-m", str(self.ram_mib or self.end // MIB + 16)),
            *(("-bios", bios) if bios else ()),
            *("-kernel", guests.built("bare") / "bare.elf"),
            *("-append", " ".join(f"{key}={value}" for key, value in parameters.items())),
        ]


# Its dirty set is that of a kernel build.
REFERENCE = Workload(ram_mib=1024, mib=768, pages=22_000, work_us=2)


class State(IntEnum):
    BOOTING = 0
    FILLING = 1
    RUNNING = 2
    DONE = 3


class CpuReport(NamedTuple):
    rounds: int
    writes: int
    mismatches: int
    sse_mismatches: int
    tsc: int
    tsc_backwards: int
    gaps: int


class Mailbox(NamedTuple):
    state: State
    checksum: int
    cpus: list[CpuReport]

    @property
    def rounds(self) -> int:
        """The rounds that every vCPU has finished."""
        return min((cpu.rounds for cpu in self.cpus), default=0)

    @property
    def writes(self) -> int:
        return sum(cpu.writes for cpu in self.cpus)

    @property
    def mismatches(self) -> int:
        """How often a page or the SSE register held a wrong value."""
        return sum(cpu.mismatches + cpu.sse_mismatches for cpu in self.cpus)

    @property
    def tsc_backwards(self) -> int:
        return sum(cpu.tsc_backwards for cpu in self.cpus)


class Gap(NamedTuple):
    """A time in which a vCPU made no progress, in TSC ticks."""

    start: int
    length: int

    @property
    def us(self) -> float:
        return self.length * 1e6 / tsc_hz()


class Bare:
    """A view of the bare guest in a VM, booted or loaded."""

    def __init__(self, vm: VM) -> None:
        self.vm = vm

    def mailbox(self) -> Mailbox:
        data = self.vm.read_memory(MAILBOX_ADDRESS, _HEADER.size + MAX_CPUS * _CPU.size)
        state, checksum, cpus = _HEADER.unpack_from(data)
        reports = [CpuReport(*fields) for fields in _CPU.iter_unpack(data[_HEADER.size :])]
        return Mailbox(State(state), checksum, reports[:cpus])

    def wait_running(self, timeout: float = 120) -> Mailbox:
        """Wait until the area is filled."""
        wait_until(lambda: self.mailbox().state >= State.RUNNING, "the guest to run", timeout)
        return self.mailbox()

    def wait_rounds(self, more: int = 2, timeout: float = 120) -> Mailbox:
        """Wait for more rounds, or the end.  Two take in a check of every working page."""
        targets = [cpu.rounds + more for cpu in self.wait_running(timeout).cpus]

        def reached() -> Mailbox | None:
            now = self.mailbox()
            there = all(cpu.rounds >= goal for cpu, goal in zip(now.cpus, targets, strict=True))
            return now if there or now.state == State.DONE else None

        return wait_until(reached, f"{more} more rounds", timeout)

    def wait_done(self, timeout: float = 120) -> Mailbox:
        wait_until(lambda: self.mailbox().state == State.DONE, "the guest to finish", timeout)
        return self.mailbox()

    def gaps(self, cpu: int = 0, since: int = 0) -> list[Gap]:
        """The newest GAPS_PER_CPU gaps that began at TSC `since` or later, in order."""
        count = min(self.mailbox().cpus[cpu].gaps, GAPS_PER_CPU)
        ring = GAPS_ADDRESS + cpu * GAPS_PER_CPU * _GAP.size
        gaps = map(Gap._make, _GAP.iter_unpack(self.vm.read_memory(ring, count * _GAP.size)))
        return sorted(gap for gap in gaps if gap.start >= since)
