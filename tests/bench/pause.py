# SPDX-License-Identifier: GPL-2.0-or-later
"""The pause that a guest feels with max-pause=2, by its dirty set, its RAM and its devices."""

import itertools
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from bench.measure import (
    elapsed_ms,
    event_time,
    longest_gaps,
    memcpy_ms,
    percentile,
    reference_guest,
    target,
)
from bench.plots import plot
from rig.bare import GIB, MIB, REFERENCE, Bare, Workload
from rig.disks import create, drive
from rig.oracle import completed, history, start
from rig.virtio import Block, Request, all_started, start_device

IDLE = Workload(ram_mib=1024, mib=16, pages=1, work_us=50)
HEAVY = Workload(ram_mib=2048, mib=1536, pages=224_000)
MAX_PAUSE_MS = 2
SETTLING = 3  # the first, full checkpoint makes those after it late
ROW = "{:<28}{:>8}{:>9}{:>9}{:>9}{:>9}{:>9}{:>9}"


def measure(name: str, guest: Bare, store: Path, count: int, interval_ms: int) -> list[float]:
    """The felt pauses, in ms.  We sleep meanwhile, since polling could take the guest's core."""
    vm, seconds = guest.vm, interval_ms / 1000
    windows = count if count >= 100 else 3
    begin = time.time()
    time.sleep(windows * seconds)
    control = longest_gaps(guest, [begin + i * seconds for i in range(windows + 1)])

    start(vm, store, interval_ms, count=SETTLING + count + 1, max_pause=MAX_PAUSE_MS)
    completed(vm, id=SETTLING)
    time.sleep(count * seconds)
    completed(vm, id=SETTLING + count)
    felt = longest_gaps(guest, [event_time(e) for e in vm.events("CP_COMPLETED")[SETTLING:]])
    infos = history(vm)[SETTLING + 1 :]
    shutil.rmtree(store)

    reported = median(info["pause-us"] / 1000 for info in infos)
    figures = [f(ms) for ms in (felt, control) for f in (median, lambda v: percentile(v, 99))]
    pages = round(median(info["dirty-pages"] for info in infos))
    texts = (f"{ms:.2f}" for ms in (reported, *figures))
    print(ROW.format(name, count, pages, *texts), flush=True)
    return felt


def of_workload(name: str, workload: Workload, folder: Path, count: int) -> list[float]:
    """The interval leaves the guest time to write to every page."""
    with reference_guest(workload=workload) as guest:
        return measure(name, guest, folder / "run.cp", count, max(400, workload.pages // 75))


def of_idle_guest(folder: Path) -> list[float]:
    args = [*drive(create(folder / "idle.qcow2"), device=Block.DEVICE), "-device", "VGA,addr=2"]
    args += ["-netdev", "user,id=net", "-device", "virtio-net-pci,netdev=net,addr=3,romfile="]
    with reference_guest(*args, workload=IDLE) as guest:
        start_device(guest.vm, 3, queues=2)
        start_device(guest.vm, Block.SLOT, queues=1)
        assert all_started(guest.vm)
        return measure("Idle; disk, network, VGA", guest, folder / "run.cp", 40, 200)


def disk_cost(folder: Path) -> tuple[float, float]:
    """What the disk adds to the pause, and how long the requests in flight take."""
    workload = replace(IDLE, mib=768)
    args = drive(create(folder / "disk.raw", GIB), device=Block.DEVICE)
    with (
        reference_guest(*args, *Block.args(folder), workload=workload) as guest,
        closing(Block(guest.vm, folder)) as block,
    ):
        vm = guest.vm
        sources = itertools.cycle(range(workload.base, workload.end, MIB))
        offsets = itertools.cycle(range(0, GIB, MIB))

        def pause_ms(meanwhile: Callable[[], object]) -> float:
            taking = pool.submit(vm.qmp, "take-cp")
            while not taking.done():
                meanwhile()
            return float(completed(vm, id=taking.result()["id"])["pause-us"] / 1000)

        def write() -> float:
            block.send([Request(True, next(offsets), next(sources), MIB) for _ in range(4)])
            return elapsed_ms(block.wait)

        start(vm, folder / "run.cp")
        quiet, busy, flight = [], [], []
        with ThreadPoolExecutor(1) as pool:
            for _ in range(7):
                quiet.append(pause_ms(partial(time.sleep, 0.01)))
                flight += [write() for _ in range(GIB // MIB // 4)]
                busy.append(pause_ms(write))
        blocks = median(info["dirty-blocks"] for info in history(vm)[2::2])
    shutil.rmtree(folder / "run.cp")
    print(
        f"\nWith {blocks * 4096 / MIB:.0f} MiB written to disk, and more being written, "
        f"pause-us is {median(busy):.2f} ms; without, {median(quiet):.2f} ms"
    )
    print(f"The four requests of 1 MiB that are in flight take {median(flight):.2f} ms\n")
    return median(busy) - median(quiet), median(flight)


def bench(folder: Path) -> bool:
    print(ROW.format("ms", "samples", "pages", "reported", "felt", "p99", "control", "p99"))
    by_pages = {
        pages: of_workload(f"{pages} pages", replace(REFERENCE, pages=pages), folder, 10)
        for pages in (500, 2000, 8000, 64_000)
    }
    reference = by_pages[REFERENCE.pages] = of_workload("Reference", REFERENCE, folder, 100)
    large = of_workload("Reference with 16 GiB", replace(REFERENCE, ram_mib=16384), folder, 40)
    heavy = by_pages[HEAVY.pages] = of_workload(f"{HEAVY.pages} pages", HEAVY, folder, 7)
    idle = of_idle_guest(folder)
    added, flight = disk_cost(folder)

    memcpy = {n: memcpy_ms(folder, HEAVY.mib if n == HEAVY.pages else REFERENCE.mib, n)
              for n in sorted(by_pages)}  # fmt: skip
    print("memcpy: " + ", ".join(f"{n} pages {ms:.1f} ms" for n, ms in memcpy.items()))
    felt = {n: median(by_pages[n]) for n in memcpy}
    curves = {"memcpy of them": memcpy, "felt pause": felt}
    plot("pause", curves, "Pages written in an interval", "ms", log="xy")

    unit = memcpy[REFERENCE.pages]
    return all(
        [
            target("Reference: felt pause / memcpy", median(reference) / unit, 0.25),
            target("Reference: its p99 / memcpy", percentile(reference, 99) / unit, 0.5),
            target("Felt pause, 16 GiB / 1 GiB", median(large) / median(reference), 1.5),
            target("Idle guest: felt pause, ms", median(idle), 1),
            target("1 GiB to disk: added pause / requests in flight", added / flight, 1),
            target("224,000 pages: felt pause / memcpy", median(heavy) / memcpy[HEAVY.pages], 1),
        ]
    )
