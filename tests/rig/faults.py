# SPDX-License-Identifier: GPL-2.0-or-later
"""Fault injection into a Linux guest that works under `recover`."""

import random
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from rig import port
from rig.linux import drive_args
from rig.oracle import start, take
from rig.vm import VM
from rig.wait import wait_until

INTERVAL_MS = 50
_ROUNDS = 2500
# A busy host must not look like a hang.
_TIMEOUT_MS = 400
_RSP, _RIP = 7, 16
_KERNEL = 1 << 63
_JUMP_TO_ITSELF = b"\xeb\xfe"


class Trial(NamedTuple):
    failure: str | None  # the first: "crash" or "hang"
    right: bool  # it ended with the right checksum
    recovery_ms: list[float]


class Campaign:
    def __init__(self, vm: VM, folder: Path) -> None:
        self._vm = vm
        self._shared = folder / "shared"
        self._store = folder / "start.cp"
        guest = port.boot(vm)
        symbols = guest.run("grep -wE 'virtio_queue_rq|_stext|_end' /proc/kallsyms").splitlines()
        self._symbols = {line.split()[2]: int(line.split()[0], 16) for line in symbols}
        guest.start(f"work {_ROUNDS} {_TIMEOUT_MS}")
        wait_until(lambda: port.shared_words(self._shared)[0], "the work to begin", interval=0.001)
        vm.qmp("stop")
        start(vm, self._store)
        vm.qmp("stop-cp")
        vm.qmp("cont")
        guest.finish()
        self._checksum = port.shared_words(self._shared)[1]

    def _inject(self, kind: str, chance: random.Random) -> None:
        while True:
            with closing(self._vm.debugger()) as gdb:
                if kind == "driver":
                    gdb.write(self._symbols["virtio_queue_rq"], _JUMP_TO_ITSELF, physical=False)
                elif kind == "memory":
                    address = chance.randrange(self._symbols["_stext"], self._symbols["_end"])
                    if not gdb.flip_virtual(address, chance.randrange(8)):
                        continue
                elif gdb.register(_RIP) < _KERNEL:
                    self._vm.qmp("cont")
                    continue
                elif kind in ("code", "stack"):
                    address = gdb.register(_RIP if kind == "code" else _RSP) + chance.randrange(64)
                    if not gdb.flip_virtual(address, chance.randrange(8)):
                        self._vm.qmp("cont")
                        continue
                else:
                    number = _RIP if kind == "rip" else chance.randrange(_RIP + 1)
                    gdb.flip_register(number, chance.randrange(64))
            self._vm.qmp("cont")
            return

    def trial(self, kind: str, chance: random.Random) -> Trial:
        """`kind` is register, rip, driver, memory (the kernel's image), code or stack (in use)."""
        vm = self._vm
        vm.qmp("stop")
        with self._shared.open("r+b") as file:
            file.write(bytes(16))
        vm.qmp("load-cp", store=str(self._store))
        vm.qmp("start-cp", interval=INTERVAL_MS, recover=True)
        take(vm)
        seen = len(vm.events())
        vm.qmp("cont")
        time.sleep(chance.uniform(0.15, 0.3))
        self._inject(kind, chance)

        def events(name: str) -> list[dict[str, int | str]]:
            return [e["data"] for e in vm.events()[seen:] if e["event"] == name]

        wait_until(
            lambda: port.shared_words(self._shared)[1] or events("CP_RECOVERY_FAILED"),
            "the work to end",
            120,
        )
        vm.qmp("stop")
        vm.qmp("stop-cp")
        recovered = events("CP_RECOVERED")
        reasons = [event["reason"] for event in recovered + events("CP_RECOVERY_FAILED")]
        return Trial(
            None if not reasons else "hang" if reasons[0] == "heartbeat" else "crash",
            port.shared_words(self._shared)[1] == self._checksum,
            [int(event["recovery-us"]) / 1000 for event in recovered],
        )


@contextmanager
def campaign(folder: Path) -> Iterator[Campaign]:
    """Under TCG: gdb's stub is the injector, and Linux may not boot on the host's KVM."""
    disk = folder / "disk.raw"
    disk.write_bytes(bytes(8 << 20))
    with VM([*port.linux_with_port(shared=folder / "shared"), *drive_args(disk, "raw")]) as vm:
        yield Campaign(vm, folder)
