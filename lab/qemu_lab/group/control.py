# SPDX-License-Identifier: GPL-2.0-or-later
"""Reaching the groups that run on a store, from another process."""

import fcntl
import hashlib
import json
import os
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from qemu_lab import store
from qemu_lab.errors import LabError
from qemu_lab.files import read_json

SOCKET = "control"
OVERLAYS = "overlays.json"  # lets `group stop` name them after the coordinator was killed


def _prefix(where: str) -> str:
    # Leave out a URL's password: anyone can see the digest in /tmp, and test guesses against it.
    name = store.shown(where) if store.is_url(where) else os.path.realpath(where)
    return f"qemu-lab-{hashlib.sha256(os.fsencode(name)).hexdigest()[:12]}-"


def private_folder(where: str) -> tempfile.TemporaryDirectory[str]:
    """Not in $TMPDIR, which may differ between terminals or be too long for a socket."""
    return tempfile.TemporaryDirectory(prefix=_prefix(where), dir="/tmp")


def describe_overlays(overlays: list[dict[str, str]]) -> str:
    """A line for each overlay that has outlasted its QEMU, which means it has unsaved writes."""
    return "".join(
        f"\nThe writes of '{each['member']}' to drive '{each['drive']}' are kept in "
        f"'{each['file']}'; qemu-cp export --overlay makes an image of it"
        for each in overlays
        if os.path.exists(each["file"])
    )


def _end_orphans(folder: Path) -> int:
    """Ends and counts the QEMUs of a dead coordinator.  A running QEMU locks its pid file."""
    count = 0
    for path in folder.glob("*.pid"):
        with suppress(FileNotFoundError, ProcessLookupError), path.open() as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                os.kill(int(file.read()), signal.SIGTERM)
                fcntl.lockf(file, fcntl.LOCK_SH)
                count += 1
    if (folder / OVERLAYS).exists() and (note := describe_overlays(read_json(folder / OVERLAYS))):
        print(note.strip(), file=sys.stderr)
    shutil.rmtree(folder.readlink())
    return count


def _own_folders(where: str) -> Iterator[Path]:
    """Our groups' folders, as /proc/self/fd paths, since another user could reuse a name."""
    for path in Path("/tmp").glob(f"{_prefix(where)}*"):
        try:
            fd = os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError:
            continue
        try:
            if os.fstat(fd).st_uid == os.getuid():
                yield Path(f"/proc/self/fd/{fd}")
        finally:
            os.close(fd)


def ask_each(where: str, request: dict[str, object]) -> tuple[list[dict[str, Any]], int]:
    """Returns the groups' answers, and how many orphans a stop has ended."""
    answers, orphans = [], 0
    for folder in _own_folders(where):
        if not (folder / SOCKET).exists():
            continue
        with socket.socket(socket.AF_UNIX) as connection:
            try:
                connection.connect(str(folder / SOCKET))
            except ConnectionRefusedError:
                orphans += _end_orphans(folder) if request.get("stop") else 0
                continue
            connection.sendall(json.dumps(request).encode() + b"\n")
            answer = json.loads(connection.makefile().read() or '{"error": "The group has ended"}')
        if "error" in answer:
            raise LabError(answer["error"])
        answers.append(answer)
    if not answers and not orphans:
        raise LabError(f"No group of yours has its coordinator on '{store.shown(where)}'")
    return answers, orphans


def ask(where: str, request: dict[str, object]) -> dict[str, Any]:
    """For a request that takes a checkpoint."""
    answers, orphans = ask_each(where, request)
    return {"id": answers[0]["id"] if answers else None, "groups": len(answers), "orphans": orphans}
