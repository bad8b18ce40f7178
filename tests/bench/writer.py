# SPDX-License-Identifier: GPL-2.0-or-later
"""The writer, beside what the disk and the spare cores can do by themselves."""

import os
import shutil
import subprocess
import time
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import median

from bench.measure import elapsed_ms, reference_guest, target
from rig.bare import MIB, PAGE, REFERENCE, Workload
from rig.host import kvm_boots_linux
from rig.linux import Linux, create_job_disk, drive_args, linux_args
from rig.oracle import completed, start
from rig.paths import BUILD
from rig.vm import VM

BARE_WRITER = BUILD / "out/cp/tests/bench/bare-writer"
ROUNDS = 5
NOISE_MIB = 512
LINUX_MIB = 512
LINUX_INTERVAL_S = 2
UNITS = 10_000  # more than it has time for
# It keeps a core busy, and writes next to nothing.
BYSTANDER = Workload(mib=1, pages=1)
PAGES_AT_MIB = 32
TARGET = 1 / 0.8
ROW = "{:<36}{:>7}{:>8}{:>9}{:>9}{:>9}{:>7}"


def bare_ms(how: str, file: Path, number: int) -> float:
    return int(subprocess.check_output([BARE_WRITER, how, file, str(number)])) / 1000


def spare_cores(running: bool) -> int:
    return max(1, len(os.sched_getaffinity(0)) - running)


@dataclass
class Case:
    """Each round has the writer's time, and then those of its baselines."""

    name: str
    folder: Path
    size: list[int] = field(default_factory=list)
    stored: list[int] = field(default_factory=list)
    ours: list[float] = field(default_factory=list)
    cores: list[float] = field(default_factory=list)
    disk: dict[str, list[float]] = field(default_factory=dict)

    def add(self, ms: float, size: int, stored: int) -> None:
        self.ours.append(ms)
        self.size.append(size)
        self.stored.append(stored)
        file = self.folder / "plain"
        for how in "buffered", "direct", "overlapped":
            self.disk.setdefault(how, []).append(bare_ms(how, file, stored))
            file.unlink()
            os.sync()

    def report(self) -> float:
        """The slower of the two baselines is the limit.  Noise needs no compressing."""
        ours, cores = median(self.ours), median(self.cores or [0])
        disk = min(map(median, self.disk.values()))
        sizes = (f"{median(values) / MIB:.1f}" for values in (self.size, self.stored))
        times = (f"{ms:.1f}" if ms else "-" for ms in (ours, disk, cores))
        print(ROW.format(self.name, *sizes, *times, f"{max(disk, cores) / ours:.2f}"), flush=True)
        return ours / max(disk, cores)


def first_checkpoint(name: str, pages: Path, running: bool, compressible: bool) -> Case:
    """From start-cp until it is durable, for a guest with these pages in its RAM."""
    folder, size = pages.parent, pages.stat().st_size
    case = Case(f"{name}, first, guest {'runs' if running else 'stopped'}", folder)
    store, ram = folder / "run.cp", folder / "ram"
    # The firmware keeps its tables at the top.
    mib = PAGES_AT_MIB + size // MIB + 2
    with ram.open("wb") as file:
        file.truncate(mib * MIB)
        file.seek(PAGES_AT_MIB * MIB)
        file.write(pages.read_bytes())
    backend = f"memory-backend-file,id=ram,size={mib}M,mem-path={ram},share=off,prealloc=on"
    args = "-object", backend, "-machine", "memory-backend=ram"
    os.sync()

    with reference_guest(*args, workload=replace(BYSTANDER, ram_mib=mib)) as guest:
        vm = guest.vm
        vm.qmp("cont" if running else "stop")
        for _ in range(ROUNDS):
            ms = elapsed_ms(partial(start, vm, store))
            stored = vm.qmp("query-cp")["stored-bytes"]
            vm.qmp("stop-cp")
            shutil.rmtree(store)
            os.sync()
            case.add(ms, size, stored)
            if compressible:
                case.cores.append(bare_ms("compress", pages, spare_cores(running)))
        vm.qmp("cont")
    ram.unlink()
    return case


def later_noise(folder: Path) -> Case:
    """From the end of the pause until it is durable."""
    case, store = Case("Noise, later, guest runs", folder), folder / "run.cp"
    with reference_guest(workload=replace(REFERENCE, noise=True)) as guest:
        start(guest.vm, store)
        for _ in range(ROUNDS):
            guest.wait_rounds()
            guest.vm.qmp("take-cp")
            info = completed(guest.vm)
            case.add(info["write-us"] / 1000, info["dirty-pages"] * PAGE, info["stored-bytes"])
    shutil.rmtree(store)
    return case


def new_pages(vm: VM, file: Path, seen: dict[bytes, None]) -> bytes:
    """Those in the guest's RAM that it has not had before."""
    vm.save_memory(0, LINUX_MIB * MIB, file)
    before = len(seen)
    with file.open("rb") as dump:
        seen.update(dict.fromkeys(iter(partial(dump.read, PAGE), b"")))
    return b"".join(list(seen)[before:])


def later_linux(pages: Path) -> Case:
    """As later_noise().  Leaves in `pages` all the different ones that Linux has had."""
    folder = pages.parent
    case, store = Case("Linux, later, guest stopped", folder), folder / "run.cp"
    disk = create_job_disk(folder / "disk.qcow2")
    accel = "kvm" if kvm_boots_linux() else "tcg"
    seen: dict[bytes, None] = {}
    with VM([*linux_args(accel, ram=LINUX_MIB), *drive_args(disk)]) as vm:
        guest = Linux(vm)
        guest.wait_boot()
        guest.start_job(UNITS)
        vm.qmp("stop")
        start(vm, store)
        new_pages(vm, pages, seen)
        for _ in range(ROUNDS):
            vm.qmp("cont")
            time.sleep(LINUX_INTERVAL_S)
            vm.qmp("stop")
            size = pages.write_bytes(new_pages(vm, pages, seen))
            os.sync()
            vm.qmp("take-cp")
            info = completed(vm)
            case.add(info["write-us"] / 1000, size, info["stored-bytes"])
            case.cores.append(bare_ms("compress", pages, spare_cores(False)))
    shutil.rmtree(store)
    pages.write_bytes(b"".join(seen))
    return case


def bench(folder: Path) -> bool:
    pages, ratios = folder / "pages", {}

    def note(case: Case) -> None:
        ratios[case.name] = case.report()

    print(ROW.format("", "MiB", "stored", "ours ms", "disk ms", "cores ms", "speed"))
    pages.write_bytes(os.urandom(NOISE_MIB * MIB))
    for running in True, False:
        note(first_checkpoint("Noise", pages, running, compressible=False))
    note(later_noise(folder))
    note(later_linux(pages))
    for running in True, False:
        note(first_checkpoint("Linux", pages, running, compressible=True))
    print()
    return all([target(f"{name}: time / limit", ratio, TARGET) for name, ratio in ratios.items()])
