# SPDX-License-Identifier: GPL-2.0-or-later
"""Correcting the misses that a job has only because its caches start empty.

The plugin logs each access whose answer depends on what the caches held before.  Those are run
again here, level by level, on what the jobs before left.  plugins/cache-state.c describes the log.
"""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from qemu_lab.errors import LabError

Words = NDArray[np.uint64]
Flags = NDArray[np.bool_]

_NO_LINE = np.uint64(2**64 - 1)
_MISSED = np.uint64(1 << 24)
_ACCOUNT = np.uint64((1 << 24) - 1)
_NUMBER_SHIFT = np.uint64(25)


@dataclass(frozen=True)
class Account:
    """Whose misses they are."""

    metric: str
    part: int  # counted from the first since the caches were empty
    vcpu: int
    space: str


def _read_log(file: BinaryIO, entries: int) -> Words:
    """A row for each entry, with its line and its tag."""
    return np.frombuffer(file.read(16 * entries), "<u8").reshape(entries, 2)


def _touch(sets: Words, lines: Words) -> tuple[Words, Flags]:
    """Access one line in each set.  Returns the sets after that, and which had a hit."""
    found = sets == lines[:, None]
    # The ways up to the line's own move back by one; after a miss, all do.
    found[:, -1] = True
    ways = found.argmax(axis=1)
    stay = np.arange(sets.shape[1]) > ways[:, None]
    hits = sets[np.arange(len(sets)), ways] == lines
    return np.where(stay, sets, np.column_stack([lines, sets[:, :-1]])), hits


def _replay(sets: Words, lines: Words) -> tuple[Flags, Flags]:
    """Access the lines in their order.  Returns which missed, and which of those had a free way."""
    hits, room = np.zeros((2, len(lines)), np.bool_)
    rows = (lines % np.uint64(len(sets))).astype(np.intp)
    # Sets are independent, so all take their first access at once, then their second, and so on.
    by_row = np.argsort(rows, kind="stable")
    counts = np.bincount(rows)
    counts = counts[counts > 0]
    next_of_row = np.cumsum(counts) - counts
    while len(counts):
        at = by_row[next_of_row]
        before = sets[rows[at]]
        room[at] = before[:, -1] == _NO_LINE
        sets[rows[at]], hits[at] = _touch(before, lines[at])
        next_of_row, counts = next_of_row[counts > 1] + 1, counts[counts > 1] - 1
    return ~hits, room & ~hits


def _by_account(tags: Words, metrics: list[str], accounts: list[Any]) -> Counter[Account]:
    numbers, counts = np.unique(tags & _ACCOUNT, return_counts=True)
    # Account 0 is that of warm-ups.
    return Counter(
        {
            Account(metric, *accounts[int(number) - 1]): int(count)
            for number, count in zip(numbers, counts, strict=True)
            for metric in metrics
            if number
        }
    )


class Caches:
    """What the simulated caches would hold if consecutive jobs had run in one process."""

    def __init__(self) -> None:
        self._caches: dict[int, Words] = {}  # a row for each set, from its latest line on

    def go_through(self, path: Path, follows: bool) -> tuple[Counter[Account], Counter[Account]]:
        """The next job's false misses; and those that may be false, if the first job began cold.

        The first are negative for false hits.  If the job `follows` the last, it needs no warm-up.
        """
        with path.open("rb") as file:
            try:
                header = json.loads(file.readline())
                logs = [_read_log(file, cache["entries"]) for cache in header["caches"]]
            except ValueError:
                raise LabError(
                    f"'{path}' is cut short; delete its folder and simulate again"
                ) from None
        false: Counter[Account] = Counter()
        doubtful: Counter[Account] = Counter()
        ended: list[Words] = []  # for each cache, the accesses that do not get below it
        for index, (cache, log) in enumerate(zip(header["caches"], logs, strict=True)):
            if index not in self._caches:
                self._caches[index] = np.full((cache["sets"], cache["ways"]), _NO_LINE)
            lines, tags = log[cache["warm-up"] if follows else 0 :].T
            numbers = tags >> _NUMBER_SHIFT
            arrives = np.ones(len(tags), np.bool_)
            if cache["above"]:
                arrives = ~np.isin(numbers, np.concatenate([ended[at] for at in cache["above"]]))
            misses, unknown = np.zeros((2, len(tags)), np.bool_)
            misses[arrives], unknown[arrives] = _replay(self._caches[index], lines[arrives])
            ended.append(numbers[~misses & (tags != 0)])
            whose = cache["metrics"], header["accounts"]
            false.update(_by_account(tags[tags & _MISSED != 0], *whose))
            false.subtract(_by_account(tags[misses], *whose))
            doubtful.update(_by_account(tags[unknown], *whose))
        return false, doubtful
