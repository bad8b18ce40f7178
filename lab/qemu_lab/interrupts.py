# SPDX-License-Identifier: GPL-2.0-or-later
"""Ctrl-C and its like as a KeyboardInterrupt that cannot get lost."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
_AGAIN_SECONDS = 0.001


def _raise_again(dropped: "sys.UnraisableHookArgs") -> None:
    """Python drops what is raised in a finalizer, and would drop what is raised here."""
    if dropped.exc_type is KeyboardInterrupt:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, _AGAIN_SECONDS)
    else:
        sys.__unraisablehook__(dropped)


def not_ignored() -> list[signal.Signals]:
    return [number for number in SIGNALS if signal.getsignal(number) != signal.SIG_IGN]


def install() -> None:
    sys.unraisablehook = _raise_again
    for number in not_ignored():
        signal.signal(number, signal.default_int_handler)


@contextmanager
def noted() -> Iterator[list[int]]:
    """List the first interrupt instead of raising it, for work that must not be cut in two."""
    numbers: list[int] = []

    def note(number: int, frame: object) -> None:
        numbers.append(number)
        install()

    for number in not_ignored():
        signal.signal(number, note)
    try:
        yield numbers
    finally:
        install()
