# SPDX-License-Identifier: GPL-2.0-or-later
"""Subtracting the misses that an interval has only because its caches start empty.

Once an LRU set is full, its past no longer matters.  So only the misses that filled it are in
doubt, and they are run again here, on what the intervals before left in that set.  That makes the
first level exact.  The second is a little off, since it has also seen the first level's false
misses.  plugins/cache.c describes the file.
"""

from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from qemu_lab.errors import LabError

STATE = "cache.state"
_UNCOUNTED = 1 << 63
_VCPU_SHIFT = 48
_LINE = (1 << _VCPU_SHIFT) - 1

Lines = dict[int, None]  # of one set, from the oldest to the latest


def _touch(lines: Lines, line: int, ways: int) -> bool:
    hit = line in lines
    if hit:
        del lines[line]
    elif len(lines) == ways:
        del lines[next(iter(lines))]
    lines[line] = None
    return hit


class Caches:
    """What the simulated caches would hold if consecutive intervals had run in one process."""

    def __init__(self) -> None:
        self._sets: dict[tuple[int, int], Lines] = {}

    def _replay(self, cache: int, words: Iterator[int]) -> dict[int, bool]:
        """For each line that took a free way after the warm-up: would it have been a hit?

        The keys have the vCPU in their upper bits.
        """
        sets, ways = islice(words, 2)
        hits = {}
        for index in range(sets):
            if not (filled := next(words)):
                continue
            lines = self._sets.setdefault((cache, index), {})
            for word in islice(words, filled):
                hit = _touch(lines, word & _LINE, ways)
                if not word & _UNCOUNTED:
                    hits[word] = hit
            for line in reversed([next(words) for _ in range(filled)]):
                _touch(lines, line, ways)
        return hits

    def spurious(self, path: Path) -> dict[int, Counter[str]]:
        """Each vCPU's spurious misses in the next interval; `path` is its STATE."""
        try:
            words = iter(array("Q", path.read_bytes()))
            l2, *l1 = [self._replay(cache, words) for cache in range(next(words))]
        except (ValueError, StopIteration):
            raise LabError(f"'{path}' is cut short; delete its folder and simulate again") from None
        found = {
            vcpu: Counter({"l1i-misses": sum(l1i.values()), "l1d-misses": sum(l1d.values())})
            for vcpu, (l1i, l1d) in enumerate(zip(l1[0::2], l1[1::2], strict=True))
        }
        l1_hits = {word for hits in l1 for word, hit in hits.items() if hit}
        for word, hit in l2.items():
            found[word >> _VCPU_SHIFT]["l2-misses"] += hit or word in l1_hits
        return found
