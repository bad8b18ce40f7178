# SPDX-License-Identifier: GPL-2.0-or-later
"""What this host can do."""

import ctypes
import errno
import functools
import os
import re
import shutil
import socket
from pathlib import Path

from rig.guests import CACHE
from rig.linux import linux_args
from rig.vm import VM
from rig.wait import wait_until

# Hardware gets this far in a fraction of a second, software KVM in minutes or never.
_PROBE_SECONDS = 5
_USERFAULTFD = 323


def has_kvm() -> bool:
    return os.access("/dev/kvm", os.R_OK | os.W_OK)


def has_userfaultfd() -> bool:
    """For faults in the kernel too, which most hosts grant only to root."""
    fd: int = ctypes.CDLL(None).syscall(_USERFAULTFD, 0)
    if fd >= 0:
        os.close(fd)
    return fd >= 0 or os.access("/dev/userfaultfd", os.R_OK | os.W_OK)


def can_move_huge_pages() -> bool:
    """With UFFDIO_MOVE."""
    version = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    return version >= (6, 8) and setting.exists() and "[never]" not in setting.read_text()


def fill(small_disk: Path) -> Path:
    """Use up its space, and return the file that holds it."""
    filler = small_disk / "filler"
    try:
        filler.write_bytes(bytes(shutil.disk_usage(small_disk).total))
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
    assert not shutil.disk_usage(small_disk).free
    return filler


def _linux_starts_under_kvm() -> bool:
    try:
        with VM(linux_args("kvm", nic=None, append="loglevel=7")) as vm:
            wait_until(lambda: "devtmpfs: initialized" in vm.console.text(), "", _PROBE_SECONDS)
    except TimeoutError:
        return False
    return True


@functools.cache
def kvm_boots_linux() -> bool:
    """Software KVM runs only ring 3 well.  The answer is kept until the host reboots."""
    if not has_kvm():
        return False
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    cached = CACHE / f"kvm-boots-linux.{boot_id}"
    answer = cached.read_text() if cached.exists() else ""
    if not answer:
        answer = "yes" if _linux_starts_under_kvm() else "no"
        cached.write_text(answer)
    return answer == "yes"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])
