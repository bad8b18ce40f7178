# SPDX-License-Identifier: GPL-2.0-or-later
"""Running a command through a POSIX shell that waits on the guest's console.

The terminal may echo and edit what we type, and the kernel may print into the middle of anything.
So the command goes into a variable, in short lines without special characters.  Its output is
kept in another and printed with its length, and printed again if it does not arrive whole.
"""

import re
import secrets
import time
from dataclasses import dataclass

from qemu_lab.errors import GuestError, UsageError
from qemu_lab.serial import Console

_KILL_LINE, _INTERRUPT = "\x15", "\x03"
_SPECIAL = re.compile(rb"[^\w ./=:,;|&<>$()*\"+-]")
# Of the command's bytes in one line.  Each may take five characters, and BusyBox allows 1,024.
_PIECE = 160
_KERNEL_MESSAGE = re.compile(rb"\[ *\d+\.\d+\] .*\n")
_COPIES = 3  # of a mark, since a kernel message may cut one in two

# A pipe is the empty input, since an initrd may have no /dev/null.
# The status is added outside the subshell, which the command may kill.
_RUN = """_ql_out=$(: | sh -c "$(printf %b "$_ql_in")" 2>&1); _ql_out=$_ql_out.$?"""

# Each line that we type ends with its only @, and has no [ as the kernel's messages do.
_END = "; : @"
_ECHO = re.compile(r"_ql_in=(?:\$_ql_in)?'([^'[]*)'[^@[]*@|^.*_ql_out=[^@[]*@\n*", re.MULTILINE)
_MARKS = re.compile(r"(?:\.\d+)?(?:<[0-9a-f]{8}:\d+>)+\n?|<[0-9a-f]{8}>")


@dataclass(frozen=True)
class Result:
    """`output` is stdout and stderr together, without newlines at its end."""

    output: str
    status: int


def _escape(piece: bytes) -> str:
    """For printf's %b, within single quotes."""
    return _SPECIAL.sub(lambda byte: b"\\0%03o" % byte[0][0], piece).decode()


def _mark(token: str, value: str = "0") -> str:
    """The command that prints <TOKEN:VALUE>, and whose own echo does not look like that."""
    return f"printf '<{token}:%d>'{f' {value}' * _COPIES}; echo"


def readable(text: str) -> str:
    """A console's text, with only the command and the output of each exchange."""

    def command(echo: re.Match[str]) -> str:
        escaped = (echo[1] or "").replace("\n", "").encode()
        plain = re.sub(rb"\\0([0-3][0-7]{2})", lambda code: bytes([int(code[1], 8)]), escaped)
        return plain.decode(errors="replace")

    return _MARKS.sub(lambda mark: "\n" * (mark[0][0] == "."), _ECHO.sub(command, text))


class _Exchange:
    def __init__(self, console: Console, timeout: float) -> None:
        self._console = console
        self._timeout = timeout
        self._began = time.monotonic()

    def _type(self, line: str, token: str, what: str) -> re.Match[bytes]:
        """Returns the mark that the line prints, within all that came after we typed it."""
        since = self._console.position
        mark = re.compile(rb"<%b:(\d+)>" % token.encode())
        self._console.send(f"{_KILL_LINE}{line}{_END}\n", self._timeout)
        return self._console.wait_until(
            lambda: mark.search(self._console.data(since)), what, self._timeout, self._began
        )

    def put(self, command: bytes) -> None:
        for at in range(0, len(command) or 1, _PIECE):
            token = secrets.token_hex(4)
            line = f"_ql_in={'$_ql_in' if at else ''}'{_escape(command[at : at + _PIECE])}'"
            self._type(f"{line}; {_mark(token)}", token, "a shell to answer on the console")

    def get(self, first: str, what: str) -> bytes | None:
        """Run `first`, and return the output's variable, unless it was garbled."""
        token = secrets.token_hex(4)
        show = f"printf '<%s>%s' {token} \"$_ql_out\"; {_mark(token, '${#_ql_out}')}"
        end = self._type(f"{first}; (LC_ALL=C; {show})", token, what)
        shown = end.string[: end.start()].partition(f"<{token}>".encode())[2]
        shown = shown.replace(b"\r\n", b"\n")
        whole = (each for each in (shown, _KERNEL_MESSAGE.sub(b"", shown)))
        return next((each for each in whole if len(each) == int(end[1])), None)


def run(console: Console, command: str, check: bool, timeout: float) -> Result:
    if "\0" in command:
        raise UsageError("A shell's command cannot have a NUL character")
    exchange = _Exchange(console, timeout)
    exchange.put(command.encode())
    # Or else wait_for() would find its text in the command's echo.
    console.skip()
    try:
        answer = exchange.get(_RUN, f"the command {command!r}")
    except TimeoutError:
        console.send(_INTERRUPT)
        raise
    while not answer:
        answer = exchange.get(":", f"the output of {command!r} to come without other text in it")
    output, _, status = answer.decode(errors="replace").rpartition(".")
    result = Result(output.rstrip("\n"), int(status))
    if check and result.status:
        raise GuestError(command, result.status, result.output)
    return result
