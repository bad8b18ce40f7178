# SPDX-License-Identifier: GPL-2.0-or-later
"""Finding the fork's programs, and running them so that none outlives us."""

import ctypes
import functools
import os
import shutil
import signal
import sys
from pathlib import Path

from qemu_lab.errors import LabError

FOLDER_VARIABLE = "QEMU_CP_PROGRAMS"
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


@functools.cache
def folder() -> Path:
    """That of qemu-cp: as the environment says, or beside qemu-lab, or on the path."""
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


def qemu_cp() -> Path:
    return folder() / "qemu-cp"


def plugin(name: str) -> Path:
    built = folder() / "plugins"
    return (built if built.is_dir() else folder().parent / "lib/qemu-cp/plugins") / f"{name}.so"


def end_with_parent(how: signal.Signals = signal.SIGKILL) -> None:
    """For Popen's preexec_fn."""
    _prctl(_PR_SET_PDEATHSIG, int(how))


def describe_exit(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"
