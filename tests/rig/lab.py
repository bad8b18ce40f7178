# SPDX-License-Identifier: GPL-2.0-or-later
"""Calling qemu-lab, and recordings for it."""

import csv
import json
import lzma
import os
import signal
import socket
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from rig import guests
from rig.bare import Bare, Workload
from rig.gdb import Gdb
from rig.host import has_kvm
from rig.oracle import start
from rig.paths import QEMU_LAB
from rig.tool import Arg
from rig.vm import VM
from rig.wait import wait_until

Result = dict[str, Any]

PLUGINS = "insn", "cache", "bbv", "champsim"
POWER_OFF = "mov $0x604, %dx; mov $0x2000, %ax; out %ax, %dx; 9: hlt; jmp 9b"
# The bus master gets port 0xc000, and one sector's room at 2 MiB.
IDE_SET_UP = """mov $0xcf8, %dx; mov $0x80000920, %eax; out %eax, %dx
    mov $0xcfc, %dx; mov $0xc001, %eax; out %eax, %dx
    mov $0xcf8, %dx; mov $0x80000904, %eax; out %eax, %dx
    mov $0xcfc, %dx; mov $5, %al; out %al, %dx
    movl $0x200000, 0x1000; movl $0x80000200, 0x1004
    mov $0xc004, %dx; mov $0x1000, %eax; out %eax, %dx"""
# The drive then waits for the bus master, to transfer sector 0.
IDE_READ = "; ".join(
    f"mov ${0x1F2 + index}, %dx; mov ${value}, %al; out %al, %dx"
    for index, value in enumerate([1, 0, 0, 0, 0xE0, 0xC8])
)
TIMELESS = Workload(mib=4, pages=200, timeless=True)


def best_accel() -> str:
    return "kvm" if has_kvm() else "tcg"


def run(*args: Arg, status: int = 0, timeout: float = 900) -> subprocess.CompletedProcess[str]:
    with started(*args) as process:
        stdout, stderr = process.communicate(timeout=timeout)
    assert process.returncode == status, (
        f"{args} gave {process.returncode}:\n{stdout[-500:]}{stderr}"
    )
    assert "Traceback" not in stderr, stderr
    return subprocess.CompletedProcess(process.args, status, stdout, stderr)


def query(*args: Arg, status: int = 0) -> Any:
    return json.loads(run("--json", *args, status=status).stdout)


def simulate(store: Arg, out: Path, *args: Arg, status: int = 0) -> Result:
    answer: Result = query("simulate", store, "--out", out, *args, status=status)
    return answer


def result(out: Path) -> Result:
    answer: Result = json.loads((out / "result.json").read_text())
    return answer


def spans(result: Result) -> list[tuple[int, int]]:
    return [(interval["from"], interval["to"]) for interval in result["intervals"]]


def vectors(out: Path) -> list[dict[int, int]]:
    """vectors.bb, read as SimPoint does."""
    found = []
    for line in (out / "vectors.bb").read_text().splitlines():
        # It takes a line without a block for the end, and has a buffer of 1 MiB.
        assert line.startswith("T:") and len(line) < 2**20 - 2
        found.append(
            {int(word.split(":")[1]): int(word.split(":")[2]) for word in line[1:].split()}
        )
    return found


def trace(path: Path) -> bytes:
    """An xz file, read as ChampSim does: it stops at the end of the first stream."""
    reader = lzma.LZMADecompressor()
    data = reader.decompress(path.read_bytes())
    assert reader.eof and not reader.unused_data
    return data


def table(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@contextmanager
def started(
    *args: Arg, stderr: int = subprocess.PIPE, stdin: int = subprocess.DEVNULL
) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        [QEMU_LAB, *map(str, args)],
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
        start_new_session=True,
        # A shell's background jobs inherit it ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def ctrl_c(process: subprocess.Popen[str]) -> None:
    os.killpg(process.pid, signal.SIGINT)


def processes_in(folder: Path) -> list[int]:
    """Those that work below it, as the QEMUs of a simulation do."""
    found = []
    for cwd in Path("/proc").glob("[0-9]*/cwd"):
        with suppress(OSError):
            if cwd.readlink().is_relative_to(folder):
                found.append(int(cwd.parent.name))
    return found


def busy_job(out: Path) -> int:
    """Wait for a job in the middle of its interval, stop its QEMU, and return the pid."""

    def stop_one() -> int | None:
        for pid in processes_in(out):
            with suppress(OSError):
                folder = Path(f"/proc/{pid}/cwd").readlink()
                if json.loads((folder.parent / "job.json").read_text())["kind"] != "probe":
                    os.kill(pid, signal.SIGSTOP)
                    if not (folder.parent / "outcome.json").exists():
                        return pid
        return None

    return wait_until(stop_one, "a job to run", 120, 0.01)


def record_bare(
    store: Path, workload: Workload = TIMELESS, count: int = 7, slow: bool = False
) -> Path:
    """A `slow` guest runs a million instructions a second."""
    icount = ["-icount", "shift=10,align=on"]
    with VM([*workload.args("tcg"), *icount] if slow else workload.args(best_accel())) as vm:
        Bare(vm).wait_rounds()
        # After a first one that is late, the next two would come with no work between them.
        start(vm, store, count=count)
        vm.qmp("set-cp", interval=100 if slow else 30)
        vm.wait_event("CP_COMPLETED", 600, id=count - 1)
        vm.quit()
    return store


def assembled(folder: Path, code: str) -> list[str | Path]:
    """QEMU's arguments for a guest that runs `code` at 1 MiB, in 32-bit mode."""
    header = ".long 0x1badb002, 0, -0x1badb002; .globl _start; _start:"
    (folder / "guest.s").write_text(f"{header}\n{code}\n")
    subprocess.run(["as", "--32", "-o", "guest.o", "guest.s"], cwd=folder, check=True)
    link = ["ld", "-m", "elf_i386", "--omagic", "-Ttext=0x100000"]
    subprocess.run([*link, "-o", "guest.elf", "guest.o"], cwd=folder, check=True)
    return ["-nodefaults", "-m", "16", "-bios", "qboot.rom", "-kernel", folder / "guest.elf"]


def ticks_args(
    accel: str = "tcg", length: Literal["short", "long", "endless"] = "short"
) -> list[str | Path]:
    """A guest that sleeps through 150 timer ticks of 10 ms, or 800 if long, and powers off."""
    kernel = guests.built("ticks") / f"{length}.elf"
    return ["-nodefaults", "-accel", accel, "-m", "16", "-bios", "qboot.rom", "-kernel", kernel]


def run_until(vm: VM, gdb: Gdb, address: int) -> None:
    """Let a paused VM go on until a vCPU is at that address."""
    gdb.set_breakpoint(address)
    gdb.resume()
    vm.wait_event("STOP")
    gdb.remove_breakpoint(address)


@contextmanager
def stepper(path: Path) -> Iterator[Callable[[], None]]:
    """Pauses the VM whose gdb stub is at `path`.  Each call steps its first vCPU alone."""

    def ask(command: str, answer: bytes) -> None:
        stub.sendall(f"+${command}#{sum(command.encode()) % 256:02x}".encode())
        received = b""
        while answer not in received:
            received += (more := stub.recv(4096))
            assert more

    with socket.socket(socket.AF_UNIX) as stub:
        stub.settimeout(60)
        stub.connect(str(path))
        ask("qAttached", b"$1#")
        yield lambda: ask("vCont;s:1", b"$T05")
