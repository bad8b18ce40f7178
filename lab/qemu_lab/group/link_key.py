# SPDX-License-Identifier: GPL-2.0-or-later
"""The secret by which the members of one run know each other across hosts.

QEMU reads it from a file.  Each host gets its own, in a private folder, so the secret is on no
shared file system and no command line.
"""

import secrets
import shlex
from pathlib import Path

from qemu_lab import files

# Takes the secret from the first line of its input.  The folder is removed when QEMU, which
# alone has the pipe open for writing, is gone.  It is one line, for the sake of csh.
_LAUNCHER = (
    'cd / && read -r key && keys=$(mktemp -d) && mkfifo "$keys/alive" || exit; '
    '(umask 077; echo "$key" >"$keys/keys.psk"); '
    '{ cat "$keys/alive"; rm -r "$keys"; } >/dev/null 2>&1 & '
    'exec 8>"$keys/alive" 9<"$keys"; cd "$1" && shift && exec "$@"'
)
REMOTE_FOLDER = "/proc/self/fd/9"


def create(private: Path) -> bytes:
    """Returns the line that the members on other hosts are to be sent."""
    line = f"qemu:{secrets.token_hex(32)}\n".encode()
    with open(private / "keys.psk", "xb", opener=files.private) as file:
        file.write(line)
    return line


def launcher(folder: Path, argv: list[str]) -> str:
    """A command line that runs `argv` in `folder`, with the secret in REMOTE_FOLDER."""
    return f"exec {shlex.join(['sh', '-c', _LAUNCHER, 'sh', str(folder), *argv])}"
