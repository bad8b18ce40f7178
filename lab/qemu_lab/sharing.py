# SPDX-License-Identifier: GPL-2.0-or-later
"""Whether the jobs on this machine should share the RAM of one checkpoint, and of which.

Each job then loads that one with share-ram, and from there only the pages in which its own differs.
"""

from qemu_lab import store
from qemu_lab.errors import LabError
from qemu_lab.job import Setup
from qemu_lab.task import Known, Task

# Less than this is not worth a second load.
_LEAST_SAVED_BYTES = 64 << 20
# Small pages slow a guest a little, so sharing has to save this much of the jobs' RAM.
_LEAST_SAVED_SHARE = 0.25


def _data_bytes(where: str, known: Known, id: int) -> int:
    """About how much of a checkpoint is not zeros, and rather less than more."""
    root = store.info(where, store.ancestry(known, known[id])[0].id)
    stored: int = min(root["changed-bytes"], root["full-bytes"]) - root["zero-bytes"]
    return max(stored, store.differing_ram(where, root["id"], id))


def common_checkpoint(
    setup: Setup, known: Known, tasks: list[Task], jobs: int, lazy: bool
) -> int | None:
    """`lazy` is whether the host can load RAM on demand."""
    jobs = min(jobs, len(tasks))
    # Only a replay is sure to go the same way, whatever its QEMU has loaded before.
    if jobs < 2 or setup.command or not all(task.interval.replay for task in tasks):
        return None
    # A lazy load fetches only what one job touches, but all the rest before a second.
    if lazy and not (setup.reports and len(tasks) > jobs):
        return None
    first, middle, last = (tasks[at].interval.start for at in (0, len(tasks) // 2, -1))
    try:
        data = _data_bytes(setup.store, known, middle)
        own = sum(store.differing_ram(setup.store, middle, end) for end in (first, last)) / 2
    except LabError:
        # Damage is for the jobs that it affects to report.
        return None
    saved = jobs * data - (data + jobs * own)
    return middle if saved >= max(_LEAST_SAVED_BYTES, _LEAST_SAVED_SHARE * jobs * data) else None
