# SPDX-License-Identifier: GPL-2.0-or-later
"""Periodic checkpoints of the reference guest, at the README's interval."""

import shutil
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench.measure import (
    CHURNING,
    HEADLINE_MS,
    Result,
    elapsed_ms,
    event_time,
    longest_gap,
    longest_gaps,
    reference_guest,
    speed,
    verify,
)
from rig.bare import Bare
from rig.oracle import completed, history, load_args, start
from rig.vm import VM

SETTLING = 4  # the first, full checkpoint makes those after it late
WINDOWS = 5
WINDOW_S = 3


@dataclass
class Run:
    first: Result
    later: Result
    first_extra_mib: float
    extra_mib: float


def run(folder: Path, name: str, accel: str = "kvm", **options: float) -> Run:
    store = folder / "run.cp"
    first, later = Result(f"{name}, first"), Result(name)
    with (
        reference_guest(accel=accel, workload=CHURNING) as guest,
        reference_guest(accel=accel, workload=CHURNING) as plain,
    ):
        vm = guest.vm
        resident = vm.memory_mib("VmRSS")

        def plain_speed() -> float:
            plain.vm.qmp("cont")
            writes = speed(plain, partial(time.sleep, 0.5))
            plain.vm.qmp("stop")
            return writes

        plain.vm.qmp("stop")
        with longest_gap(guest, first.felt):
            first.takes.append(elapsed_ms(partial(start, vm, store, HEADLINE_MS, **options)))
        first.size.append(history(vm)[0]["stored-bytes"])
        first_extra = vm.memory_mib("VmHWM") - resident
        completed(vm, id=SETTLING)

        # The host's speed drifts, so the two guests take turns.
        for _ in range(WINDOWS):
            vm.qmp("stop")
            time.sleep(HEADLINE_MS / 1000)
            unhindered = plain_speed()
            vm.qmp("cont")
            seen = completed(vm, id=history(vm)[-1]["id"] + 1)["id"]
            own = speed(guest, partial(time.sleep, WINDOW_S))
            events = vm.events("CP_COMPLETED")[seen:]
            later.lost.append(100 - 100 * own / unhindered)
            later.felt += longest_gaps(guest, [event_time(event) for event in events])
            later.takes += [event["data"]["write-us"] / 1000 for event in events[1:]]
            later.size += [event["data"]["stored-bytes"] for event in events[1:]]
        extra = vm.memory_mib("VmHWM") - resident
        vm.qmp("stop-cp")
        plain.vm.qmp("cont")

    with VM([*CHURNING.args(accel), *load_args(store, seen)]) as vm:
        verify(Bare(vm))
    shutil.rmtree(store)
    return Run(first, later, first_extra, extra)
