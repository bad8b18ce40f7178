# SPDX-License-Identifier: GPL-2.0-or-later
"""Joining the counts of instructions into basic-block vectors, as SimPoint reads them.

A block ends at a branch that any interval has run, or at the end of a page.  So the blocks
depend only on what ran, and not on where the intervals meet.

SimPoint stops reading at a line without a block, and cannot read a line of over 1 MiB.  So the
last id is a dummy block.  An idle interval has it with a count of 1, and a line that would be too
long has it in place of its least-run blocks.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from qemu_lab.errors import LabError
from qemu_lab.files import private

Addresses = NDArray[np.uint64]

_RECORD = np.dtype([("address", "<u8"), ("count", "<u8"), ("branch", "<u8")])
_PAGE_END = np.uint64(0xFFF)
_LAST = np.array([2**64 - 1], np.uint64)
_LINE_MAX = 2**20 - 64  # SimPoint's buffer, less room for the last id


def _read(path: Path) -> NDArray[np.void]:
    if path.stat().st_size % _RECORD.itemsize:
        raise LabError(f"'{path}' is cut short; delete its folder and simulate again")
    return np.fromfile(path, _RECORD)


def _block_ends(addresses: Addresses, branches: Addresses) -> Addresses:
    next_branches = branches[np.searchsorted(branches, addresses)]
    ends: Addresses = np.minimum(next_branches, addresses | _PAGE_END)
    return ends


def _union(known: Addresses, more: Addresses) -> Addresses:
    """Like np.union1d(), but faster, since it makes use of the large `known` being sorted."""
    joined = np.sort(np.concatenate([known, np.sort(more)]), kind="stable")
    distinct: Addresses = np.append(joined[:1], joined[1:][joined[1:] != joined[:-1]])
    return distinct


def _line(vector: NDArray[np.uint64]) -> str:
    places = vector.nonzero()[0]
    words = [f":{place + 1}:{vector[place]} " for place in places]
    hottest = np.argsort(vector[places], kind="stable")[::-1]
    fits = np.cumsum([len(words[at]) for at in hottest]) <= _LINE_MAX
    listed = [words[at] for at in np.sort(hottest[fits])]
    left_out = int(vector[places[hottest[~fits]]].sum())
    if left_out or not words:
        listed.append(f":{len(vector) + 1}:{left_out or 1} ")
    return f"T{''.join(listed)}\n"


def merge(counts: list[Path], vectors: Path, table: Path) -> None:
    """Each file of `counts` is read twice, so that only one has to be in memory at a time."""
    branches, ran = _LAST, _LAST[:0]
    for path in counts:
        records = _read(path)
        branches = _union(branches, records["address"][records["branch"] != 0])
        ran = _union(ran, records["address"][records["count"] != 0])
    blocks, first = np.unique(_block_ends(ran, branches), return_index=True)
    last = np.append(first[1:], len(ran))[: len(first)] - 1

    with open(table, "w", opener=private) as file:
        file.write("id,first,last\n")
        for id, (start, end) in enumerate(zip(ran[first], ran[last], strict=True), 1):
            file.write(f"{id},{start:#x},{end:#x}\n")
        file.write(f"{len(blocks) + 1},{_LAST[0]:#x},{_LAST[0]:#x}\n")
    with open(vectors, "w", opener=private) as file:
        for path in counts:
            records = _read(path)
            records = records[records["count"] != 0]
            vector = np.zeros(len(blocks), np.uint64)
            places = np.searchsorted(blocks, _block_ends(records["address"], branches))
            np.add.at(vector, places, records["count"])
            file.write(_line(vector))
