# SPDX-License-Identifier: GPL-2.0-or-later
"""Debian's kernel with a busybox shell, and a disk with a job for gcc."""

import base64
import re
import secrets
import shlex
import subprocess
from pathlib import Path

from qemu_lab.errors import GuestError as GuestError
from rig import guests
from rig.paths import QEMU_IMG, escape
from rig.vm import VM
from rig.wait import wait_until

KERNEL_OPTIONS = (
    "console=ttyS0 quiet printk.time=1 memhp_default_state=online_movable "
    # The early timer check fails at random on a busy host.
    "no_timer_check "
    # These only shorten the boot.
    "mitigations=off cryptomgr.notests init_on_alloc=0"
)
JOB_UNITS = 18  # about 20 s under TCG

_KERNEL_MESSAGE = re.compile(r"\[ *\d+\.\d+\] .*\n")
_TERMINAL_LINE_MAX = 4095
_KILL_LINE = "\x15"


def linux_args(
    accel: str = "tcg",
    machine: str = "pc",
    *,
    ram: int | str = 256,
    cpus: int = 1,
    nic: str | None = "virtio-net-pci",
    append: str = "",
) -> list[str | Path]:
    """QEMU's arguments.  `ram` is anything that -m takes; the netdev's id is "net".

    With a drive on AHCI, add "-bios qboot.rom": Debian 12's SeaBIOS stalls on it for 32 s.
    """
    args: list[str | Path] = [
        *("-nodefaults", "-accel", accel, "-machine", machine, "-m", str(ram), "-smp", str(cpus)),
        *("-kernel", guests.built("kernel") / "vmlinux"),
        *("-initrd", guests.built("linux") / "initrd.cpio"),
        *("-append", f"{KERNEL_OPTIONS} {append}"),
    ]
    if nic:
        args += ["-netdev", "user,id=net", "-device", f"{nic},netdev=net,romfile="]
    return args


def drive_args(image: Path, format: str = "qcow2", options: str = "if=virtio") -> list[str]:
    return ["-drive", f"file={escape(image)},format={format},{options}"]


def create_job_disk(image: Path) -> Path:
    """Create a qcow2 overlay on the cached disk with gcc."""
    backing = guests.built("disk") / "disk.raw"
    subprocess.run(
        [QEMU_IMG, "create", "-q", "-f", "qcow2", "-F", "raw", "-b", backing, image], check=True
    )
    return image


def mount_job_disk(device: str = "/dev/vda") -> str:
    """The command that mounts it at /disk, unless it is there."""
    return (
        f"[ -e /disk/job ] || {{ mount -t ext4 {device} /disk && "
        "mount --bind /dev /disk/dev && mount --bind /proc /disk/proc; }"
    )


class Linux:
    """A view of the shell in a VM, booted or loaded.

    It keeps no state: each command is one line with a random token that the
    answer repeats, so a checkpoint may be loaded between any two.
    """

    def __init__(self, vm: VM) -> None:
        self.vm = vm

    def text(self, since: int = 0) -> str:
        """The console's text without the kernel's messages, which may come in mid-line."""
        return _KERNEL_MESSAGE.sub("", self.vm.console.text(since))

    def _expect(self, pattern: str, since: int, what: str, timeout: float) -> re.Match[str]:
        return self.vm.console.wait_until(
            lambda: re.search(pattern, self.text(since)), what, timeout
        )

    def wait_boot(self, timeout: float = 180, since: int = 0) -> None:
        """Wait for the shell; not after a load.  For a reboot, pass console.position."""
        self._expect("<shell ready>", since, "Linux to boot", timeout)

    def run(self, command: str, timeout: float = 60) -> str:
        """Run a command in a new shell; return its stdout and stderr, less final newlines."""
        token = secrets.token_hex(6)
        encoded = base64.b64encode(command.encode()).decode()
        line = f"{_KILL_LINE}(rig-run {token} {encoded} &)\n"
        if len(line) > _TERMINAL_LINE_MAX:
            raise ValueError("The command is too long for the guest's terminal")
        since = self.vm.console.position
        self.vm.console.send(line)
        answer = self._expect(rf"<{token}:(\d+):([\w+/=]*)>", since, f"'{command}'", timeout)
        output = base64.b64decode(answer[2]).decode(errors="replace").rstrip("\n")
        if status := int(answer[1]):
            raise GuestError(command, status, output)
        return output

    def start(self, command: str, name: str = "work") -> None:
        """Start a command in the background.  Its name is good after a load too."""
        files = f"/tmp/{name}"
        self.run(
            f"rm -f {files}.status; : >{files}.out; "
            f"(sh -c {shlex.quote(command)} >{files}.out 2>&1; echo $? >{files}.status) &"
        )

    def output(self, name: str = "work") -> str:
        """What a background command has printed so far."""
        return self.run(f"cat /tmp/{name}.out")

    def finish(self, name: str = "work", timeout: float = 300) -> str:
        """Wait for a background command, and return or raise as run() does."""
        files = f"/tmp/{name}"
        return self.run(
            f"ls {files}.out >/dev/null || exit; until [ -s {files}.status ]; do sleep 0.2; done; "
            f"cat {files}.out; exit $(cat {files}.status)",
            timeout,
        )

    def keep_devices_busy(self) -> None:
        """Ping, and overwrite /dev/vda with noise, without end."""
        self.start("ping -q -i 0.001 10.0.2.2", "net")
        # With smaller blocks, busybox gives up O_DIRECT without a word.
        self.start("while :; do dd if=/dev/urandom of=/dev/vda bs=4k oflag=direct; done", "disk")
        self.wait_disk_write()

    def disk_requests(self, kind: str) -> int:
        """How many of the kind "rd" or "wr" have ended, on all disks."""
        return sum(row["stats"][f"{kind}_operations"] for row in self.vm.qmp("query-blockstats"))

    def wait_disk_write(self) -> None:
        before = self.disk_requests("wr")
        wait_until(lambda: self.disk_requests("wr") > before, "a write to the disk", interval=0.001)

    def start_on_disk(self, command: str, device: str = "/dev/vda") -> None:
        """Mount the job disk at /disk, and start the command "job" with that as its root."""
        self.run(mount_job_disk(device))
        self.start(f"chroot /disk /bin/sh -c {shlex.quote(command)}", "job")

    def start_job(self, units: int = JOB_UNITS, device: str = "/dev/vda") -> None:
        """Start compiling; output("job") shows progress."""
        self.start_on_disk(f"/job {units}", device)

    def job_checksum(self, timeout: float = 600) -> str:
        """Wait for the job.  The result depends only on its units and the compiler."""
        return self.finish("job", timeout).splitlines()[-1]
