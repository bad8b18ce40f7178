# SPDX-License-Identifier: GPL-2.0-or-later
"""Keeping each instruction of a ChampSim trace once: in its interval's file, or in the whole.

The pieces are deleted only once the whole and its index are there, and are put back before those
are deleted.  So an interruption loses nothing.
"""

from pathlib import Path

from qemu_lab import xz
from qemu_lab.files import read_json, write_json

PATTERN = "cpu*.champsim.xz"
INDEX = ".traces.json"  # for each trace, the folders of its pieces and the sizes of their blocks


def _take_apart(out: Path, index: dict[str, dict[str, xz.Sizes]]) -> None:
    for name, pieces in index.items():
        offset = xz.START
        for folder, sizes in pieces.items():
            # An interval that has been simulated again has a newer one.
            if (out / folder).is_dir() and not (out / folder / name).exists():
                xz.write(out / folder / name, [(out / name, offset, sizes)])
            offset += xz.length(sizes)


def is_kept(out: Path) -> bool:
    """False if the user has moved a joined trace away, which has taken its pieces with it."""
    return not (out / INDEX).exists() or all((out / n).exists() for n in read_json(out / INDEX))


def joined_folders(out: Path) -> set[Path]:
    return {out / folder for pieces in read_json(out / INDEX).values() for folder in pieces}


def join(out: Path, folders: list[Path]) -> None:
    """Makes the traces in `out` those of just these folders."""
    if (out / INDEX).exists():
        if joined_folders(out) == set(folders) and not any(any(f.glob(PATTERN)) for f in folders):
            return
        _take_apart(out, read_json(out / INDEX))
        (out / INDEX).unlink()
    for stale in out.glob(PATTERN):
        stale.unlink()
    pieces: dict[str, dict[Path, xz.Sizes]] = {}
    for piece in (piece for folder in folders for piece in folder.glob(PATTERN)):
        pieces.setdefault(piece.name, {})[piece] = xz.sizes_of(piece)
    if not pieces:
        return
    for name, sizes in pieces.items():
        xz.write(out / name, [(piece, xz.START, sizes[piece]) for piece in sizes])
    index = {
        name: {str(piece.parent.relative_to(out)): sizes[piece] for piece in sizes}
        for name, sizes in pieces.items()
    }
    write_json(out / INDEX, index)
    for sizes in pieces.values():
        for piece in sizes:
            piece.unlink()
