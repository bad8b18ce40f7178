# SPDX-License-Identifier: GPL-2.0-or-later
"""Joining xz files into one stream, and taking it apart again, without compressing anew.

ChampSim stops at the end of the first stream, so files that are merely appended will not do.  A
stream is a header, its blocks, an index with the sizes of each block, and a footer.
"""

import os
import struct
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from qemu_lab.errors import LabError
from qemu_lab.files import private

# For each block, its size without padding and that of its contents
Sizes = list[int]

_FLAGS = b"\0\4"  # blocks end with a CRC64
_HEADER = b"\xfd7zXZ\0" + _FLAGS + struct.pack("<I", zlib.crc32(_FLAGS))
_FOOTER = struct.Struct("<II2s2s")
_CHUNK = 1 << 20
START = len(_HEADER)


def _encode(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _encode(number >> 7)
    )


def _decode(data: bytes) -> list[int]:
    numbers, number, shift = [], 0, 0
    for byte in data:
        number, shift = number | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            numbers.append(number)
            number = shift = 0
    return numbers


def _ending(sizes: Sizes) -> bytes:
    index = b"\0" + b"".join(map(_encode, [len(sizes) // 2, *sizes]))
    index += bytes(-len(index) % 4)
    index += struct.pack("<I", zlib.crc32(index))
    back = struct.pack("<I", len(index) // 4 - 1) + _FLAGS
    return index + struct.pack("<I", zlib.crc32(back)) + back + b"YZ"


def length(sizes: Sizes) -> int:
    """That of the blocks in the file."""
    return sum(size + -size % 4 for size in sizes[::2])


def sizes_of(path: Path) -> Sizes:
    with path.open("rb") as file:
        try:
            end = file.seek(-_FOOTER.size, os.SEEK_END)
            file.seek(end - 4 * (_FOOTER.unpack(file.read())[1] + 1))
            _, blocks, *numbers = _decode(ending := file.read())
            sizes = numbers[: 2 * blocks]
            if ending == _ending(sizes) and START + length(sizes) + len(ending) == file.tell():
                return sizes
        except (OSError, ValueError):
            pass
    raise LabError(f"'{path}' is cut short; delete its folder and simulate again")


def _copy(source: Path, offset: int, size: int, target: BinaryIO) -> None:
    with source.open("rb") as file:
        file.seek(offset)
        while size:
            if not (data := file.read(min(size, _CHUNK))):
                raise LabError(f"'{source}' is cut short; simulate again with another --out")
            size -= target.write(data)


def write(path: Path, pieces: Iterable[tuple[Path, int, Sizes]]) -> None:
    """Each piece is a file, where its blocks begin, and their sizes.  This is atomic."""
    draft = path.with_name(f".{path.name}.new")
    all_sizes = []
    with open(draft, "wb", opener=private) as file:
        file.write(_HEADER)
        for source, offset, sizes in pieces:
            _copy(source, offset, length(sizes), file)
            all_sizes += sizes
        file.write(_ending(all_sizes))
    draft.replace(path)
