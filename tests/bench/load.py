# SPDX-License-Identifier: GPL-2.0-or-later
"""Loading the reference guest in a new process, beside loadvm."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from bench import stock
from bench.measure import reference_guest, target, verify
from bench.plots import plot
from rig.bare import REFERENCE, Bare
from rig.deny import denying
from rig.oracle import completed, load_args, start
from rig.vm import VM
from rig.wait import wait_until

POSITIONS = (0, 1, 25, 50, 75, 100)
INTERVAL_MS = 300
ROUNDS = 3
ROW = "{:<44}" + "{:>8}" * len(POSITIONS)


class Times(NamedTuple):
    """Milliseconds from load-cp until the guest has written one page, and all."""

    runs: float
    rewritten: float


def writes_at(store: Path, id: int) -> int:
    with VM([*REFERENCE.args(), "-S", *load_args(store, id)]) as vm:
        return Bare(vm).mailbox().writes


def drop_from_cache(store: Path) -> None:
    for path in filter(Path.is_file, store.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def load(store: Path, id: int, writes: int, wrapper: Sequence[str]) -> Times:
    with VM([*REFERENCE.args(), "-S"], wrapper=wrapper) as vm:
        guest = Bare(vm)

        def ms_until(more: int, poll: float) -> float:
            wait_until(lambda: guest.mailbox().writes >= writes + more, "the guest", interval=poll)
            return (time.monotonic() - started) * 1000

        started = time.monotonic()
        vm.qmp("load-cp", store=str(store), id=id)
        vm.qmp("cont")
        times = Times(ms_until(1, 0.0005), ms_until(REFERENCE.pages, 0.01))
        verify(guest)
    return times


def bench(folder: Path) -> bool:
    loadvm = median(stock.savevm(folder).load)
    store = folder / "run.cp"
    with reference_guest() as guest:
        start(guest.vm, store, INTERVAL_MS, count=POSITIONS[-1] + 1)
        completed(guest.vm, id=POSITIONS[-1])
    writes = {id: writes_at(store, id) for id in POSITIONS}

    print(f"loadvm, with a warm cache: {loadvm:.0f} ms\n")
    print(ROW.format("ms, for checkpoint", *POSITIONS))
    curves: dict[str, dict[int, float]] = {}
    for name, wrapper in (
        ("lazy, warm", []),
        ("eager, warm", denying("userfaultfd")),
        ("lazy, cold", []),
    ):
        samples: dict[int, list[Times]] = {id: [] for id in POSITIONS}
        for id in POSITIONS * ROUNDS:
            if "cold" in name:
                drop_from_cache(store)
            samples[id].append(load(store, id, writes[id], wrapper))
        for i, until in enumerate(Times._fields):
            curve = {id: median(times[i] for times in samples[id]) for id in POSITIONS}
            curves[f"{name}: {until}"] = curve
            print(ROW.format(f"{name}: {until}", *(f"{ms:.1f}" for ms in curve.values())))
    print()
    curves["loadvm, warm"] = dict.fromkeys(POSITIONS, loadvm)
    plot("load", curves, "Checkpoint", "ms", log="y")

    def worst(name: str) -> float:
        return max(curves[name].values()) / loadvm

    return all(
        [
            target("Load until the guest runs / loadvm", worst("lazy, warm: runs"), 1 / 30),
            target(
                "Until it has rewritten its pages / loadvm", worst("lazy, warm: rewritten"), 0.5
            ),
            target("The same without userfaultfd / loadvm", worst("eager, warm: rewritten"), 0.5),
        ]
    )
