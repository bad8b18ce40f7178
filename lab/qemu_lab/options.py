# SPDX-License-Identifier: GPL-2.0-or-later
"""Writing QEMU's options, and looking at those that the user gave."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path

_DISPLAYS = ("-display", "-nographic", "-vnc", "-spice")


def escape(text: str | Path) -> str:
    return str(text).replace(",", ",,")


def join(pairs: Iterable[tuple[str, object]], first: str | None = None) -> str:
    words = [f"{key}={escape(str(value))}" for key, value in pairs if value is not None]
    return ",".join([first, *words] if first else words)


def has(args: Sequence[str], *options: str) -> bool:
    return any(arg in options or arg[1:] in options for arg in args if arg.startswith("-"))


def given(args: Sequence[str], option: str) -> list[str]:
    """The values of an option, which QEMU takes with one dash or two."""
    return [value for name, value in pairwise(args) if has([name], option)]


def headless(args: Sequence[str]) -> list[str]:
    return [] if has(args, *_DISPLAYS) else ["-display", "none"]


def load_cp(store: str, id: int, backing_dir: str | None) -> list[str]:
    return ["-load-cp", join([("store", store), ("id", id), ("backing-dir", backing_dir)])]
