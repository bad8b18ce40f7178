# SPDX-License-Identifier: GPL-2.0-or-later
"""Subtracting the misses that an interval has only because its caches start empty.

Once an LRU set is full, its past no longer matters.  So only the misses that filled it are in
doubt, and they are run again here, on what the intervals before left in that set.  That makes the
first level exact.  The second is a little off, since it has also seen the first level's false
misses.  plugins/cache.c describes the file.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from qemu_lab.errors import LabError

Words = NDArray[np.uint64]
Flags = NDArray[np.bool_]

_NO_LINE = np.uint64(2**64 - 1)
_UNCOUNTED = np.uint64(1 << 63)
_VCPU_SHIFT = np.uint64(48)
_LINE = np.uint64((1 << 48) - 1)


class _Reader:
    def __init__(self, path: Path) -> None:
        self._words = np.fromfile(path, np.dtype("<u8"))

    def take(self, count: int) -> Words:
        if count > len(self._words):
            raise ValueError(count)
        taken, self._words = self._words[:count], self._words[count:]
        return taken


def _touch(sets: Words, lines: Words) -> tuple[Words, Flags]:
    """Access one line in each set.  Returns the sets after that, and which had a hit."""
    found = sets == lines[:, None]
    # The ways up to the line's own move back by one; after a miss, all do.
    stay = np.cumsum(found, axis=1) > found
    return np.where(stay, sets, np.column_stack([lines, sets[:, :-1]])), found.any(axis=1)


class Caches:
    """What the simulated caches would hold if consecutive intervals had run in one process."""

    def __init__(self) -> None:
        self._caches: dict[int, Words] = {}  # a row for each set, from its latest line on

    def _replay(self, cache: int, file: _Reader) -> tuple[Words, Flags]:
        """The lines that took a free way after the warm-up, and which would have been hits."""
        count, ways = map(int, file.take(2))
        filled = np.arange(ways) < file.take(count)[:, None]
        first = np.zeros((count, ways), np.uint64)
        first[filled] = file.take(int(filled.sum()))
        sets = self._caches.setdefault(cache, np.full((count, ways), _NO_LINE))
        hits = np.zeros_like(filled)
        for way in np.flatnonzero(filled.any(axis=0)):
            rows = filled[:, way]
            sets[rows], hits[rows, way] = _touch(sets[rows], first[rows, way] & _LINE)
        sets[filled] = file.take(int(filled.sum()))
        counted = filled & (first < _UNCOUNTED)
        return first[counted], hits[counted]

    def spurious(self, path: Path) -> list[dict[str, int]]:
        """Each vCPU's spurious misses in the next interval; `path` is its cache.state."""
        file = _Reader(path)
        try:
            (l2, l2_hits), *l1 = [self._replay(cache, file) for cache in range(file.take(1)[0])]
        except ValueError:
            raise LabError(f"'{path}' is cut short; delete its folder and simulate again") from None
        l1_hits = [words[hits] for words, hits in l1]
        vcpus = l2[l2_hits | np.isin(l2, np.concatenate(l1_hits))] >> _VCPU_SHIFT
        return [
            {"l1i-misses": len(l1i), "l1d-misses": len(l1d), "l2-misses": int((vcpus == at).sum())}
            for at, (l1i, l1d) in enumerate(zip(l1_hits[0::2], l1_hits[1::2], strict=True))
        ]
