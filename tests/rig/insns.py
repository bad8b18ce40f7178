# SPDX-License-Identifier: GPL-2.0-or-later
"""Random instructions on the host's CPU and in a TCG guest."""

import re
import struct
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rig import guests
from rig.linux import Linux, drive_args, linux_args
from rig.oracle import start
from rig.vm import VM

TRIALS = 24
_OUTCOME = struct.Struct("<3I4H")
_REPORT = struct.Struct(f"<32p{TRIALS * _OUTCOME.size}s")
_MAX_COUNT = 1_000_000


class Outcome(NamedTuple):
    regs: int
    vectors: int
    memory: int
    flags: int
    mxcsr: int
    signal: int
    misjudged: int


@dataclass
class Difference:
    code: bytes
    number: int
    trial: int
    parts: list[str]


def _on_host(arguments: str) -> bytes:
    return subprocess.check_output([guests.built("insns") / "random-insns", *arguments.split()])


class Pair:
    """The host and a guest, with the features that both have."""

    def __init__(self, guest: Linux, disk: Path) -> None:
        self._guest, self._disk = guest, disk
        isas = _on_host("isa").decode().split(","), guest.run("random-insns isa").split(",")
        self._isa = ",".join(f"{int(a, 16) & int(b, 16):x}" for a, b in zip(*isas, strict=True))
        self.completed = 0  # trials that have ended without a signal on the host

    def compare(self, seed: int, count: int) -> list[Difference]:
        """The first trial of each instruction in which TCG does not do as the host."""
        arguments = f"run {self._isa} {seed} {count}"
        self._guest.start(f"random-insns {arguments} >/dev/vda && sync /dev/vda")
        on_host = _on_host(arguments)
        self._guest.finish(timeout=300 + count / 50)
        with self._disk.open("rb") as disk:
            in_guest = disk.read(count * _REPORT.size)
        reports = zip(_REPORT.iter_unpack(on_host), _REPORT.iter_unpack(in_guest), strict=True)
        differences = []
        for number, ((code, wanted), (same_code, got)) in enumerate(reports):
            assert code == same_code
            differences += list(self._compare_trials(code, number, wanted, got))[:1]
        return differences

    def _compare_trials(
        self, code: bytes, number: int, wanted: bytes, got: bytes
    ) -> Iterator[Difference]:
        trials = zip(_OUTCOME.iter_unpack(wanted), _OUTCOME.iter_unpack(got), strict=True)
        for trial, (ours, theirs) in enumerate(trials):
            host = Outcome(*ours)
            # After a fault on the hardware, a recording too has TCG run the instruction.
            if host.signal:
                continue
            self.completed += 1
            if host.misjudged or ours != theirs:
                fields = zip(Outcome._fields, host._replace(misjudged=0), theirs, strict=True)
                parts = [name for name, a, b in fields if a != b] or ["misjudged"]
                yield Difference(code, number, trial, parts)

    def name(self, difference: Difference) -> str:
        file = self._disk.with_name("instruction")
        file.write_bytes(difference.code)
        objdump = ["objdump", "-D", "-b", "binary", "-m", "i386:x86-64", "--no-show-raw-insn"]
        listing = subprocess.check_output([*objdump, file], text=True)
        return " ".join("; ".join(re.findall(r":\t(.*)", listing)).split())

    def explain(self, seed: int, difference: Difference) -> str:
        """All of a trial's input, and the results that differ."""
        arguments = f"show {self._isa} {seed} {difference.number} {difference.trial}"
        host = _on_host(arguments).decode().splitlines()
        tcg = self._guest.run(f"random-insns {arguments}").splitlines()
        return "\n".join(
            [line for line in host if line.startswith("before")]
            + [f"host: {line}" for line in host if line not in tcg]
            + [f"TCG:  {line}" for line in tcg if line not in host]
        )


@contextmanager
def pair(folder: Path, cpu: str, *, follow: bool = True) -> Iterator[Pair]:
    disk = folder / "reports.raw"
    with disk.open("wb") as file:
        file.truncate(_MAX_COUNT * _REPORT.size)
    args = [
        *linux_args(nic=None),
        *("-cpu", cpu, "-initrd", guests.built("insns") / "initrd.cpio"),
        *drive_args(disk, "raw", "if=virtio,cache=unsafe"),
    ]
    with VM([*args, "-icount", "shift=2,rr=record", "-rtc", "clock=vm"]) as vm:
        guest = Linux(vm)
        guest.wait_boot()
        # TCG keeps a native recording's rules after its end, and then runs every instruction.
        start(vm, None, native=follow)
        vm.qmp("stop-cp")
        yield Pair(guest, disk)
