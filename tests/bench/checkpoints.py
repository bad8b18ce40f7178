# SPDX-License-Identifier: GPL-2.0-or-later
"""Periodic checkpoints of the reference guest."""

import shutil
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench.measure import Result, elapsed_ms, longest_gap, reference_guest, verify
from rig.bare import REFERENCE, Bare
from rig.oracle import Info, completed
from rig.vm import VM


@dataclass
class Run:
    first: Result
    later: Result
    pause_ms: list[float]  # as reported, of the later ones
    first_extra_mib: float
    extra_mib: float


def _note(result: Result, info: Info, takes_ms: float) -> None:
    result.takes.append(takes_ms)
    result.size.append(info["stored-bytes"])


def _load_ms(store: Path, id: int, accel: str) -> float:
    with VM([*REFERENCE.args(accel), "-S"]) as vm:
        ms = elapsed_ms(partial(vm.qmp, "load-cp", store=str(store), id=id))
        vm.qmp("cont")
        verify(Bare(vm))
    return ms


def run(folder: Path, name: str, accel: str, count: int, seconds: float) -> Run:
    store = folder / "run.cp"
    first, later = Result(f"{name}, first"), Result(f"{name}, later")
    with reference_guest(accel=accel) as guest:
        vm = guest.vm
        resident = vm.memory_mib("VmRSS")
        with longest_gap(guest, first.felt):
            started = time.monotonic()
            vm.qmp("start-cp", store=str(store), interval=0)
            info = completed(vm)
            _note(first, info, (time.monotonic() - started) * 1000)
        first_extra = vm.memory_mib("VmHWM") - resident

        # On request, so that it is known when each one begins.
        pauses = []
        for _ in range(count):
            with longest_gap(guest, later.felt):
                time.sleep(max(0, started + seconds - time.monotonic()))
                started = time.monotonic()
                vm.qmp("take-cp")
                info = completed(vm)
                _note(later, info, (time.monotonic() - started) * 1000)
            pauses.append(info["pause-us"] / 1000)
        extra = vm.memory_mib("VmHWM") - resident

    first.load.append(_load_ms(store, 0, accel))
    later.load += [_load_ms(store, id, accel) for id in (1, count // 2, count)]
    shutil.rmtree(store)
    return Run(first, later, pauses, first_extra, extra)
