# SPDX-License-Identifier: GPL-2.0-or-later
"""Where checkpoints come from, and whether more will."""

import time
from collections.abc import Callable

from qemu_lab import store
from qemu_lab.errors import LabError
from qemu_lab.task import Known

# How long to wait for the first checkpoint, or for the next if qemu-cp cannot see the writer.
_QUIET_SECONDS = 30
_POLL_SECONDS = 0.2


class Source:
    """A store as it is now."""

    own_terminal = True  # no guest writes to it

    def __init__(self, where: str) -> None:
        self.where = where
        self.known: Known = {}
        self.growing = True

    @property
    def status(self) -> str:
        """What to add to a line of progress."""
        return ""

    def update(self) -> bool:
        """Lists the checkpoints into `known` if that is due, and returns whether it did."""
        if not self.growing:
            return False
        self.known = store.checkpoints(self.where)
        self.growing = False
        return True


class Follower(Source):
    """A store that is being recorded.

    If we are the recorder, we give `being_written`, and `written` to count the checkpoints.
    """

    def __init__(
        self,
        where: str,
        being_written: Callable[[], bool] | None = None,
        written: Callable[[], int] | None = None,
    ) -> None:
        super().__init__(where)
        self._written = written
        self._listed: int | None = None  # that count, at the last listing
        self._being_written = being_written or self._seems_written
        self._last_new = self._due = time.monotonic()

    @property
    def status(self) -> str:
        return ", while the store is recorded" if self.growing else ""

    def _seems_written(self) -> bool:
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
        # Ask this before listing, or we would miss a last checkpoint that came in between.
        growing = self._being_written()
        if self._written:
            listed, self._listed = self._listed, self._written()
            if growing and listed == self._listed:
                return False
        try:
            known = store.checkpoints(self.where)
        except LabError:
            if self.known or not growing:
                raise
            known = {}
        if known.keys() - self.known.keys():
            self._last_new = time.monotonic()
        self.known, self.growing = known, growing
        # A large store is slow to list, so spend at most about a tenth of the time on that.
        self._due = time.monotonic() + max(_POLL_SECONDS, 10 * (time.monotonic() - began))
        return True
