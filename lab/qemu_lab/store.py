# SPDX-License-Identifier: GPL-2.0-or-later
"""Reading stores, through qemu-cp."""

import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qemu_lab import programs
from qemu_lab.errors import LabError, UsageError


@dataclass(frozen=True)
class Checkpoint:
    id: int
    parent: int | None
    ancestor: int | None  # the nearest that has not been pruned
    label: str | None
    time_us: int
    guest_ns: int
    pause_us: int
    dirty_pages: int
    dirty_blocks: int
    stored_bytes: int
    instructions: int | None  # since the parent
    exact: bool  # it has the log from its parent on


def is_url(store: str) -> bool:
    return store.lower().startswith(("http://", "https://"))


def locate(store: str) -> str:
    """A name that is good from any folder."""
    return store if is_url(store) else str(Path(store).absolute())


def shown(store: str) -> str:
    """Without a URL's password and query, as qemu-cp has it in messages."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", store) if is_url(store) else store


def _ask(*args: str) -> Any:
    done = subprocess.run(
        [programs.qemu_cp(), "--json", args[0], "--", *args[1:]], capture_output=True
    )
    if not done.stdout:
        raise LabError(f"qemu-cp {programs.describe_exit(done.returncode)}")
    answer = json.loads(done.stdout)
    if isinstance(answer, dict) and "error" in answer:
        raise (UsageError if done.returncode == 2 else LabError)(answer["error"])
    return answer


def checkpoints(store: str) -> dict[int, Checkpoint]:
    """By id, in ascending order."""
    found = {}
    for row in _ask("list", store):
        if "error" in row:
            raise LabError(f"{row['error']}; see qemu-cp verify")
        found[row["id"]] = Checkpoint(
            *map(row.get, ("id", "parent", "ancestor", "label", "time-us", "guest-ns")),
            *map(row.get, ("pause-us", "dirty-pages", "dirty-blocks", "stored-bytes")),
            *map(row.get, ("instructions", "exact")),
        )
    return found


def info(store: str, checkpoint: str | int | None = None) -> dict[str, Any]:
    answer: dict[str, Any] = _ask("info", store, *([] if checkpoint is None else [str(checkpoint)]))
    return answer


def ancestry(known: dict[int, Checkpoint], last: Checkpoint) -> list[Checkpoint]:
    """From the oldest that is still there, up to `last`."""
    line = [last]
    while line[-1].ancestor in known:
        line.append(known[line[-1].ancestor])
    return line[::-1]
