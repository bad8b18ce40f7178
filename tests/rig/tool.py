# SPDX-License-Identifier: GPL-2.0-or-later
"""Calling qemu-cp."""

import json
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rig.paths import QEMU_CP

Arg = str | int | Path


def run(
    *args: Arg, status: int | None = 0, wrapper: Iterable[Arg] = ()
) -> subprocess.CompletedProcess[str]:
    """Run it and check its exit status, unless `status` is None.

    `wrapper` is a command that execs it, such as env or prlimit.
    """
    argv = [str(arg) for arg in (*wrapper, QEMU_CP, *args)]
    result = subprocess.run(argv, capture_output=True, text=True, timeout=300, check=False)
    assert status in (None, result.returncode), (
        f"{argv} exited with {result.returncode}:\n{result.stdout}{result.stderr}"
    )
    return result


def query(*args: Arg, status: int | None = 0, wrapper: Iterable[Arg] = ()) -> Any:
    """The document that it prints with --json."""
    return json.loads(run("--json", *args, status=status, wrapper=wrapper).stdout)


def ids(store: str | Path) -> list[int]:
    return [checkpoint["id"] for checkpoint in query("list", store)]


def damaged(store: str | Path) -> list[int]:
    """The checkpoints that verify finds damaged."""
    return [damage["id"] for damage in query("verify", store, status=None)["damaged"]]
