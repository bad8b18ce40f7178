# SPDX-License-Identifier: GPL-2.0-or-later
"""A time of day for QEMU and qemu-cp that the test sets."""

from datetime import datetime
from pathlib import Path

from rig.preload import preload

MINUTE = 60
HOUR = 60 * MINUTE
DAY = 24 * HOUR
BERLIN = "CET-1CEST,M3.5.0,M10.5.0/3"


class Clock:
    """Acts on each program that is given its `wrapper`.  It stands still, unless given a `tick`."""

    def __init__(self, folder: Path, tick: int = 0) -> None:
        wrapper, self._shared = preload("set-clock", folder, 2)
        self._shared[1] = tick * 10**6
        self.wrapper = [*wrapper, f"TZ={BERLIN}"]
        self.set("2021-06-07 12:00:00+02:00")

    def set(self, time: str) -> None:
        self._shared[0] = int(datetime.fromisoformat(time).timestamp()) * 10**6

    def advance(self, seconds: float) -> None:
        self._shared[0] += round(seconds * 10**6)
