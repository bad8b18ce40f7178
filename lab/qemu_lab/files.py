# SPDX-License-Identifier: GPL-2.0-or-later
"""JSON files that other processes read while they are replaced."""

import json
from pathlib import Path
from typing import Any

from qemu_lab.errors import LabError


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise LabError(f"'{path}' is not JSON: {error}") from error


def write_json(path: Path, value: object, mode: int = 0o666) -> None:
    draft = path.with_name(f".{path.name}.new")
    draft.touch(mode)
    draft.write_text(json.dumps(value, indent=1) + "\n")
    draft.replace(path)
