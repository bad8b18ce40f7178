# SPDX-License-Identifier: GPL-2.0-or-later
"""How far to let an interval run, when it has no replay log.

An interval's budget is our best guess at its length.  A search runs it beyond that, until the VM
matches the next checkpoint.  If the search misses, the interval is run again to just its budget,
but only for a user who accepts estimates.  Both need the rate at which the recorded guest ran.
"""

from dataclasses import dataclass
from typing import Literal

from qemu_lab.task import Interval

# The rates to search at until SAMPLE_SIZE intervals match.  After as many misses, the next is used.
SEARCH_MIPS = (250.0, 1000.0, 4000.0)
SAMPLE_SIZE = 3
ASSUMED_MIPS = 1000.0
# An interval's rate is ignored unless the guest was awake for more than this share of it.
_LEAST_BUSY = 0.1
# A search is repeated if the rate has since turned out this much higher.
REPEAT_FACTOR = 1.5
# Searching is given up once this many intervals have missed for good, unless more have matched.
GIVE_UP_AT = 8

MISSED = "No search met the next checkpoint's state, so its length is unknown"
UNTRIED = "Not searched, since most of the searches before it were in vain"


@dataclass(frozen=True)
class Pace:
    mips: float
    source: Literal["counter", "user", "matched", "assumed"]  # of an interval's budget


class Rate:
    def __init__(self, user_mips: float | None, estimate: bool = True) -> None:
        self._estimate = estimate
        self._user_mips = user_mips
        self._matched: list[tuple[int, int]] = []  # instructions, and nanoseconds awake
        self._counted_mips = 0.0
        self._level = 0  # an index of SEARCH_MIPS
        self._misses = 0  # at this level
        self._found = 0
        self._final_misses = 0  # those that a search at another rate would not turn into matches
        self.given_up = False

    def note_recorded(self, interval: Interval) -> None:
        if interval.instructions and interval.ns:
            self._counted_mips = max(self._counted_mips, 1e3 * interval.instructions / interval.ns)

    def note_match(self, interval: Interval, instructions: int, idle_ns: int) -> None:
        self._found += 1
        if instructions and (busy := interval.ns - idle_ns) > _LEAST_BUSY * interval.ns:
            self._matched.append((instructions, busy))

    def note_miss(self, searched: Pace) -> None:
        self._final_misses += (
            searched.source in ("user", "counter")
            or searched.mips >= SEARCH_MIPS[-1]
            or (self.settled and self._fastest <= REPEAT_FACTOR * searched.mips)
        )
        self.given_up |= not self._estimate and self._final_misses >= max(GIVE_UP_AT, self._found)
        if not self.settled and searched.mips >= SEARCH_MIPS[self._level]:
            self._misses += 1
            if self._misses == SAMPLE_SIZE:
                self.next_level()

    def next_level(self) -> None:
        self._level += 1
        self._misses = 0

    def refusal(self, kind: str, searched: bool) -> str | None:
        """Why a job of this kind is not to be run, so that its interval fails."""
        if (kind == "budget" and not self._estimate) or (kind == "search" and self.given_up):
            return MISSED if searched else UNTRIED
        return None

    @property
    def _fastest(self) -> float:
        return max((1e3 * instructions / ns for instructions, ns in self._matched), default=0)

    @property
    def settled(self) -> bool:
        """Is the guest's rate known as well as it ever will be?"""
        tried_all = self._level >= len(SEARCH_MIPS)
        return bool(self._user_mips) or len(self._matched) >= SAMPLE_SIZE or tried_all

    def budget(self, interval: Interval) -> Pace:
        if self._user_mips:
            return Pace(self._user_mips, "user")
        if interval.instructions:
            return Pace(self._counted_mips or ASSUMED_MIPS, "counter")
        if self._matched:
            instructions, ns = map(sum, zip(*self._matched, strict=True))
            return Pace(max(1e3 * instructions / ns, 1e-3), "matched")
        return Pace(ASSUMED_MIPS, "assumed")

    def search(self, interval: Interval) -> Pace:
        pace = self.budget(interval)
        if pace.source in ("user", "counter"):
            return pace
        if self.settled:
            return Pace(max(self._fastest, pace.mips), pace.source)
        return Pace(max(self._fastest, SEARCH_MIPS[self._level]), pace.source)
