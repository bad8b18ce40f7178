# SPDX-License-Identifier: GPL-2.0-or-later
"""Choosing the slices that stand for a whole run: --sample simpoint.

As in SimPoint, the slices' basic-block vectors are clustered, and the slice nearest to each centre
gets its cluster's share of the instructions.  These things differ, all for the sake of accuracy:

- There are as many clusters as the budget allows, and not as few as describe the phases.
- The counts are flattened by roots, or a hot loop would hide the code that makes the misses.
- The same code may go on to other data.  So the reuse plugin's counts are coordinates too, and so
  is a slice's place in the run.
"""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.decomposition import TruncatedSVD
from threadpoolctl import threadpool_limits

from qemu_lab.files import write_text
from qemu_lab.job import Outcome
from qemu_lab.results import VECTORS
from qemu_lab.task import WARM_UP_INSTRUCTIONS

Floats = NDArray[np.float64]
Indexes = NDArray[np.intp]

_SLICES = 2000  # by default, at least
_SIZES = 100_000, 100_000_000
_CLUSTERS = 5, 100
_CLUSTERS_OF_SHORT_RUNS = 30  # Those could afford too few after their warm-ups.
_POWERS = 1 / 2, 1 / 4
_DIMENSIONS = 30  # for each power
_RARE = 1e-4  # for each instruction
_PLACE = 0.4  # the distance from the first slice to the last; each power's points spread by 1
# Of the instructions, for the slices and their warm-ups.  Some of those will turn out too short.
_BUDGET = 0.085
_WARM_UP = 30_000_000  # which mostly fills a second-level cache


def is_short(instructions: int) -> bool:
    """Would a cache's warm-ups take as long as the whole run?"""
    return instructions < _SLICES * _SIZES[0]


def slice_size(instructions: int) -> int:
    """A round number."""
    wanted = min(max(instructions // _SLICES, _SIZES[0]), _SIZES[1])
    unit: int = 10 ** int(math.log10(wanted))
    return max(step * unit for step in (1, 2, 5) if step * unit <= wanted)


def _read(path: Path) -> sparse.csr_matrix:
    with path.open() as file:
        rows = [np.fromstring(line[1:].replace(":", " "), np.int64, sep=" ") for line in file]
    pairs = np.concatenate(rows).reshape(-1, 2)
    starts = np.cumsum([0, *(len(row) // 2 for row in rows)])
    return sparse.csr_matrix((pairs[:, 1].astype(np.float64), pairs[:, 0], starts))


def _points(vectors: sparse.csr_matrix, lengths: Floats, reuse: Floats) -> Floats:
    shares = sparse.diags(1 / lengths) @ vectors
    columns = [_PLACE * np.linspace(0, 1, len(lengths))[:, None]]
    rates = reuse / lengths[:, None]
    # A rate that hardly varies, or is negligible, must not be blown up to the same spread.
    columns.append(rates / np.maximum(rates.std(axis=0), np.maximum(rates.mean(axis=0) / 4, _RARE)))
    for power in _POWERS:
        points = shares.power(power)
        if min(points.shape) > _DIMENSIONS:
            points = TruncatedSVD(_DIMENSIONS, random_state=0).fit_transform(points)
        else:
            points = points.toarray()
        columns.append(points / max(math.sqrt(points.var(axis=0).sum()), 1e-6))
    return np.hstack(columns)


def _cluster(points: Floats, lengths: Floats, count: int) -> tuple[Indexes, Floats]:
    """The slice that stands for each cluster, and that cluster's instructions."""
    means = KMeans(count, n_init=10, random_state=0).fit(points, sample_weight=lengths)
    distances = means.transform(points)
    members = [np.flatnonzero(means.labels_ == label) for label in np.unique(means.labels_)]
    chosen = [among[distances[among, means.labels_[among[0]]].argmin()] for among in members]
    return np.array(chosen), np.array([lengths[among].sum() for among in members])


def _count(budget: float, size: float) -> int:
    count = max(budget / (size + _WARM_UP), min(budget / size, _CLUSTERS_OF_SHORT_RUNS))
    return min(max(int(count), _CLUSTERS[0]), _CLUSTERS[1])


def choose(
    profile: Path, slices: list[Outcome], clusters: int | None
) -> tuple[dict[int, float], int]:
    """The weights by the slices' indexes, and the instructions to warm each up with at first.

    The choice is also written beside the vectors in `profile`, as SimPoint would write it.
    """
    lengths = np.array([each["instructions"] for each in slices], np.float64)
    reuse = np.array([list(each["metrics"].values()) for each in slices], np.float64)
    budget, size = _BUDGET * lengths.sum(), lengths[0]
    count = min(clusters or _count(budget, size), len(lengths))
    # Threads would add in any order, and so might choose otherwise when the run is resumed.
    with threadpool_limits(1), np.errstate(invalid="ignore", divide="ignore"):
        points = _points(_read(profile / VECTORS), lengths, reuse)
        chosen, shares = _cluster(points, lengths, count)
    choice = dict(sorted(zip(chosen.tolist(), (shares / shares.sum()).tolist(), strict=True)))
    for name, column in ("simpoints", choice), ("weights", choice.values()):
        write_text(profile / name, "".join(f"{v} {at}\n" for at, v in enumerate(column)))
    return choice, int(max(min(budget / len(choice) - size, WARM_UP_INSTRUCTIONS), size))
