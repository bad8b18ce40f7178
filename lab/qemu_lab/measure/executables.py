# SPDX-License-Identifier: GPL-2.0-or-later
"""Finding out which other files it takes to start a program."""

import os
import re
import shutil
import struct
import subprocess
from pathlib import Path

from qemu_lab import arch
from qemu_lab.errors import LabError

_ELF = b"\x7fELF"
# By the file's class and machine
_ARCHES = {(1, 3): arch.X86, (1, 62): arch.X86, (2, 62): arch.X86}
_ARCHES |= {(2, 183): arch.ARM, (2, 243): arch.RISCV}
_OTHERS = {8: "MIPS", 20: "PowerPC", 21: "PowerPC", 22: "s390", 40: "32-bit Arm", 258: "LoongArch"}
_OTHERS |= {183: "another kind of AArch64", 243: "32-bit RISC-V"}
_DYNAMIC, _INTERPRETER = 2, 3
# By the file's class: where its program headers are, and how many; and each one's type and place
_FORMATS = {1: ("<28xI10xHH", "<II8xI"), 2: ("<32xQ14xHH", "<I4xQ16xQ")}
_FIRST_LINE_MAX = 256
_LISTED = re.compile(rb"^\t(?:.* => )?(.*/.*) \(0x[0-9a-f]+\)$", re.M)
_NOT_FOUND = re.compile(rb"^\t(.*) => not found$", re.M)


def find(name: str) -> Path:
    """As a shell would."""
    if "/" in name and not os.path.isfile(name):
        raise LabError(
            f"The program '{name}' {'is no file' if os.path.exists(name) else 'does not exist'}"
        )
    if found := shutil.which(name):
        return Path(found).absolute()
    if "/" in name:
        raise LabError(f"The program '{name}' is not executable")
    hint = f"; for the one in this folder, write ./{name}" if os.path.isfile(name) else ""
    raise LabError(f"There is no program '{name}' in PATH{hint}")


def is_elf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_ELF)) == _ELF


def _invalid(path: Path) -> LabError:
    return LabError(f"'{path}' is cut short, or not a valid ELF file")


def arch_of(path: Path) -> str:
    """The guest that it needs.  A script's interpreter is the host's."""
    if not is_elf(path):
        return arch.X86
    with path.open("rb") as file:
        if len(header := file.read(20)) < 20 or header[4] not in _FORMATS:
            raise _invalid(path)
    big_endian = header[5] == 2
    machine = int.from_bytes(header[18:], "big" if big_endian else "little")
    if big_endian or (header[4], machine) not in _ARCHES:
        name = _OTHERS.get(machine, f"ELF machine {machine}")
        raise LabError(f"'{path}' is built for {name}; there are guests for {', '.join(arch.ALL)}")
    return _ARCHES[header[4], machine]


def _segments(path: Path) -> dict[int, bytes]:
    """The start of those that we look at, by their type."""
    with path.open("rb") as file:
        header = file.read(64)
        try:
            table, entry = _FORMATS[header[4]]
            offset, size, count = struct.unpack_from(table, header)
            file.seek(offset)
            data = file.read(size * count)
            found = [struct.unpack_from(entry, data, at * size) for at in range(count)]
            return {
                kind: os.pread(file.fileno(), min(length, 4096), place)
                for kind, place, length in found
                if kind in (_DYNAMIC, _INTERPRETER)
            }
        except (struct.error, LookupError, OverflowError, ValueError):
            raise _invalid(path) from None


def _libraries(path: Path) -> list[Path]:
    built_for, segments = arch_of(path), _segments(path)
    # Only the host's own loader can tell which libraries a program needs.
    if built_for != arch.X86 and _INTERPRETER in segments:
        raise LabError(f"'{path}' is for {built_for} and needs libraries; link it with -static")
    if built_for != arch.X86 or _DYNAMIC not in segments:
        return []
    loader = Path(os.fsdecode(segments.get(_INTERPRETER, b"").partition(b"\0")[0]))
    if _INTERPRETER in segments and not loader.exists():
        raise LabError(f"'{path}' needs the dynamic loader '{loader}', which does not exist")
    # The loader must not choose a build of a library that the guest's CPU cannot run.
    env = {"PATH": os.defpath, "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX512F"}
    env["LD_LIBRARY_PATH"] = os.environ.get("LD_LIBRARY_PATH", "")
    lister = [str(loader), "--list"] if _INTERPRETER in segments else ["ldd"]
    done = subprocess.run([*lister, path.resolve()], capture_output=True, env=env)
    if missing := _NOT_FOUND.search(done.stdout):
        raise LabError(f"'{path}' needs the library {os.fsdecode(missing[1])}, which is not found")
    if done.returncode and _INTERPRETER in segments:
        cause = done.stderr.decode(errors="replace").strip().removeprefix(f"{path.resolve()}: ")
        raise LabError(f"'{path}' cannot start on the host either: {cause}")
    found = [Path(os.fsdecode(name)).absolute() for name in _LISTED.findall(done.stdout)]
    # The C library reads the first, and opens the second when a thread exits.
    more = [Path("/etc/ld.so.cache"), *(library.with_name("libgcc_s.so.1") for library in found)]
    return [*found, *[loader] * (_INTERPRETER in segments), *filter(Path.exists, more)]


def needs(path: Path, depth: int = 0) -> list[Path]:
    """A program's libraries; or a script's interpreter, and what that needs."""
    if is_elf(path):
        return _libraries(path)
    with path.open("rb") as file:
        line = os.fsdecode(file.readline(_FIRST_LINE_MAX)).removesuffix("\n")
    words = re.findall(r"[^ \t]+", line[2:])
    if not line.startswith("#!") or not words or depth > 4:
        raise LabError(f"'{path}' is neither a Linux program nor a script that starts with #!")
    if line.endswith("\r"):
        raise LabError(f"The script '{path}' has Windows line endings, with which it cannot start")
    names = words[:1]
    if Path(words[0]).name == "env":
        names += [word for word in words[1:] if not word.startswith("-") and "=" not in word][:1]
    try:
        interpreters = list(map(find, names))
    except LabError as error:
        raise LabError(f"The script '{path}' cannot start. {error}") from None
    return [need for each in interpreters for need in (each, *needs(each, depth + 1))]
