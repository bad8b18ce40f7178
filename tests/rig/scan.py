# SPDX-License-Identifier: GPL-2.0-or-later
"""The scanner of native recording, and objdump's opinion of the same code."""

import ctypes
import functools
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rig import guests

PAGE = 4096
Isa = tuple[int, int, int, int, int]
EVERYTHING: Isa = (0xFFFFFFFF,) * 5
SSE2: Isa = (0x0781ABFD, 0, 0, 0, 0)

# By objdump's names, so that this does not repeat the scanner's tables.
_MUST_TRAP = re.compile(
    r"(f(?!s )|xsave|xrstor|cpuid|xgetbv|rd(?!ssp)|wr|pushf|popf|lahf|pause|emms|int |iret|lret"
    r"|sysenter|v?rcp|v?rsqrt|x(begin|end|abort|test)|clflush|clwb|v?p?maskmov|vp?gather|enter"
    r"|k[a-z]+ |incssp|rstorssp|saveprevssp|v?dpp|lsl)"
    r"|.*(%mm\d|%zmm|%[xy]mm(1[6-9]|[23]\d)|%k\d|%[c-gs]s(,|$))"
)
_MAY_TRAP = re.compile(r"(int3|hlt|vfn?m(add|sub)(sub|add)?[ps][sd] |vprot|vpclmul.*ymm)")


class _Scan(ctypes.Structure):
    _fields_ = (
        ("traps", ctypes.c_uint16 * PAGE),
        ("count", ctypes.c_uint),
        ("unsafe", ctypes.c_bool),
        ("provisional", ctypes.c_bool),
    )


@dataclass
class Scan:
    traps: list[int]
    unsafe: bool = False
    provisional: bool = False


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(str(guests.built("scanner") / "scan.so"))


def scan(
    before: bytes | None, page: bytes, after: bytes | None, entry: int = -1, isa: Isa = EVERYTHING
) -> Scan:
    assert all(each is None or len(each) == PAGE for each in (before, page, after))
    result = _Scan()
    words = (ctypes.c_uint32 * len(isa))(*isa)
    library().cp_scan_page(words, before, page, after, entry, ctypes.byref(result))
    return Scan(result.traps[: result.count], result.unsafe, result.provisional)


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


def _disassemble(program: Path, start: int, stop: int) -> Iterator[tuple[int, str, bool]]:
    """Each instruction's address and text, and whether it is encoded with EVEX."""
    limits = f"--start-address={start}", f"--stop-address={stop}"
    listing = _output("objdump", "-d", "--insn-width=15", *limits, program)
    for address, code, text in re.findall(r"^ *(\w+):\t(.*)\t([^#<\n]*)", listing, re.MULTILINE):
        yield int(address, 16), text.strip(), code.startswith("62")
        if code.startswith("9b d"):  # It shows fwait as part of the next instruction.
            yield int(address, 16) + 1, text.strip(), False


@dataclass
class Comparison:
    pages: int = 0
    traps: int = 0
    unsafe: list[int] = field(default_factory=list)
    missed: list[str] = field(default_factory=list)
    misplaced: list[str] = field(default_factory=list)
    needless: list[str] = field(default_factory=list)


def compare(program: Path, *, neighbours: bool = True, part: slice = slice(None)) -> Comparison:
    """Scan the pages of a program, or a part of them, with no known entry."""
    pages = code_pages(program)
    chosen = sorted(pages)[part]
    listing = list(_disassemble(program, max(chosen[0] - PAGE, 0), chosen[-1] + 2 * PAGE))
    texts = {address: text for address, text, _ in listing}
    wanted = {address for address, text, evex in listing if evex or _MUST_TRAP.match(text)}
    result = Comparison(len(chosen))
    for start in chosen:
        before, after = (pages.get(start + step) if neighbours else None for step in (-PAGE, PAGE))
        found = scan(before, pages[start], after)
        if found.unsafe:
            result.unsafe.append(start)
            continue
        traps = {start + offset for offset in found.traps}
        result.traps += len(traps)
        for address in sorted(wanted.intersection(range(start, start + PAGE)) ^ traps):
            text = f"{address:x} {texts.get(address)}"
            if address in wanted:
                result.missed.append(text)
            elif address not in texts:
                result.misplaced.append(text)
            elif not _MAY_TRAP.match(texts[address]) and (after or address % PAGE < PAGE - 15):
                result.needless.append(text)
    return result
