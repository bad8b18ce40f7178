# SPDX-License-Identifier: GPL-2.0-or-later
"""The files that we write.  They reveal a guest's data, so only their owner may read them."""

import json
import os
from pathlib import Path
from typing import Any

from qemu_lab.errors import LabError

PRIVATE_FOLDER = 0o700


def private(path: str, flags: int) -> int:
    """An opener for open()."""
    return os.open(path, flags, 0o600)


def write_text(path: Path, text: str) -> None:
    with open(path, "w", encoding="utf-8", errors="replace", opener=private) as file:
        file.write(text)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise LabError(f"'{path}' is not JSON: {error}") from error


def write_json(path: Path, value: object) -> None:
    """Replaces the file atomically, since other processes may be reading it."""
    draft = path.with_name(f".{path.name}.new")
    write_text(draft, json.dumps(value, indent=1) + "\n")
    draft.replace(path)
