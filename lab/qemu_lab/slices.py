# SPDX-License-Identifier: GPL-2.0-or-later
"""Cutting an exact recording every so many instructions, whatever its checkpoints.

A position is a number of selected instructions, and stands for the moment just after the last of
them.  So what is not selected belongs to one slice too, which matters to the caches.
"""

from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import accumulate, groupby, pairwise

from qemu_lab.errors import LabError
from qemu_lab.task import WARM_UP_INSTRUCTIONS, Interval, Known, Part, Route, Step, Task, warm_ups

SLICES_MAX = 100_000


def require_exact(intervals: list[Interval]) -> None:
    for interval in intervals:
        if not interval.replay:
            raise LabError(
                f"The interval from checkpoint {interval.start} to {interval.end} has no replay "
                "log, so it cannot be cut into slices; record with --exact, and prune nothing"
            )


@dataclass
class Slices:
    track: list[Interval]
    counts: list[int]  # the selected instructions of the last intervals, which are the chosen
    size: int
    alone: bool  # each slice needs a job of its own
    weights: dict[int, float] | None = None  # of the chosen slices, by their index
    warm_up: int = WARM_UP_INSTRUCTIONS
    whole: int = field(init=False)

    def __post_init__(self) -> None:
        self._first = len(self.track) - len(self.counts)
        self._chosen = self.track[self._first :]
        self._positions = list(accumulate(self.counts, initial=0))  # of the checkpoints
        self.whole = self._positions[-1]
        self.count = -(-self.whole // self.size)
        if not self.count:
            raise LabError("The chosen checkpoints have no instruction between them to slice")
        if self.count > SLICES_MAX:
            raise LabError(
                f"{self.whole:,} instructions would make {self.count:,} slices, and the limit is "
                f"{SLICES_MAX:,}; give a --slice of at least {-(-self.whole // SLICES_MAX)}"
            )
        if self.weights and max(self.weights) >= self.count:
            raise LabError(
                f"SimPoint chose slice {max(self.weights)}, but there are only {self.count}"
            )

    @property
    def slices(self) -> dict[str, object]:
        counts = [[*i.span, count] for i, count in zip(self._chosen, self.counts, strict=True)]
        return {"size": self.size, "counts": counts}

    @property
    def chosen(self) -> list[int] | None:
        return sorted(self.weights) if self.weights else None

    def reached_last(self, known: Known) -> bool:
        return True

    def _holder(self, position: int) -> int:
        """The index in `counts` of the interval in which that moment is."""
        return max(bisect_left(self._positions, position) - 1, 0)

    def _around(self, start: int, end: int) -> Interval:
        first = self._holder(start)
        last = len(self.counts) - 1 if end == self.whole else self._holder(end)
        ns = recording_ns = 0.0
        for at in range(first, last + 1):
            inside = min(end, self._positions[at + 1]) - max(start, self._positions[at])
            share = inside / self.counts[at] if self.counts[at] else 1
            ns += share * self._chosen[at].ns
            recording_ns += share * self._chosen[at].recording_ns
        passed = self._chosen[first : last + 1]
        replay = [id for interval in passed for id in interval.replay or []]
        return Interval(passed[0].start, replay[-1], round(ns), round(recording_ns), None, replay)

    def _bounds(self, index: int) -> tuple[int, int]:
        return index * self.size, min((index + 1) * self.size, self.whole)

    def _part(self, index: int) -> Part:
        start, end = self._bounds(index)
        weight = self.weights[index] if self.weights else None
        return Part(index, self._around(start, end), weight, start, end - start)

    def tasks(self, known: Known, growing: bool = False) -> list[Task]:
        """To get to a slice, a job has to replay what is before it, so it does those too."""
        indexes = sorted(self.weights or range(self.count))
        following = {after for before, after in pairwise(indexes) if after == before + 1}
        tasks = []
        for at, within in groupby(indexes, lambda index: self._holder(index * self.size)):
            parts = tuple(map(self._part, within))
            for batch in [(part,) for part in parts] if self.alone else [parts]:
                tasks.append(Task(self.track, self._first + at, batch, batch[0].key in following))
        return tasks

    def route(self, task: Task, instructions: dict[int, int], earlier: int) -> Route:
        def warm_from(part: Part) -> int:
            return (part.key - earlier) * self.size - instructions.get(part.key, 0)

        # A later slice's long warm-up may begin before that of the first.
        begins = list(accumulate(map(warm_from, task.parts[::-1]), min))[::-1]
        before = warm_ups(self.track, self._first, -begins[0])
        position = self._positions[self._holder(begins[0])]
        steps, from_origin = [], []
        warm_all = len(before) == self._first
        for part, begin in zip(task.parts, begins, strict=True):
            start, end = self._bounds(part.key)
            if begin > position:
                steps.append(Step("skip", begin - position))
                position, warm_all = begin, False
            if start > position:
                steps.append(Step("warm", start - position))
            steps.append(Step("count", None if end == self.whole else end - start, part.key))
            from_origin += [part.key] * warm_all
            position = end
        return Route(before, self._around(max(begins[0], 0), position), steps, from_origin)
