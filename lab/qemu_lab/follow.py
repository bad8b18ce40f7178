# SPDX-License-Identifier: GPL-2.0-or-later
"""Where checkpoints come from, and whether more will."""

import time

from qemu_lab import store
from qemu_lab.errors import LabError
from qemu_lab.intervals import Known

# How long to wait for a recording to begin, and for news where its end cannot be seen.
_QUIET_SECONDS = 30
_POLL_SECONDS = 0.2


class Source:
    """A store as it is now."""

    def __init__(self, where: str) -> None:
        self.where = where
        self.known: Known = {}
        self.growing = True

    def update(self) -> bool:
        """Returns whether it has looked."""
        if not self.growing:
            return False
        self.known = store.checkpoints(self.where)
        self.growing = False
        return True


class Follower(Source):
    """A store that is being recorded."""

    def __init__(self, where: str) -> None:
        super().__init__(where)
        self._last_new = self._due = time.monotonic()

    def _being_written(self) -> bool:
        if self.known:
            written: bool | None = store.info(self.where, max(self.known)).get("being-written")
            if written is not None:
                return written
        times = [checkpoint.time_us / 1e6 for checkpoint in self.known.values()][-2:]
        interval = times[-1] - times[0] if times else 0
        return time.monotonic() - self._last_new < max(_QUIET_SECONDS, 3 * interval)

    def update(self) -> bool:
        began = time.monotonic()
        if not self.growing or began < self._due:
            return False
        # Asked first, or the closing checkpoint could be missed.
        growing = self._being_written()
        try:
            known = store.checkpoints(self.where)
        except LabError:
            if self.known or not growing:
                raise
            known = {}
        if known.keys() - self.known.keys():
            self._last_new = time.monotonic()
        self.known, self.growing = known, growing
        # Listing a large store must not take much of a core.
        self._due = time.monotonic() + max(_POLL_SECONDS, 10 * (time.monotonic() - began))
        return True
