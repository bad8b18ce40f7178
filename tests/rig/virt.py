# SPDX-License-Identifier: GPL-2.0-or-later
"""Debian's kernel on the "virt" machines of Arm and RISC-V, and a job for their disks."""

import functools
import os
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

import pytest

from qemu_lab.arch import ARM, RISCV
from rig import guests
from rig.linux import Linux
from rig.paths import GUEST_SOURCES, QEMU_IMG, emulator
from rig.vm import VM

ARCHES = ARM, RISCV
CPUS = {ARM: "cortex-a72", RISCV: "rv64"}
RAM_START = {ARM: 0x4000_0000, RISCV: 0x8000_0000}
_CONSOLES = {ARM: "ttyAMA0", RISCV: "ttyS0"}
# All but the first two only shorten the boot.
_KERNEL_OPTIONS = "quiet printk.time=1 mitigations=off cryptomgr.notests init_on_alloc=0"


needed = pytest.mark.skipif(
    not all(arch in guests.CROSS and emulator(arch).exists() for arch in ARCHES),
    reason="no cross compilers or no emulators for Arm and RISC-V",
)


def start(arch: str, args: Iterable[str | Path]) -> VM:
    return VM(args, program=[emulator(arch)])


def board(arch: str, machine: str = "virt", cpu: str = "", cpus: int = 1) -> list[str | Path]:
    args = f"-nodefaults -machine {machine} -cpu {cpu or CPUS[arch]} -smp {cpus} -m 256"
    return [*args.split()]


def linux_args(
    arch: str, machine: str = "virt", cpu: str = "", cpus: int = 1, append: str = ""
) -> list[str | Path]:
    return [
        *board(arch, machine, cpu, cpus),
        *("-kernel", guests.built("kernel", arch) / "vmlinuz"),
        *("-initrd", guests.built("virt", arch) / "initrd.cpio"),
        *("-append", f"console={_CONSOLES[arch]} {_KERNEL_OPTIONS} {append}"),
        *("-device", "checkpoint-port"),
    ]


def uefi_args(arch: str) -> list[str | Path]:
    """With these, the kernel is started by UEFI, and reads ACPI's tables."""
    flash = guests.built("uefi", arch) / "flash"
    return ["-drive", f"if=pflash,format=raw,readonly=on,file={flash}", "-boot", "splash-time=0"]


def create_disk(image: Path) -> Path:
    """An empty ext4 file system, under a qcow2 overlay."""
    base = image.with_suffix(".raw")
    mke2fs = ["/sbin/mke2fs", "-q", "-t", "ext4", "-E", "lazy_itable_init=0", str(base), "64M"]
    subprocess.run(mke2fs, check=True, stdout=subprocess.DEVNULL)
    create = [QEMU_IMG, "create", "-q", "-f", "qcow2", "-F", "raw", "-b", base, image]
    subprocess.run([str(word) for word in create], check=True)
    return image


def start_job(guest: Linux, units: int, prefix: str = "") -> None:
    """Its result is guest.job_checksum()."""
    guest.run("mount -t ext4 /dev/vda /disk")
    guest.start(f"{prefix} job /disk {units}", "job")


@functools.cache
def checksum(units: int) -> str:
    """What the job gives on the host."""
    source = GUEST_SOURCES / "virt"
    with tempfile.TemporaryDirectory() as folder:
        compile = ["gcc", "-O2", "-o", f"{folder}/numbers", str(source / "numbers.c"), "-lm"]
        subprocess.run(compile, check=True)
        env = {"PATH": f"{folder}:{os.environ['PATH']}"}
        argv = [str(source / "job"), folder, str(units)]
        done = subprocess.run(argv, env=env, capture_output=True, text=True, check=True)
        return done.stdout.strip()
