# SPDX-License-Identifier: GPL-2.0-or-later
"""The scanner of native recording, and objdump's opinion of the same code."""

import ctypes
import functools
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rig import guests

PAGE = 4096
Isa = tuple[int, int, int, int, int, int]
EVERYTHING: Isa = (0xFFFFFFFF,) * 6
SSE2: Isa = (0x0781ABFD, 0, 0, 0, 0, 0)  # and x87 does not trap

# By objdump's names, so that this does not repeat the scanner's tables.
_FOR_TCG = re.compile(
    r"(fn(st|save|clex|init)|fxsave|fxrstor|xsave|xrstor|cpuid|xgetbv|rd(?!ssp|tsc$)|wr|pushf|popf"
    r"|lahf|emms|int |iret|lret|sysenter|v?rcp|v?rsqrt|x(begin|end|abort|test)|clflush|clwb"
    r"|v?p?maskmov|vp?gather|enter|k[a-z]+ |incssp|rstorssp|saveprevssp|v?dpp|lsl"
    r"|vfn?m(add|sub)(sub|add)?[ps][sd] |vprot|vpclmul.*ymm)"
    r"|.*(%mm\d|%zmm|%[xy]mm(1[6-9]|[23]\d)|%k\d|%[c-gs]s(,|$))"
)


class Scan(NamedTuple):
    refused: bool = False
    guessed_start: bool = False
    open_end: bool = False


class _Scan(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_bool) for name in Scan._fields)


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(str(guests.built("scanner") / "scan.so"))


def scan(
    before: bytes | None, page: bytes, after: bytes | None, entry: int = -1, isa: Isa = EVERYTHING
) -> Scan:
    assert all(each is None or len(each) == PAGE for each in (before, page, after))
    library().cp_scan_page.restype = _Scan
    result = library().cp_scan_page((ctypes.c_uint32 * len(isa))(*isa), before, page, after, entry)
    return Scan(*(getattr(result, name) for name in Scan._fields))


def copy_loop(page: bytes, entry: int, shift: int) -> bytes | None:
    assert len(page) == PAGE
    isa, copy = (ctypes.c_uint32 * len(EVERYTHING))(*EVERYTHING), ctypes.create_string_buffer(PAGE)
    library().cp_copy_loop.restype = ctypes.c_bool
    made = library().cp_copy_loop(isa, page, entry, ctypes.c_int64(shift), copy)
    return copy.raw if made else None


def _output(*argv: str | Path) -> str:
    return subprocess.check_output(argv, text=True)


def code_pages(program: Path) -> dict[int, bytes]:
    """The pages that are mapped executable, by their addresses."""
    data = program.read_bytes()
    pages = {}
    segment = r"LOAD +(\w+) (\w+) \w+ (\w+) \w+ R.E"
    for numbers in re.findall(segment, _output("readelf", "-lW", program)):
        offset, address, size = (int(number, 16) for number in numbers)
        for start in range(address & -PAGE, address + size, PAGE):
            first = start - address + offset
            pages[start] = data[first : first + PAGE].ljust(PAGE, b"\0")
    return pages


def _for_tcg(program: Path) -> Iterator[int]:
    listing = _output("objdump", "-d", "--insn-width=15", program)
    for address, code, text in re.findall(r"^ *(\w+):\t(.*)\t([^#<\n]*)", listing, re.MULTILINE):
        # 62 is EVEX.  It shows fwait and an instruction that does not wait as one.
        if code.startswith(("62", "9b d")) or _FOR_TCG.match(text.strip()):
            yield int(address, 16)


class Comparison(NamedTuple):
    """Sets of pages, by their addresses."""

    refused: set[int]
    for_tcg: set[int]


def compare(program: Path, *, neighbours: bool = True) -> Comparison:
    """Scan the pages of a program, with no known entry."""
    pages = code_pages(program)
    refused = set()
    for start, page in pages.items():
        before, after = (pages.get(start + step) if neighbours else None for step in (-PAGE, PAGE))
        if scan(before, page, after).refused:
            refused.add(start)
    return Comparison(refused, {address & -PAGE for address in _for_tcg(program)})
