# SPDX-License-Identifier: GPL-2.0-or-later
"""Reading stores, through qemu-cp."""

import json
import re
import subprocess
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from qemu_lab import key, programs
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
    exact: bool  # it has a replay log that starts at its parent
    native: bool  # some of that ran on the host's CPU, so `instructions` is unknown
    members: list[dict[str, Any]]  # of a group


def is_url(store: str) -> bool:
    return store.lower().startswith(("http://", "https://"))


def locate(store: str) -> str:
    """Makes a path absolute, so that it is valid from any folder."""
    return store if is_url(store) else str(Path(store).absolute())


def shown(store: str) -> str:
    """Without a URL's password and query, as qemu-cp has it in messages."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", store) if is_url(store) else store


def _ask(command: str, *args: str, member: str | None = None) -> Any:
    options = ["--json", command, *([f"--member={member}"] if member else [])]
    options += [f"--key-file={key.file()}"] if key.file() else []
    argv = [str(programs.folder() / "qemu-cp"), *options, "--", *args]
    done = subprocess.run(argv, capture_output=True)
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
        if "damaged" in row:
            raise LabError(f"{row['damaged']}; see qemu-cp verify")
        row.setdefault("members", [])
        row.setdefault("native", False)
        values = {field.name: row.get(field.name.replace("_", "-")) for field in fields(Checkpoint)}
        found[row["id"]] = Checkpoint(**values)
    return found


def is_whole(store: str) -> bool:
    """Is there an unencrypted store, in which qemu-cp finds no damage?"""
    argv = [str(programs.folder() / "qemu-cp"), "verify", "--", store]
    return subprocess.run(argv, capture_output=True).returncode == 0


def require_checkpoints(store: str) -> dict[int, Checkpoint]:
    if not (known := checkpoints(store)):
        raise LabError(f"'{shown(store)}' has no checkpoints")
    return known


def describe(store: str, checkpoint: str | int | None, member: str | None = None) -> dict[str, Any]:
    """What qemu-cp info says of a checkpoint, or of the newest if that is None."""
    name = max(require_checkpoints(store)) if checkpoint is None else checkpoint
    answer: dict[str, Any] = _ask("info", store, str(name), member=member)
    return answer


def info(store: str, checkpoint: str | int | None, member: str | None = None) -> dict[str, Any]:
    """Like describe(), but for a single VM or one `member`: it refuses a whole group."""
    answer = describe(store, checkpoint, member)
    if "members" in answer:
        raise LabError(f"Checkpoint {answer['id']} is of a group; use qemu-lab group load")
    return answer


def differing_ram(store: str, a: int, b: int) -> int:
    """In bytes."""
    diff = _ask("diff", store, str(a), str(b))
    return sum(each["length"] for each in (*diff["ram"], *diff["unmapped"]))


def ancestry(known: dict[int, Checkpoint], last: Checkpoint) -> list[Checkpoint]:
    """The ancestors of `last` that have not been pruned, oldest first, and then `last`."""
    ancestors = [last]
    while ancestors[-1].ancestor in known:
        ancestors.append(known[ancestors[-1].ancestor])
    return ancestors[::-1]


def recording_ns(path: list[Checkpoint]) -> int:
    """How long it took to record from the first of these checkpoints to the last.

    The guest's time leaves out stops, but in an exact recording it does not follow the host's.
    """
    if all(step.exact for step in path[1:]):
        return max(path[-1].time_us - path[0].time_us, 0) * 1000
    return max(path[-1].guest_ns - path[0].guest_ns, 0)
