# SPDX-License-Identifier: GPL-2.0-or-later
"""Finding the fork's programs, and running them so that none outlives us."""

import ctypes
import functools
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qemu_lab import interrupts
from qemu_lab.errors import LabError

FOLDER_VARIABLE = "QEMU_CP_PROGRAMS"
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


@functools.cache
def folder() -> Path:
    """The folder of qemu-cp: as the environment says, or beside qemu-lab, or on the path."""
    if FOLDER_VARIABLE in os.environ:
        return Path(os.environ[FOLDER_VARIABLE]).absolute()
    path = Path(sys.argv[0]).absolute()
    while not path.with_name("qemu-cp").exists() and path.is_symlink():
        path = path.parent / path.readlink()
    if path.with_name("qemu-cp").exists():
        return path.parent.resolve()
    if found := shutil.which("qemu-cp"):
        return Path(found).absolute().parent
    raise LabError(f"Cannot find qemu-cp; put its folder in PATH or in {FOLDER_VARIABLE}")


def qemu() -> Path:
    return folder() / "qemu-system-x86_64"


def data(name: str) -> Path:
    """A folder that is beside the programs where they were built, and in lib/ once installed."""
    installed = folder().parent / "lib/qemu-cp" / name
    return installed if installed.is_dir() and not (folder() / name).is_dir() else folder() / name


def plugin(name: str) -> Path:
    return data("plugins") / f"{name}.so"


def start(
    command: str | Sequence[str | Path], orphaned: signal.Signals = signal.SIGKILL, **popen: Any
) -> subprocess.Popen[bytes]:
    """If we die, the program gets the signal `orphaned`."""

    def in_child() -> None:
        _prctl(_PR_SET_PDEATHSIG, int(orphaned))
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    # An interrupt during the fork would be taken for a failure to start, or dropped.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, interrupts.SIGNALS)
    try:
        return subprocess.Popen(command, preexec_fn=in_child, **popen)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def describe_exit(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"
