# SPDX-License-Identifier: GPL-2.0-or-later
"""Turning SIGINT, SIGTERM and SIGHUP into a KeyboardInterrupt that cannot get lost."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
_AGAIN_SECONDS = 0.001


def _raise_again(dropped: "sys.UnraisableHookArgs") -> None:
    """Python drops an exception in a finalizer, and in this hook too, so a timer raises it anew."""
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
    """Adds the first signal to the list instead of raising it; a second is raised as usual."""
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
