# SPDX-License-Identifier: GPL-2.0-or-later
"""Finding the fork's programs, and running them so that none outlives us."""

import ctypes
import functools
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

from qemu_lab import arch, interrupts
from qemu_lab.errors import LabError

FOLDER_VARIABLE = "QEMU_CP_PROGRAMS"
_INSTALLED = Path("/opt/qemu-cp/bin/qemu-cp")
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def _emulator(name: str) -> str:
    return f"qemu-system-{name}"


def _missing_in(folder: Path) -> str | None:
    """A build may leave out any architecture, but not all."""
    if not (folder / "qemu-cp").exists():
        return "qemu-cp"
    return None if any((folder / _emulator(a)).exists() for a in arch.ALL) else _emulator(arch.X86)


def _folder_of(program: str | Path) -> Path | None:
    """The last folder with both our programs, on the way through the links from `program`.

    Not the first: a link in /usr/bin lies beside the distribution's QEMU.
    """
    path, found = Path(program).absolute(), None
    while True:
        if not _missing_in(path.parent):
            found = path.parent.resolve()
        if not (path.is_symlink() and path.exists()):
            return found
        path = path.parent / path.readlink()


@functools.cache
def folder() -> Path:
    """Where QEMU and qemu-cp are; docs/python.md has the order in which we look."""
    if given := os.environ.get(FOLDER_VARIABLE):
        if missing := _missing_in(Path(given)):
            raise LabError(f"{FOLDER_VARIABLE} is '{given}', but {missing} is not there")
        return Path(given).absolute()
    checkout = Path(__file__).parent.parent.parent
    for program in sys.argv[0], shutil.which("qemu-cp"), checkout / "build/qemu-cp", _INSTALLED:
        if program and (found := _folder_of(program)):
            return found
    raise LabError(
        "Cannot find qemu-cp and its QEMU, which pip does not install; build them, and put their "
        f"folder (the checkout's build/) in PATH or in {FOLDER_VARIABLE}"
    )


def qemu(name: str) -> Path:
    """The emulator of that architecture."""
    if not (path := folder() / _emulator(name)).exists():
        raise LabError(
            f"The guest needs {path.name}, which is not in '{folder()}'; build it with 'make', "
            "and no --target-list that leaves it out"
        )
    return path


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
    started: Future[subprocess.Popen[bytes]] = Future()
    parent = os.getpid()

    def be_parent() -> None:
        """Linux sends that signal when the thread that forked ends, so this one stays."""
        if not started.set_running_or_notify_cancel():
            return
        # An interrupt during the fork would be taken for a failure to start, or dropped.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, interrupts.SIGNALS)

        def in_child() -> None:
            # Nothing here may take a lock, which another thread may have held at the fork.
            _prctl(_PR_SET_PDEATHSIG, int(orphaned))
            if os.getppid() != parent:
                os._exit(1)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

        try:
            process = subprocess.Popen(command, preexec_fn=in_child, **popen)
        except BaseException as error:
            started.set_exception(error)
            return
        started.set_result(process)
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)

    try:
        threading.Thread(target=be_parent, name="parent", daemon=True).start()
        return started.result()
    except BaseException:
        # After an interrupt, nobody would have the process.
        if not started.cancel() and not started.exception():
            started.result().send_signal(orphaned)
            started.result().wait()
        raise


def describe_exit(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"
