# SPDX-License-Identifier: GPL-2.0-or-later
"""Our errors, which qemu-lab shows without a traceback, and its exit status for each."""

import re

_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"""(://[^\s?]*)\?[^\s'"]*""")
_LAST_LINES, _NOTED_LINES = 5, 200


def without_passwords(text: str) -> str:
    """Strips each URL in `text` of its user and password, and of its query, which may be secret."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


def add_note(error: BaseException, text: str) -> None:
    """As error.add_note(), which Python 3.10 lacks.  pytest shows notes there too."""
    vars(error).setdefault("__notes__", []).append(text)


class LabError(Exception):
    exit_status = 1


class UsageError(LabError):
    exit_status = 2


class QemuDied(LabError):
    """QEMU is gone.  A negative `status` is the signal that ended it."""

    def __init__(self, how: str, status: int, stderr: str) -> None:
        lines = stderr.splitlines()
        last_words = [line for line in lines[-_LAST_LINES:] if ": info: " not in line]
        super().__init__("\n".join([f"QEMU {how}", *last_words]))
        self.status = status
        self.stderr = stderr
        if len(last_words) < len(lines):
            add_note(self, "\n".join(["QEMU's stderr:", *lines[-_NOTED_LINES:]]))


class CommandError(LabError):
    """QEMU refused a command.  `desc` is its reason."""

    def __init__(self, command: str, desc: str) -> None:
        super().__init__(f"{command}: {desc}")
        self.desc = desc


class GuestError(LabError):
    """A shell command failed in the guest."""

    def __init__(self, command: str, status: int, output: str) -> None:
        super().__init__(f"'{command}' exited with status {status}:\n{output}")
        self.status = status
        self.output = output
