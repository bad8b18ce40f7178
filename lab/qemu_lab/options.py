# SPDX-License-Identifier: GPL-2.0-or-later
"""Writing QEMU's options, and looking at those that the user gave."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path

from qemu_lab import key
from qemu_lab.errors import UsageError, without_passwords

_DISPLAYS = ("-display", "-nographic", "-vnc", "-spice")
_SETTING = re.compile(r"(?:[^,]|,,)+")  # a doubled comma is one in a value
_DATA = re.compile(r'(?<![\w-])(data=)(?:[^,]|,,)*|("data"\s*:\s*)"(?:[^"\\]|\\.)*"')


def escape(text: str | Path) -> str:
    return str(text).replace(",", ",,")


def require_utf8(text: str, what: str) -> None:
    """For text that goes over QMP, which can carry no other."""
    try:
        text.encode()
    except UnicodeError:
        shown = os.fsencode(text).decode(errors="backslashreplace")
        raise UsageError(f"{what} '{shown}' is not UTF-8, which QMP needs; use another") from None


def join(pairs: Iterable[tuple[str, object]], first: str | None = None) -> str:
    words = [f"{name}={escape(str(value))}" for name, value in pairs if value is not None]
    return ",".join([first, *words] if first else words)


def split(text: str, first: str) -> dict[str, str]:
    """Parses an option's value, JSON or KEY=VALUE pairs.  A leading bare word has key `first`."""
    if text.startswith("{"):
        try:
            return {name: str(value) for name, value in json.loads(text).items()}
        except ValueError:
            return {}  # QEMU will say what is wrong.
    words = [word.replace(",,", ",") for word in _SETTING.findall(text)]
    if words and "=" not in words[0]:
        words[0] = f"{first}={words[0]}"
    return {word.partition("=")[0]: word.partition("=")[2] for word in words}


def without_secrets(args: Sequence[str]) -> list[str]:
    """Leaves out each -object's data= and each URL's password, so that the rest can be saved."""
    return [
        without_passwords(_DATA.sub(r"\1\2", arg) if has([before], "-object") else arg)
        for before, arg in pairwise(["", *args])
    ]


def has(args: Sequence[str], *options: str) -> bool:
    return any(arg in options or arg[1:] in options for arg in args if arg.startswith("-"))


def given(args: Sequence[str], option: str) -> list[str]:
    """The values of an option, which QEMU takes with one dash or two."""
    return [value for name, value in pairwise(args) if has([name], option)]


def headless(args: Sequence[str]) -> list[str]:
    return [] if has(args, *_DISPLAYS) else ["-display", "none"]


def machine(args: Sequence[str]) -> dict[str, str]:
    """The settings of all -machine options together."""
    texts = given(args, "-machine") + given(args, "-M")
    return {key: value for text in texts for key, value in split(text, "type").items()}


def use_kvm(args: Sequence[str]) -> bool:
    machines = [split(text, "type") for text in given(args, "-machine") + given(args, "-M")]
    accels = [split(text, "accel") for text in given(args, "-accel")]
    return has(args, "-enable-kvm") or any("kvm" in p.get("accel", "") for p in machines + accels)


def with_accel(args: Sequence[str], accel: str | None) -> list[str]:
    """Returns `args` with `accel`, if given, in place of any accelerator that they name."""
    if not accel:
        return list(args)
    result: list[str] = []
    words = iter(args)
    for word in words:
        if has([word], "-accel"):
            next(words, None)
        elif has(result[-1:], "-machine", "-M"):
            settings = [each for each in _SETTING.findall(word) if not each.startswith("accel=")]
            result[-1:] = [result[-1], ",".join(settings)] if settings else []
        elif not has([word], "-enable-kvm"):
            result.append(word)
    return [*result, "-accel", accel]


def key_object() -> list[str]:
    """The arguments that define the secret object key.secret_id(), if there is a passphrase."""
    pairs = ("id", key.secret_id()), ("file", key.file())
    return ["-object", join(pairs, "secret")] if key.file() else []


def load_cp(
    store: str, id: int, backing_dir: str | None, disks: str | None = None, share_ram: bool = False
) -> list[str]:
    """The arguments that load a checkpoint, including key_object().  -load-cp's value is last."""
    pairs = [("store", store), ("id", id), ("backing-dir", backing_dir), ("disks", disks)]
    pairs.append(("share-ram", "on" if share_ram else None))
    return [*key_object(), "-load-cp", join([*pairs, ("key-secret", key.secret_id())])]
