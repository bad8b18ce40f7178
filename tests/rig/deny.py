# SPDX-License-Identifier: GPL-2.0-or-later
"""Running a command with a host feature denied, as it is in many containers."""

import ctypes
import errno
import os
import struct
import sys

_LOAD, _JUMP_IF, _RETURN = 0x20, 0x15, 0x06
_DENY, _ALLOW = 0x50000 | errno.EPERM, 0x7FFF0000
_NUMBER, _SECOND_ARGUMENT = 0, 24
_NO_NEW_PRIVS, _SET_SECCOMP, _FILTER = 38, 22, 2

# System calls, each with the second argument that it is denied for, if not for all.
_CALLS: dict[str, list[tuple[int, int | None]]] = {
    "io_uring": [(425, None)],
    "kvm": [(16, 0xAE01)],
    # The ioctl is the way in through /dev/userfaultfd.
    "userfaultfd": [(323, None), (16, 0xAA00)],
    "UFFDIO_MOVE": [(16, 0xC028AA05)],
}


def denying(*features: str) -> list[str]:
    """A wrapper for a VM."""
    return [sys.executable, "-I", __file__, ",".join(features)]


def _main(features: str, *command: str) -> None:
    steps = []
    for number, argument in (call for name in features.split(",") for call in _CALLS[name]):
        rest = [(_RETURN, 0, 0, _DENY)]
        if argument is not None:
            rest[:0] = [(_LOAD, 0, 0, _SECOND_ARGUMENT), (_JUMP_IF, 0, 1, argument)]
        steps += [(_LOAD, 0, 0, _NUMBER), (_JUMP_IF, 0, len(rest), number), *rest]
    steps.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    if prctl(_NO_NEW_PRIVS, 1, 0, 0, 0) or prctl(_SET_SECCOMP, _FILTER, program, 0, 0):
        sys.exit(f"No seccomp filter: {os.strerror(ctypes.get_errno())}")
    os.execv(command[0], command)


if __name__ == "__main__":
    _main(*sys.argv[1:])
