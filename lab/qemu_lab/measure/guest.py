# SPDX-License-Identifier: GPL-2.0-or-later
"""The guest that comes with qemu-lab, and the cache in which it waits, booted."""

import hashlib
import os
import shutil
import tempfile
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from qemu_lab import arch, options, programs, progress, store
from qemu_lab.errors import LabError
from qemu_lab.files import PRIVATE_FOLDER
from qemu_lab.measure.channel import BUFFER_SIZE, Channel, GuestGone
from qemu_lab.qemu import Qemu
from qemu_lab.record import exact_args

_KERNEL_OPTIONS = (
    "quiet panic=-1 nokaslr norandmaps mitigations=off init_on_alloc=0 nowatchdog cryptomgr.notests"
)
_BOOT_SECONDS = 600
_UNUSED_SECONDS = 30 * 24 * 3600


@dataclass(frozen=True)
class Board:
    machine: str
    cpu: str
    kernel_options: str
    limit: str  # of the CPU, for a program that has died of an illegal instruction


BOARDS = {
    # All that TCG has, which includes AVX2.  Without the flags for fast string instructions, Linux
    # and the C library do not copy byte by byte, which would count as that many instructions.
    arch.X86: Board(
        "pc",
        "max,erms=off,fsrm=off,fzrm=off,fsrs=off,fsrc=off,la57=off",
        "console=ttyS0 no_timer_check tsc=reliable",
        "has AVX2 but no AVX-512, so try -march=x86-64-v3",
    ),
    # With "max", the C library would copy any amount in three instructions.
    arch.ARM: Board(
        "virt,gic-version=3",
        "neoverse-n2,pauth-impdef=on",
        "console=ttyAMA0",
        "is a Neoverse N2, so try -mcpu=neoverse-n2",
    ),
    arch.RISCV: Board(
        "virt",
        "rv64,v=on,zfh=on,zicond=on,zcb=on",
        "console=ttyS0",
        "has the extensions of -march=rv64gcv_zba_zbb_zbs, and few more",
    ),
}


def _cache() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "qemu-lab").absolute()


def _drop_unused(cache: Path) -> None:
    """Those of earlier builds would stay for ever."""
    for entry in cache.glob("booted-*"):
        with suppress(OSError):
            if time.time() - entry.stat().st_mtime > _UNUSED_SECONDS:
                shutil.rmtree(entry)


@dataclass(frozen=True)
class Guest:
    arch: str
    mib: int
    cpus: int

    @property
    def board(self) -> Board:
        return BOARDS[self.arch]

    def _file(self, name: str) -> Path:
        path = programs.data("measure-guest") / self.arch / name
        if not path.exists():
            raise LabError(f"The guest's '{path}' is missing; build it with 'make ready'")
        return path

    @property
    def kernel(self) -> str:
        return self._file("version").read_text().strip()

    def _hardware(self) -> list[str]:
        return [
            *("-nodefaults", "-no-reboot", "-accel", "tcg", "-machine", self.board.machine),
            *("-device", "vmgenid"),
            *("-cpu", self.board.cpu, "-m", str(self.mib), "-smp", str(self.cpus)),
            *("-kernel", str(self._file("vmlinuz")), "-initrd", str(self._file("initrd"))),
            *("-append", f"{self.board.kernel_options} {_KERNEL_OPTIONS}"),
            *("-serial", "null", "-device", "checkpoint-port,memdev=buffer"),
            *("-device", "virtio-serial-pci,max_ports=2", "-device", "virtserialport,chardev=init"),
        ]

    def args(self, channel: Channel, booted: Path | None = None) -> list[str]:
        load = ["-load-cp", options.join([("store", booted), ("lazy", "off")])] if booted else []
        buffer = f"size={BUFFER_SIZE},share=on,mem-path=/proc/{os.getpid()}/fd/{channel.buffer}"
        return [
            *("-chardev", f"socket,id=init,fd={channel.theirs.fileno()}"),
            *("-object", f"memory-backend-file,id=buffer,{buffer}", *self._hardware(), *load),
        ]

    def _boot(self, folder: Path) -> None:
        progress.say("Booting the guest; later calls start from a checkpoint of it.")
        deadline, console = time.monotonic() + _BOOT_SECONDS, folder / "console.log"
        with closing(Channel()) as channel:
            args = ["-S", "-display", "none", *exact_args(self.args(channel))]
            qemu = Qemu(self.arch, args, log=folder / "qemu.log", fds=[channel.theirs])
            with closing(qemu):
                qemu.command("log-cp-console", {"file": str(console)})
                qemu.command("cont")
                with suppress(GuestGone):
                    while time.monotonic() < deadline:
                        if channel.exchange(1):
                            qemu.command("stop")
                            start = {"store": str(folder / "cp"), "interval": 0}
                            qemu.command("start-cp", start)
                            qemu.command("stop-cp")
                            return
        last = console.read_text(errors="replace").splitlines()[-5:]
        raise LabError("\n".join(["The guest did not boot", *map(progress.printable, last)]))

    def booted(self, spare: Path) -> Path:
        """A store whose guest waits for its files.  It is in `spare` if there can be no cache."""
        files = programs.qemu(self.arch), self._file("vmlinuz"), self._file("initrd")
        versions = [(file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        digest = hashlib.sha256(ascii([self._hardware(), versions]).encode()).hexdigest()
        name = f"booted-{digest[:16]}"
        cache = _cache()
        if store.is_whole(str(cache / name / "cp")):
            with suppress(OSError):
                os.utime(cache / name)
            return cache / name / "cp"
        try:
            cache.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
            draft = Path(tempfile.mkdtemp(prefix="booted-", dir=cache))
        except OSError as error:
            progress.say(f"The booted guest cannot be kept in '{cache}': {error.strerror}.")
            cache, draft = spare, Path(tempfile.mkdtemp(dir=spare))
        try:
            options.require_utf8(str(draft), "The cache's path")
            _drop_unused(cache)
            self._boot(draft)
            # Another call may have been quicker.
            if not store.is_whole(str(cache / name / "cp")):
                shutil.rmtree(cache / name, ignore_errors=True)
            with suppress(OSError):
                draft.rename(cache / name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return cache / name / "cp"
