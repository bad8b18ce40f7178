# SPDX-License-Identifier: GPL-2.0-or-later
"""qemu-lab replay, with gdb or with its protocol alone, and a recording of a panic."""

import socket
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from qemu_lab import options
from qemu_lab.arch import X86
from qemu_lab.machine import Machine
from rig import guests, tool
from rig.gdb import Gdb
from rig.linux import KERNEL_OPTIONS
from rig.paths import QEMU_LAB
from rig.vm import VM
from rig.wait import wait_until

Place = tuple[int, int, int]  # a checkpoint, the instructions since, and the traps since
NO_MORE = "No more reverse-execution history"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Replay(VM):
    def __init__(self, store: tool.Arg, *words: tool.Arg, args: Iterable[str | Path] = ()) -> None:
        self.port = free_port()
        command = ["replay", store, *words, "--gdb-port", self.port, "--"]
        super().__init__(args, program=[QEMU_LAB, *map(str, command)])

        def listens() -> bool:
            self.check_alive()
            return "In gdb" in self.stderr

        try:
            wait_until(listens, "the replay to begin", 120)
        except BaseException:
            self.close()
            raise

    def position(self) -> dict[str, Any]:
        position: dict[str, Any] = self.qmp("query-cp-position")
        return position

    def where(self) -> Place:
        position = self.position()
        return position["id"], position["offset"], position["traps"]

    def seek(self, id: int, instructions: int = 0, traps: int = 0) -> Place:
        self.qmp("seek-cp", id=id, instructions=instructions, traps=traps)
        return self.where()

    @contextmanager
    def stub(self) -> Iterator[Gdb]:
        with closing(Gdb(("127.0.0.1", self.port))) as gdb:
            yield gdb

    def gdb(self, *commands: str, program: Path | None = None, arch: str = X86) -> str:
        return run_gdb(self.port, commands, program, arch)


def plain_replay(store: Path, first: int, scratch: Path) -> VM:
    """A QEMU for run-to-cp, which goes only forwards.  `scratch` is a folder to be made."""
    scratch.mkdir()
    machine = Machine(tool.query("info", store, first)["machine"], scratch)
    *args, option, _ = machine.args("null")
    assert option == "-serial"  # VM has its own
    args += ["-S", "-icount", f"shift={machine.icount_shift},rr=replay"]
    return VM([*args, *options.load_cp(str(store), first, None, "scratch")])


def run_to(vm: VM, id: int, stop_after: int | None = None) -> None:
    vm.qmp("run-to-cp", id=id, **({} if stop_after is None else {"stop-after": stop_after}))
    reached = vm.wait_event("CP_REACHED", 600)["data"]
    assert reached["end"] == ("exact" if stop_after is None else "partway"), reached


def run_gdb(
    port: int, commands: Iterable[str], program: Path | None = None, arch: str = X86
) -> str:
    """All that the real gdb prints.  It goes on after a command that fails."""
    argv = [
        "gdb" if arch == X86 else "gdb-multiarch",
        "-nx",
        "-batch",
        *([str(program)] if program else []),
    ]
    first = ["set architecture i386:x86-64"] * (arch == X86)
    for command in *first, f"target remote 127.0.0.1:{port}", *commands:
        argv += ["-ex", command]
    done = subprocess.run(
        argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        text=True, timeout=900,
    )  # fmt: skip
    assert "internal-error" not in done.stdout, done.stdout
    # Later versions of gdb have other words for it.
    return done.stdout.replace("Reached end of recorded history", NO_MORE)


def record_panic(store: Path, *words: str, interval: int, between: int, cpus: int = 1) -> int:
    """Linux panics `between` checkpoints after a word was corrupted.  Returns the one before."""
    args: list[str | Path] = [
        *("-nodefaults", "-m", "192", "-smp", str(cpus), "-no-reboot"),
        *("-kernel", guests.built("kernel") / "vmlinux"),
        *("-initrd", guests.built("buggy") / "initrd.cpio"),
        *("-append", f"{KERNEL_OPTIONS} panic=-1"),
    ]
    with VM(args, program=[QEMU_LAB, "record", store, "--exact", *words, "--"]) as vm:

        def expect(text: str) -> None:
            wait_until(lambda: text in vm.console.text(), text, 300)

        expect("<ready>")
        vm.qmp("set-cp", interval=0)
        before = int(vm.qmp("take-cp", label="ready")["id"])
        vm.console.send("name a-name-that-is-too-long\n")
        expect("<named>")
        vm.qmp("set-cp", interval=interval)
        vm.wait_event("CP_COMPLETED", 300, id=before + between + 1)
        vm.console.send("report\n")
        assert vm.wait(300) == 0
        assert "Kernel panic" in vm.console.text()
    return before
