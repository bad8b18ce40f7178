# SPDX-License-Identifier: GPL-2.0-or-later
"""What goes into the guest: a command, and its files at the paths that they have on the host."""

import hashlib
import os
import stat
import sys
import tempfile
from pathlib import Path

from qemu_lab.errors import LabError, UsageError
from qemu_lab.measure import executables
from qemu_lab.results import LOCK

FILES_MAX = 200_000
_PAGE = 4096
_LINKS_MAX = 40
_PASSED_ON = "PATH", "HOME", "LD_LIBRARY_PATH"


def _is_the_guest_s(path: Path) -> bool:
    own = any(path.is_relative_to(folder) for folder in ("/dev", "/proc", "/sys"))
    return own and Path("/dev/shm") not in path.parents


def _environment(settings: list[str]) -> dict[str, str]:
    env = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not name or not (equals or name in os.environ):
            raise UsageError(f"--env: '{setting}' is neither NAME=VALUE nor a variable that is set")
        env[name] = value if equals else os.environ[name]
    return env


def _needs(file: Path, arch: str, named: bool, strictly: bool) -> list[Path]:
    is_elf = executables.is_elf(file)
    try:
        if (built_for := executables.arch_of(file)) != arch:
            raise LabError(f"'{file}' is built for {built_for}, and the program for {arch}")
        return executables.needs(file) if is_elf or (named and os.access(file, os.X_OK)) else []
    except LabError:
        if strictly and named and is_elf:
            raise
        return []  # It may be mere data to the program.


class Payload:
    """Files of more than `room` bytes in all are refused."""

    def __init__(self, argv: list[str], files: list[str], env: list[str], room: int) -> None:
        self.argv = argv
        self.env = _environment(env)
        self.folder = Path.cwd()
        self.program = executables.find(argv[0])
        self.arch = executables.arch_of(self.program)
        self.entries: dict[Path, os.stat_result] = {}  # each comes after its folder
        self.size = 0
        self._room = room
        # A file is copied with the others, and a pipe is passed on as the program runs.
        self.stdin = os.fstat(sys.stdin.fileno()) if sys.stdin else os.stat(os.devnull)
        if stat.S_ISREG(self.stdin.st_mode):
            self._note_size(self.stdin.st_size, "standard input")
        self._add(self.folder)
        for path in self.program, *executables.needs(self.program):
            self._add(path)
        for name in files:
            if not os.path.exists(name):
                raise LabError(f"--file: '{name}' does not exist")
            if not self._add_named(self.folder / name, strictly=True):
                raise LabError(f"--file: '{name}' is a device, a pipe or the like, and not a file")
        for argument in argv[1:]:
            # A whole argument, what follows --option=, or what follows -o
            after_option = argument[2:] if argument.startswith("-") else ""
            for name in argument, argument.partition("=")[2], after_option:
                path = self.folder / name
                if name and os.path.exists(path):
                    # These are named as places to write to.
                    if path.resolve() in (Path("/"), Path(tempfile.gettempdir()).resolve()):
                        self._add(path)
                    else:
                        self._add_named(path, strictly=False)

    def _note_size(self, size: int, name: object) -> None:
        self.size += size + -size % _PAGE
        if self.size > self._room:
            raise LabError(
                f"With '{name}', the files come to more than {self._room >> 20:,} MiB, which is "
                "all that the guest's memory has room for; name fewer, or give more --memory"
            )
        if len(self.entries) > FILES_MAX:
            raise LabError(f"With '{name}', there are more than {FILES_MAX:,} files; name fewer")

    def _add(self, path: Path, links: int = 0) -> Path | None:
        """Adds every folder and link on the way too.  Returns where that leads, if it is ours."""
        real = Path("/")
        for part in path.parts[1:]:
            real = real.parent if part == ".." else real / part
            if _is_the_guest_s(real) or real == Path("/"):
                continue
            status = self.entries.get(real) or real.lstat()
            if stat.S_IFMT(status.st_mode) not in (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK):
                return None
            if real not in self.entries:
                self.entries[real] = status
                self._note_size(status.st_size, real)
            if stat.S_ISLNK(status.st_mode):
                if links > _LINKS_MAX or not real.exists():
                    return None
                if not (target := self._add(real.parent / real.readlink(), links + 1)):
                    return None
                real = target
        return None if _is_the_guest_s(real) else real

    def _add_named(self, path: Path, strictly: bool) -> bool:
        """With all that is in it, and the libraries of any program or library among that."""
        if not (top := self._add(path)):
            return False
        pending, seen, files = [top], {top}, []
        while pending:
            if not (real := pending.pop()).is_dir():
                files.append(real)
                continue
            # Leave out our own results, which may well be below the current folder.
            inner = [entry for entry in sorted(real.iterdir()) if not os.path.exists(entry / LOCK)]
            found = {target for entry in inner if (target := self._add(entry))} - seen
            pending += sorted(found)
            seen |= found
        for file in files:
            for need in _needs(file, self.arch, file == top, strictly):
                self._add(need)
        return True

    @property
    def streams_input(self) -> bool:
        return stat.S_ISFIFO(self.stdin.st_mode) or stat.S_ISSOCK(self.stdin.st_mode)

    @property
    def digest(self) -> str:
        """Changes with anything that the program could depend on, but for a pipe's contents."""
        files = {str(path): s for path, s in self.entries.items() if not stat.S_ISDIR(s.st_mode)}
        if stat.S_ISREG(self.stdin.st_mode):
            files[""] = self.stdin
        versions = [(name, s.st_ino, s.st_size, s.st_mtime_ns) for name, s in files.items()]
        all = self.argv, self.env, str(self.folder), versions
        return hashlib.sha256(ascii(all).encode()).hexdigest()
