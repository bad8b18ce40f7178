# SPDX-License-Identifier: GPL-2.0-or-later
"""Joining the counts of instructions into basic-block vectors, as SimPoint reads them.

A block ends at a branch that any interval has run, or at the end of a page.  So the blocks
depend only on what ran, and not on where the intervals meet.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from qemu_lab.errors import LabError

Addresses = NDArray[np.uint64]

_RECORD = np.dtype([("address", "<u8"), ("count", "<u8"), ("branch", "<u8")])
_PAGE_END = np.uint64(0xFFF)
_LAST = np.array([2**64 - 1], np.uint64)


def _read(path: Path) -> NDArray[np.void]:
    if path.stat().st_size % _RECORD.itemsize:
        raise LabError(f"'{path}' is cut short; delete its folder and simulate again")
    return np.fromfile(path, _RECORD)


def _block_ends(addresses: Addresses, branches: Addresses) -> Addresses:
    ends: Addresses = np.minimum(
        branches[np.searchsorted(branches, addresses)], addresses | _PAGE_END
    )
    return ends


def merge(counts: list[Path], vectors: Path, table: Path) -> None:
    """Each file is read twice, so that memory does not grow with their number."""
    branches, ran = _LAST, _LAST[:0]
    for path in counts:
        records = _read(path)
        branches = np.union1d(branches, records["address"][records["branch"] != 0])
        ran = np.union1d(ran, records["address"][records["count"] != 0])
    blocks, first = np.unique(_block_ends(ran, branches), return_index=True)
    last = np.append(first[1:], len(ran))[: len(first)] - 1

    with table.open("w") as file:
        file.write("id,first,last\n")
        for id, (start, end) in enumerate(zip(ran[first], ran[last], strict=True), 1):
            file.write(f"{id},{start:#x},{end:#x}\n")
    with vectors.open("w") as file:
        for path in counts:
            records = _read(path)
            records = records[records["count"] != 0]
            vector = np.zeros(len(blocks), np.uint64)
            places = np.searchsorted(blocks, _block_ends(records["address"], branches))
            np.add.at(vector, places, records["count"])
            file.write("T" + "".join(f":{i + 1}:{vector[i]} " for i in vector.nonzero()[0]) + "\n")
