# SPDX-License-Identifier: GPL-2.0-or-later
"""Choosing the intervals to simulate."""

import math
import re
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from qemu_lab.errors import LabError, UsageError
from qemu_lab.store import Checkpoint, ancestry

Known = dict[int, Checkpoint]


@dataclass(frozen=True)
class Interval:
    start: int
    end: int
    ns: int  # of the guest's time
    instructions: int | None  # as counted while recording
    replay: list[int] | None  # the checkpoints whose logs lead from start to end

    @property
    def span(self) -> tuple[int, int]:
        return self.start, self.end


@dataclass(frozen=True)
class Task:
    interval: Interval
    warm_ups: list[Interval]
    weight: float | None = None


def find(known: Known, name: str) -> Checkpoint:
    if name.isascii() and name.isdigit():
        if int(name) in known:
            return known[int(name)]
        raise LabError(f"The store has no checkpoint {name}")
    for checkpoint in known.values():
        if checkpoint.label == name:
            return checkpoint
    raise LabError(f"The store has no checkpoint labelled '{name}'")


def parse_list(known: Known, text: str, growing: bool) -> set[int]:
    """As qemu-cp has it.  While the store is `growing`, an item may mean nothing yet."""
    ids: set[int] = set()
    for item in map(str.strip, text.split(",")):
        span = re.fullmatch(r"([0-9]+)-([0-9]+)", item)
        if not item or (span and int(span[1]) > int(span[2])):
            raise UsageError(f"'{text}' is not a list such as 0,booted,3-10")
        try:
            if not span:
                ids.add(find(known, item).id)
            elif within := {id for id in known if int(span[1]) <= id <= int(span[2])}:
                ids |= within
            else:
                raise LabError(f"The store has no checkpoint in {item}")
        except LabError:
            if not growing:
                raise
    return ids


def _read_column(path: Path, kind: type[int] | type[float]) -> dict[int, float]:
    """SimPoint writes a value and a cluster on each line."""
    values = {}
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeError as error:
        raise LabError(f"'{path}' is not UTF-8 text: {error}") from error
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            text, cluster = line.split()
            value = kind(text)
            if not 0 <= value < math.inf or int(cluster) in values:
                raise ValueError
            values[int(cluster)] = value
        except ValueError:
            what = "an interval's index" if kind is int else "a weight"
            raise LabError(
                f"'{path}', line {number}: expected {what} and a new cluster's number, not {line!r}"
            ) from None
    return values


def read_simpoints(simpoints: Path, weights: Path) -> dict[int, float]:
    """The weight of each chosen interval, by its index.  They add up to 1."""
    indexes, shares = _read_column(simpoints, int), _read_column(weights, float)
    if odd := indexes.keys() ^ shares.keys():
        raise LabError(f"Cluster {min(odd)} is in only one of '{simpoints}' and '{weights}'")
    if not (total := sum(shares.values())):
        raise LabError(f"'{weights}' has no weight above 0")
    chosen: dict[int, float] = {}
    for cluster, index in indexes.items():
        chosen[int(index)] = chosen.get(int(index), 0) + shares[cluster] / total
    return chosen


def _interval(path: list[Checkpoint]) -> Interval:
    steps = path[1:]
    unbroken = all(after.parent == before.id for before, after in pairwise(path))
    counts = [step.instructions for step in steps if step.instructions]
    return Interval(
        start=path[0].id,
        end=path[-1].id,
        ns=max(path[-1].guest_ns - path[0].guest_ns, 0),
        instructions=sum(counts) if unbroken and len(counts) == len(steps) else None,
        replay=[step.id for step in steps] if unbroken and all(s.exact for s in steps) else None,
    )


@dataclass
class Choice:
    """What the user asked for.  tasks() may be called again as the store grows."""

    first: str | None = None
    last: str | None = None
    checkpoints: str | None = None
    sample: str | None = None
    weights: dict[int, float] | None = None
    warmup: int = 0
    total: int = field(default=0, init=False)  # intervals in the stretch, sampled or not

    def reached_last(self, known: Known) -> bool:
        try:
            return bool(self.last and find(known, self.last))
        except LabError:
            return False

    def _bounds(self, known: Known, growing: bool) -> tuple[list[Checkpoint], list[int]]:
        """The line of checkpoints, and the places in it at which intervals meet."""
        listed = parse_list(known, self.checkpoints, growing) if self.checkpoints else set(known)
        if self.last and (not growing or self.reached_last(known)):
            last = find(known, self.last)
        elif listed:
            last = known[max(listed)]
        else:
            return [], []
        line = ancestry(known, last)
        if self.checkpoints and (
            stray := {i for i in listed if i < last.id} - {c.id for c in line}
        ):
            raise LabError(
                f"Checkpoint {min(stray)} is on another branch than {last.id}; see qemu-cp list"
            )
        return line, [place for place, c in enumerate(line) if c.id in listed or c is last]

    def tasks(self, known: Known, growing: bool = False) -> list[Task]:
        line, places = self._bounds(known, growing)
        first = 0
        if self.first:
            if growing and not parse_list(known, self.first, growing):
                return []
            start = find(known, self.first)
            if growing and (not line or line[-1].id < start.id):
                return []
            if start not in line:
                raise LabError(f"Checkpoint {line[-1].id} does not descend from {start.id}")
            places = sorted({*places, line.index(start)})
            first = places.index(line.index(start))
        intervals = [_interval(line[a : b + 1]) for a, b in pairwise(places)]
        self.total = len(intervals) - first
        weights = self._sample(known, intervals[first:], growing)
        return [
            Task(intervals[at], intervals[max(at - self.warmup, 0) : at], weights[at - first])
            for at in range(first, len(intervals))
            if at - first in weights
        ]

    def _sample(
        self, known: Known, intervals: list[Interval], growing: bool
    ) -> dict[int, float | None]:
        if self.weights:
            if max(self.weights) >= len(intervals) and not growing:
                raise LabError(
                    f"SimPoint chose interval {max(self.weights)}, but there are only "
                    f"{len(intervals)}; choose the same checkpoints as for the vectors"
                )
            return dict(self.weights)
        starts = {interval.start: index for index, interval in enumerate(intervals)}
        if not self.sample:
            return dict.fromkeys(starts.values())
        wanted = parse_list(known, self.sample, growing)
        if not growing and (stray := wanted - starts.keys()):
            raise LabError(f"No chosen interval starts at checkpoint {min(stray)}")
        return dict.fromkeys(starts[id] for id in wanted if id in starts)
