# SPDX-License-Identifier: GPL-2.0-or-later
"""Choosing the intervals to simulate."""

import re
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from qemu_lab import simpoint
from qemu_lab.errors import LabError, UsageError
from qemu_lab.store import Checkpoint, ancestry, recording_ns
from qemu_lab.task import WARM_UP_INSTRUCTIONS, Interval, Known, Part, Route, Task, warm_ups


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
    """Parses a list in qemu-cp's syntax.  While the store is `growing`, an item may match none."""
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


def _interval(path: list[Checkpoint]) -> Interval:
    steps = path[1:]
    unbroken = all(after.parent == before.id for before, after in pairwise(path))
    # An exact recording leaves the count out where it is 0, and where only a replay can tell.
    counted = all(step.instructions or (step.exact and not step.native) for step in steps)
    instructions = sum(step.instructions or 0 for step in steps)
    return Interval(
        start=path[0].id,
        end=path[-1].id,
        ns=max(path[-1].guest_ns - path[0].guest_ns, 0),
        recording_ns=recording_ns(path),
        instructions=instructions if unbroken and counted else None,
        replay=[step.id for step in steps] if unbroken and all(s.exact for s in steps) else None,
    )


@dataclass
class Choice:
    """What the user asked for, and the Plan of whole intervals."""

    first: str | None = None  # --from
    last: str | None = None  # --to
    checkpoints: str | None = None
    starts_at: str | None = None  # --intervals
    weights: dict[int, float] | None = None  # SimPoint's, by the interval's index
    vectors: list[simpoint.Vectors] = field(default_factory=list)  # SimPoint read one of these
    estimate: bool = False
    only: str | None = None  # which the vectors must have been made with too
    whole: int = field(default=0, init=False)
    warm_up: int = field(default=WARM_UP_INSTRUCTIONS, init=False)
    slices: None = field(default=None, init=False)
    chosen: None = field(default=None, init=False)

    def reached_last(self, known: Known) -> bool:
        try:
            return bool(self.last and find(known, self.last))
        except LabError:
            return False

    def _cuts(self, known: Known, growing: bool) -> tuple[list[Checkpoint], list[int]]:
        """The last chosen checkpoint's ancestry, and the indexes in it at which intervals meet."""
        listed = parse_list(known, self.checkpoints, growing) if self.checkpoints else set(known)
        if self.last and (not growing or self.reached_last(known)):
            last = find(known, self.last)
        elif listed:
            last = known[max(listed)]
        else:
            return [], []
        ancestors = ancestry(known, last)
        stray = {id for id in listed if id < last.id} - {c.id for c in ancestors}
        if self.checkpoints and stray:
            raise LabError(
                f"Checkpoint {min(stray)} is on another branch than {last.id}; see qemu-cp list"
            )
        return ancestors, [at for at, c in enumerate(ancestors) if c.id in listed or c is last]

    def stretch(self, known: Known, growing: bool) -> tuple[list[Interval], int]:
        """All intervals up to --to, and the index of the first chosen; earlier ones warm up."""
        ancestors, places = self._cuts(known, growing)
        first = 0
        if self.first:
            if growing and not parse_list(known, self.first, growing):
                return [], 0
            start = find(known, self.first)
            if growing and (not ancestors or ancestors[-1].id < start.id):
                return [], 0
            if start not in ancestors:
                raise LabError(f"Checkpoint {ancestors[-1].id} does not descend from {start.id}")
            places = sorted({*places, ancestors.index(start)})
            first = places.index(ancestors.index(start))
        if places:
            first += places[0]
            places = [*range(places[0]), *places]
        return [_interval(ancestors[a : b + 1]) for a, b in pairwise(places)], first

    def tasks(self, known: Known, growing: bool = False) -> list[Task]:
        if self.weights:
            return self._simpoints(known, self.weights)
        intervals, first = self.stretch(known, growing)
        starts = {interval.start: at for at, interval in enumerate(intervals) if at >= first}
        wanted = parse_list(known, self.starts_at, growing) if self.starts_at else set(starts)
        if not growing and (stray := wanted - starts.keys()):
            raise LabError(f"No chosen interval starts at checkpoint {min(stray)}")
        places = [at for start, at in starts.items() if start in wanted]
        return _tasks(intervals, {at: Part(intervals[at].start, intervals[at]) for at in places})

    def route(self, task: Task, instructions: dict[int, int], earlier: int) -> Route:
        key = task.interval.start
        before = warm_ups(task.track, task.at, instructions.get(key, 0))
        before = before or task.track[max(task.at - earlier, 0) : task.at]
        return Route(before, task.interval, [], [key] * (len(before) == task.at))

    def _simpoints(self, known: Known, weights: dict[int, float]) -> list[Task]:
        intervals, first = self.stretch(known, False)
        spans = [interval.span for interval in intervals[first:]]
        if vectors := self.chosen_vectors(known):
            spans = vectors.spans
            intervals = around(known, spans)
        if max(weights) >= len(spans):
            raise LabError(
                f"SimPoint chose interval {max(weights)}, but there are only {len(spans)}; "
                "give the folder of its vectors as --vectors"
            )
        counted = not self.only and all(i.instructions is not None for i in intervals[first:])
        if vectors:
            simpoint.check_weights(weights, vectors)
            lengths = vectors.lengths
        elif (self.first or self.checkpoints) and counted:
            lengths = [i.instructions or 0 for i in intervals[first:]]
        else:
            raise LabError(
                "It is unknown which intervals SimPoint's choice is of, and how long they are; "
                "give the folder of this store's vectors.bb as --vectors, or for vectors of your "
                "own of an exact recording without --native, their first checkpoint as --from"
            )
        *positions, self.whole = accumulate(lengths, initial=0)
        places = {interval.span: at for at, interval in enumerate(intervals)}
        parts = {}
        for index, weight in sorted(weights.items()):
            at = places[spans[index]]
            parts[at] = Part(intervals[at].start, intervals[at], weight, positions[index])
        return _tasks(intervals, parts)

    def chosen_vectors(self, known: Known) -> simpoint.Vectors | None:
        """Picks those made from this store, and from the intervals that the user names, if any."""
        named = None
        if self.first or self.last or self.checkpoints:
            intervals, first = self.stretch(known, False)
            named = [interval.span for interval in intervals[first:]]
        ours = [vectors for vectors in self.vectors if vectors.are_of(known)]
        fitting = [vectors for vectors in ours if named in (None, vectors.spans)]
        if self.vectors and not ours:
            raise LabError(
                f"The vectors in '{self.vectors[0].folder}' are of another store, or of "
                "checkpoints that were pruned; give the right folder as --vectors"
            )
        if ours and not fitting:
            raise LabError(
                f"The vectors in '{ours[0].folder}' are of other intervals; "
                "leave out --from, --to and --checkpoints"
            )
        for other in fitting:
            if (other.spans, other.size) != (fitting[0].spans, fitting[0].size):
                raise LabError(
                    f"Both '{fitting[0].folder}' and '{other.folder}' have vectors; "
                    "give the one that SimPoint read as --vectors"
                )
            if other.estimated and not self.estimate:
                raise LabError(f"The vectors in '{other.folder}' are estimates; give --estimate")
            if other.only != self.only:
                made = f"with --only {other.only}" if other.only else "without --only"
                raise LabError(f"The vectors in '{other.folder}' were made {made}; do the same")
        return fitting[0] if fitting else None


def _tasks(track: list[Interval], parts: dict[int, Part]) -> list[Task]:
    return [Task(track, at, (part,), at - 1 in parts) for at, part in parts.items()]


def around(known: Known, spans: list[simpoint.Span]) -> list[Interval]:
    """The intervals of `spans`, and all that come before and between them, for warm-ups."""
    ancestors = ancestry(known, known[spans[-1][1]])
    places = {checkpoint.id: place for place, checkpoint in enumerate(ancestors)}
    if pruned := {id for span in spans for id in span} - places.keys():
        raise LabError(f"Checkpoint {min(pruned)} was pruned after the vectors were made")
    inside = {place for start, end in spans for place in range(places[start] + 1, places[end])}
    cuts = [place for place in places.values() if place not in inside]
    return [_interval(ancestors[a : b + 1]) for a, b in pairwise(cuts)]
