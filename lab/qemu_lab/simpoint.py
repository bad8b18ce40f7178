# SPDX-License-Identifier: GPL-2.0-or-later
"""SimPoint's choice of intervals, and what they say about the whole run.

SimPoint names an interval by its line in the vectors.  So the vectors have an index beside them,
which gives each line's interval and its length.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qemu_lab.errors import LabError
from qemu_lab.files import read_json, write_json, write_text
from qemu_lab.store import Checkpoint

INDEX = "vectors.json"
README = "vectors.README"
_ADVICE = """\
vectors.bb has a line for each interval in vectors.json.  They may differ in length, so SimPoint
3.2 has to weigh them by their instructions.  In this folder, run

    simpoint -loadFVFile vectors.bb -fixedLength off -maxK 30 -saveSimpoints simpoints \\
        -saveSimpointWeights weights

and then simulate its choice, which needs no --from or --to:

    qemu-lab simulate STORE --out DIR --simpoints simpoints --weights weights --plugin cache
"""
_PRINTED = 5e-6  # SimPoint's weights have six digits
_NEGLIGIBLE = 1e-3

Span = tuple[int, int]


@dataclass(frozen=True)
class Vectors:
    folder: Path
    time_us: int  # of the last checkpoint, which tells one store from another
    spans: list[Span]  # of the intervals
    lengths: list[int]  # of each line
    estimated: bool
    only: str | None
    size: int | None  # if the lines are slices, and not intervals
    counts: list[int]  # for slices: the instructions of each interval

    def are_of(self, known: dict[int, Checkpoint]) -> bool:
        last = known.get(self.spans[-1][1])
        return last is not None and last.time_us == self.time_us


def describe_vectors(folder: Path, facts: dict[str, Any], intervals: list[dict[str, Any]]) -> None:
    lines = [{key: i[key] for key in ("from", "to", "instructions", "end")} for i in intervals]
    write_json(folder / INDEX, {**facts, "intervals": lines})
    write_text(folder / README, _ADVICE)


def read_vectors(folder: Path) -> Vectors:
    index = read_json(folder / INDEX)
    try:
        if not (lines := index["intervals"]):
            raise ValueError("no intervals")
        spans = [(int(line["from"]), int(line["to"])) for line in lines]
        lengths = [int(line["instructions"]) for line in lines]
        estimated = any(line["end"] == "bounded" for line in lines)
        size, counts = None, []
        if slices := index.get("slices"):
            spans = [(int(start), int(end)) for start, end, _ in slices["counts"]]
            size, counts = int(slices["size"]), [int(count) for *_, count in slices["counts"]]
            if size < 1 or min(counts) < 0:
                raise ValueError("no slices")
        only = index.get("only")
        return Vectors(folder, index["time-us"], spans, lengths, estimated, only, size, counts)
    except (KeyError, TypeError, ValueError) as error:
        raise LabError(f"'{folder / INDEX}' is not as written: {error!r}") from error


def vector_folders(simpoints: Path) -> list[Path]:
    """SimPoint is run in the vectors' folder, or in the one above."""
    paths = [*simpoints.parent.glob(INDEX)] or sorted(simpoints.parent.glob(f"*/{INDEX}"))
    return [path.parent for path in paths]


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


def read_choice(simpoints: Path, weights: Path) -> dict[int, float]:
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


def check_weights(weights: dict[int, float], vectors: Vectors) -> None:
    """Refuses weights made without -fixedLength off, which are multiples of 1 / intervals."""
    count = len(vectors.lengths)
    counts = [weight * count for weight in weights.values()]
    # With one weight, or two for a few intervals, right weights can be such multiples too.
    telling = len(weights) > 2 or (len(weights) == 2 and count >= 20)
    uneven = not vectors.size and max(vectors.lengths) > 1.01 * min(vectors.lengths)
    if telling and uneven and all(math.isclose(n, round(n), rel_tol=_PRINTED) for n in counts):
        raise LabError(
            "These weights count intervals, which differ in length; "
            f"run SimPoint with -fixedLength off, as '{vectors.folder / README}' says"
        )


def factors(weights: list[float], lengths: list[int], whole: int) -> list[float]:
    """What to multiply each chosen interval's results by, for a run of `whole` instructions.

    A weight is a share of the instructions, so it is the intervals' rates that are averaged.
    """
    pairs = list(zip(weights, lengths, strict=True))
    awake = sum(weight for weight, length in pairs if length)
    if awake < (1 - _NEGLIGIBLE) * sum(weights):
        raise LabError(
            "An interval with no instructions has a weight; run SimPoint with -fixedLength off, "
            "and let another simulator report its 'instructions'"
        )
    return [weight * whole / length if length else 0 for weight, length in pairs]
