# SPDX-License-Identifier: GPL-2.0-or-later
"""The passphrase of an encrypted store.

A command works on one store, so it has one; the API sets one for each call.  Other programs are
only ever told the name of a file that holds it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from qemu_lab.errors import LabError

_SECRET_ID = "qemu-lab-key"

_file: ContextVar[str | None] = ContextVar("key file", default=None)


def use(path: str | None) -> None:
    _file.set(path)


@contextmanager
def using(path: str | None) -> Iterator[None]:
    """For this thread, within the block."""
    before = _file.set(path)
    try:
        yield
    finally:
        _file.reset(before)


def use_bytes(secret: bytes) -> None:
    """Puts it in a memfd, which this user's programs on this machine can open through /proc."""
    fd = os.memfd_create(_SECRET_ID)
    os.write(fd, secret)
    use(f"/proc/{os.getpid()}/fd/{fd}")


def use_given(path: Path) -> None:
    """Many programs will read it, so a file's path is made absolute, and a pipe is copied."""
    if not (secret := path.read_bytes()):
        raise LabError(f"The key file '{path}' is empty")
    if path.resolve().is_file():
        use(str(path.resolve()))
    else:
        use_bytes(secret)


def file() -> str | None:
    return _file.get()


def require_file(why: str) -> None:
    """Fails if the passphrase is in a memfd, which other machines cannot open."""
    if (path := file()) and path.startswith("/proc/"):
        raise LabError(f"{why}, so give --key-file a file that they can read")


def secret_id() -> str | None:
    """The value for key-secret: the id of the object that options.key_object() defines."""
    return _SECRET_ID if file() else None
