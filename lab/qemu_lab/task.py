# SPDX-License-Identifier: GPL-2.0-or-later
"""The pieces into which a recording is divided for its simulation."""

from dataclasses import dataclass
from typing import Literal, Protocol

from qemu_lab.store import Checkpoint

Known = dict[int, Checkpoint]


@dataclass(frozen=True)
class Interval:
    start: int
    end: int
    ns: int  # of the guest's time
    recording_ns: int
    instructions: int | None  # as counted while recording
    replay: list[int] | None  # the checkpoints whose replay logs lead from start to end

    @property
    def span(self) -> tuple[int, int]:
        return self.start, self.end


@dataclass(frozen=True)
class Part:
    """What gets one entry in the results: an interval, or a slice."""

    key: int  # the interval's start, or the slice's index
    interval: Interval  # for a slice, the checkpoints around it, and its share of their time
    weight: float | None = None
    position: int | None = None  # the selected instructions before it, if they are known
    length: int | None = None  # only a slice has one


@dataclass(frozen=True)
class Task:
    """What one job does: an interval, or the slices that begin in it."""

    track: list[Interval]  # all up to the last that is chosen; earlier ones can warm up
    at: int
    parts: tuple[Part, ...]
    follows: bool = False  # it begins where the task before it ends

    @property
    def interval(self) -> Interval:
        return self.track[self.at]


@dataclass(frozen=True)
class Step:
    """So many selected instructions of a job's replay, or all that are left."""

    kind: Literal["skip", "warm", "count"]
    instructions: int | None
    key: int | None = None  # of the slice that is counted


@dataclass(frozen=True)
class Route:
    """How a job gets through its task.  It loads the checkpoint that this starts at."""

    warm_ups: list[Interval]
    interval: Interval
    steps: list[Step]  # through the interval; without any, all of it is counted
    from_origin: list[int]  # the parts whose warm-up is all that was recorded before them

    @property
    def start(self) -> int:
        return [*self.warm_ups, self.interval][0].start


class Plan(Protocol):
    """A way to divide a recording."""

    whole: int  # the instructions that the parts' weights are shares of
    warm_up: int  # the instructions of a first attempt at a warm-up

    @property
    def slices(self) -> dict[str, object] | None:
        """What it takes to cut the same slices again."""

    @property
    def chosen(self) -> list[int] | None:
        """Which of them are simulated, if not all."""

    def reached_last(self, known: Known) -> bool: ...

    def tasks(self, known: Known, growing: bool = False) -> list[Task]:
        """This may be called again as the store grows."""

    def route(self, task: Task, instructions: dict[int, int], earlier: int) -> Route:
        """Warm each part up with its `instructions`, or with so many `earlier` parts."""


WARM_UP_INSTRUCTIONS = 100_000_000


def warm_ups(track: list[Interval], at: int, instructions: int) -> list[Interval]:
    """Enough of the intervals before `at` to hold so many instructions."""
    first, covered = at, 0
    while first and covered < instructions:
        first -= 1
        # Without a count, guess one a nanosecond.
        before = track[first]
        covered += before.ns if before.instructions is None else before.instructions
    return track[first:at]
