# SPDX-License-Identifier: GPL-2.0-or-later
"""Subtracting the misses that a job has only because its caches start empty.

Once an LRU set is full, its past no longer matters.  So only the misses that filled it are in
doubt, and they are run again here, on what the jobs before left in that set.  That makes the first
level exact.  The others are a little off, since they have also seen the false misses of the level
above.  plugins/cache-state.c describes the file.
"""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from qemu_lab.errors import LabError

Words = NDArray[np.uint64]
Flags = NDArray[np.bool_]

_NO_LINE = np.uint64(2**64 - 1)
_ACCOUNT = np.uint64((1 << 24) - 1)


@dataclass(frozen=True)
class Account:
    """Whose misses they are."""

    metric: str
    part: int  # counted from the first since the caches were empty
    vcpu: int
    space: str


def _take(file: BinaryIO, count: int) -> Words:
    words: Words = np.frombuffer(file.read(8 * count), "<u8", count)
    return words


def _touch(sets: Words, lines: Words) -> tuple[Words, Flags]:
    """Access one line in each set.  Returns the sets after that, and which had a hit."""
    found = sets == lines[:, None]
    # The ways up to the line's own move back by one; after a miss, all do.
    stay = np.cumsum(found, axis=1) > found
    return np.where(stay, sets, np.column_stack([lines, sets[:, :-1]])), found.any(axis=1)


def _by_account(
    tags: Words, metrics: list[str], accounts: list[Any]
) -> Iterator[tuple[Account, int]]:
    for number, count in zip(*np.unique(tags & _ACCOUNT, return_counts=True), strict=True):
        # Account 0 is that of warm-ups.
        for metric in metrics if number else []:
            yield Account(metric, *accounts[int(number) - 1]), int(count)


class Caches:
    """What the simulated caches would hold if consecutive jobs had run in one process."""

    def __init__(self) -> None:
        self._caches: dict[int, Words] = {}  # a row for each set, from its latest line on

    def _replay(self, index: int, shape: tuple[int, int], file: BinaryIO) -> tuple[Words, ...]:
        """The tags of all fills; of those that would have hit; of those that still took a way."""
        filled = np.arange(shape[1]) < _take(file, shape[0])[:, None]
        count = int(filled.sum())
        fills = np.zeros((*shape, 2), np.uint64)
        fills[filled] = _take(file, 2 * count).reshape(count, 2)
        lines, tags = fills[..., 0], fills[..., 1]
        if index not in self._caches:
            self._caches[index] = np.full(shape, _NO_LINE)
        sets = self._caches[index]
        hits, room = np.zeros_like(filled), np.zeros_like(filled)
        for way in np.flatnonzero(filled.any(axis=0)):
            rows = filled[:, way]
            room[rows, way] = sets[rows, -1] == _NO_LINE
            sets[rows], hits[rows, way] = _touch(sets[rows], lines[rows, way])
        sets[filled] = _take(file, count)
        return tags[filled], tags[hits], tags[room & ~hits]

    def go_through(self, path: Path) -> tuple[Counter[Account], Counter[Account]]:
        """The next job's false misses; and those that may be false, if the first job began cold."""
        false: Counter[Account] = Counter()
        doubtful: Counter[Account] = Counter()
        false_tags: list[Words] = []  # for each cache
        with path.open("rb") as file:
            try:
                header = json.loads(file.readline())
                for index, cache in enumerate(header["caches"]):
                    tags, hits, unknown = self._replay(index, (cache["sets"], cache["ways"]), file)
                    # What would have hit in a level above would not have got here.
                    hits = np.concatenate([hits, *(false_tags[at] for at in cache["above"])])
                    false_tags.append(tags[np.isin(tags, hits)])
                    unknown = unknown[~np.isin(unknown, hits)]
                    for counter, found in (false, false_tags[-1]), (doubtful, unknown):
                        counter.update(
                            dict(_by_account(found, cache["metrics"], header["accounts"]))
                        )
            except ValueError:
                raise LabError(
                    f"'{path}' is cut short; delete its folder and simulate again"
                ) from None
        return false, doubtful
