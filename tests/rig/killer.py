# SPDX-License-Identifier: GPL-2.0-or-later
"""SIGKILL for a QEMU at a chosen one of its writes, syncs, renames and removals of files."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rig.preload import preload
from rig.vm import QemuDied

_NEVER = 1 << 62


class Killer:
    """Acts on each VM that is given its `wrapper`."""

    def __init__(self, folder: Path) -> None:
        self.wrapper, self._countdown = preload("kill-at", folder, 1)
        self.calls = 0
        self.killed = False

    @contextmanager
    def at(self, call: int = _NEVER) -> Iterator[None]:
        """Kill at that call from now, counted from 1, which ends the block.

        Afterwards `killed` tells whether it came to that, and `calls` how many there were.
        """
        self._countdown[0] = call
        try:
            yield
        except QemuDied as died:
            if died.status != -signal.SIGKILL or self._countdown[0] > 0:
                raise
        except ConnectionError:
            if self._countdown[0] > 0:
                raise
        finally:
            self.calls = call - self._countdown[0]
            self._countdown[0] = 0
            self.killed = self.calls >= call
