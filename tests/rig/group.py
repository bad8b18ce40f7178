# SPDX-License-Identifier: GPL-2.0-or-later
"""Groups: run by qemu-lab, or wired and checkpointed through QMP as docs/groups.md says."""

import json
import os
import signal
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from subprocess import Popen
from typing import Any

from rig import lab
from rig.place import Place, Process
from rig.tool import Arg
from rig.vm import VM

Args = Sequence[str | Path]


class _Seat(Place):
    """Hands a VM's arguments to qemu-lab, and stands for the process that it starts."""

    folder: Path

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.argv: Future[list[str]] = Future()
        self.coordinator: Future[Popen[str]] = Future()
        self.pid = 0

    def spawn(self, argv: list[str], log: Path) -> Process:
        self._mark = bytes(log.parent)
        self.argv.set_result(argv)
        return self

    def poll(self) -> int | None:
        for pid in [self.pid] if self.pid else lab.processes_in(self.folder):
            with suppress(OSError):
                if self._mark in Path(f"/proc/{pid}/cmdline").read_bytes():
                    self.pid = pid
                    return None
        return 0 if self.pid else self.coordinator.result().poll()

    def kill(self) -> None:
        if self.poll() is None and self.pid:
            os.kill(self.pid, signal.SIGKILL)


@dataclass
class Group:
    vms: dict[str, VM]
    process: Popen[str]

    def result(self, status: int = 0) -> tuple[Any, str]:
        """Wait for qemu-lab to end; its JSON and its messages."""
        stdout, stderr = self.process.communicate(timeout=300)
        assert self.process.returncode == status and "Traceback" not in stderr, stderr
        return json.loads(stdout or "null"), stderr

    def stop(self) -> list[int]:
        lab.ctrl_c(self.process)
        return list(self.result()[0]["ids"])


@contextmanager
def started(
    folder: Path,
    vms: Mapping[str, Args],
    links: str,
    verb: str,
    *args: Arg,
    more: Mapping[str, str] | None = None,
) -> Iterator[Group]:
    """`qemu-lab group VERB FILE ARGS`.  `more` has further lines for the VMs' tables."""
    seats = {name: _Seat(folder) for name in vms}
    with ExitStack() as stack, ThreadPoolExecutor(len(vms)) as pool:
        coming = {n: pool.submit(VM, vms[n], place=seats[n], program=()) for n in vms}
        tables = [
            f"[vm.{name}]\nargs = {json.dumps(seat.argv.result())}\n{(more or {}).get(name, '')}\n"
            for name, seat in seats.items()
        ]
        (file := folder / "group.toml").write_text("".join(tables) + links)
        process = stack.enter_context(lab.started("--json", "group", verb, file, *args))
        for seat in seats.values():
            seat.coordinator.set_result(process)
        for future in coming.values():
            if not future.exception():
                stack.enter_context(future.result())
        if any(future.exception() for future in coming.values()):
            raise RuntimeError(process.communicate(timeout=60)[1])
        yield Group({name: future.result() for name, future in coming.items()}, process)


def link(ends: Iterable[str], **settings: str) -> str:
    lines = [f"{key} = {json.dumps(value)}\n" for key, value in settings.items()]
    return f"[[link]]\nends = {json.dumps(list(ends))}\n{''.join(lines)}"


def link_args(index: int, options: str = "") -> list[str]:
    """What qemu-lab gives an end of the first link."""
    device = f"virtio-net-pci,netdev=link1,mac=52:54:01:00:01:{index + 1:02x},romfile="
    return ["-rtc", "clock=vm", "-netdev", f"cp-link,id=link1{options}", "-device", device]


def new_address() -> dict[str, object]:
    """An abstract socket needs no folder in the VMs' place."""
    return {"type": "unix", "path": f"rig-link-{uuid.uuid4()}", "abstract": True}


def wire(vms: Iterable[VM]) -> None:
    for one, other in combinations(vms, 2):
        address = new_address()
        one.qmp("connect-cp-link", id="link1", address=address, listen=True)
        other.qmp("connect-cp-link", id="link1", address=address)


def arm(vms: Iterable[VM], **options: int) -> int:
    """Returns the next epoch."""
    return int(max(vm.qmp("arm-cp", **options)["epoch"] for vm in vms)) + 1


def freeze(vms: Iterable[VM], epoch: int, late: VM | None = None) -> None:
    instant = round(time.time() * 1e6) + 30_000
    for vm in vms:
        if vm is not late:
            vm.qmp("freeze-cp", epoch=epoch, time_us=instant)
    if late:
        # On a slow host, the others have heard of their instant only after it.
        late.qmp("freeze-cp", epoch=epoch, time_us=round(time.time() * 1e6) + 230_000)


def checkpoint(vms: Iterable[VM], late: VM | None = None) -> int:
    """`late` takes its own 200 ms after the others."""
    leader, *others = everyone = list(vms)
    freeze(everyone, arm(everyone), late)
    id = int(leader.qmp("commit-cp", members=[vm.qmp("prepare-cp") for vm in everyone])["id"])
    for vm in others:
        vm.qmp("commit-cp", id=id)
    return id


def counts(vm: VM) -> dict[str, int]:
    """Those of its first link."""
    return dict(vm.qmp("query-cp")["links"][0])
