# SPDX-License-Identifier: GPL-2.0-or-later
"""A guest that rewrites 1.9 GiB of its 2 GiB with noise, as fast as it can."""

import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from bench.measure import reference_guest, speed, target, verify
from rig.bare import MIB, PAGE, Bare, Workload
from rig.disks import usage
from rig.oracle import history, load_args
from rig.vm import VM

RAM_MIB = 2048
NOISE_MIB = 1946
# The throttle's naps would fill the guest's list of gaps.
FLOOD = Workload(
    ram_mib=RAM_MIB, mib=NOISE_MIB, pages=NOISE_MIB * MIB // PAGE, work_us=0, noise=True,
    gap_us=5000,
)  # fmt: skip
CHECKPOINTS = 8


def watch(vm: VM, store: Path, sizes: list[int]) -> None:
    vm.qmp("start-cp", store=str(store), keep=1, count=CHECKPOINTS)
    while len(history(vm)) < CHECKPOINTS:
        if failed := vm.events("CP_FAILED"):
            raise RuntimeError(failed[0]["data"]["error"])
        time.sleep(0.05)
        with suppress(FileNotFoundError):
            sizes.append(usage(store))


def bench(folder: Path) -> bool:
    store, sizes = folder / "run.cp", list[int]()
    with reference_guest(workload=FLOOD) as guest:
        vm = guest.vm
        plain = speed(guest, partial(time.sleep, 2))
        resident, since = vm.memory_mib("VmRSS"), guest.mailbox().cpus[0].tsc
        own = speed(guest, partial(watch, vm, store, sizes))
        felt = max((gap.us / 1000 for gap in guest.gaps(since=since)), default=0)
        extra = vm.memory_mib("VmHWM") - resident
        reported = max(info["pause-us"] for info in history(vm)) / 1000
        seconds = vm.qmp("query-cp")["interval-us"] / 1e6
    with VM([*FLOOD.args(), *load_args(store)]) as vm:
        verify(Bare(vm))

    print(f"A checkpoint every {seconds:.1f} s; the guest loses {100 - 100 * own / plain:.0f}%")
    print(f"Longest pause-us {reported:.1f} ms; extra memory {extra:.0f} MiB\n")
    return all(
        [
            target("Longest pause, felt or reported, ms", max(felt, reported), 100),
            target("Extra memory / RAM", extra / RAM_MIB, 0.25),
            target("The store at its largest / the noise", max(sizes) / (NOISE_MIB * MIB), 2.5),
        ]
    )
