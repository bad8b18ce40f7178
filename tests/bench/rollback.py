# SPDX-License-Identifier: GPL-2.0-or-later
"""Rolling back in place, beside loadvm."""

import re
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from bench import stock
from bench.measure import elapsed_ms, percentile, reference_guest, target
from rig import port
from rig.bare import REFERENCE, Bare
from rig.disks import MIB, Drive, create, drive, idle_args
from rig.linux import Linux, drive_args, linux_args
from rig.oracle import start, take
from rig.vm import VM
from rig.wait import wait_until

ROUNDS = 100


def through_qmp(store: Path | None) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {"just taken": [], "once more": [], "the one before": []}
    with reference_guest(workload=replace(REFERENCE, pages=500)) as guest:
        start(guest.vm, store)
        for _ in range(ROUNDS):
            ids = [take(guest.vm)["id"] for _ in range(2)]
            for case, id in zip(times, (ids[1], ids[1], ids[0]), strict=True):
                time.sleep(0.02)
                times[case].append(elapsed_ms(partial(guest.vm.qmp, "load-cp", id=id)))
                assert guest.vm.qmp("query-cp")["load"]["pages"] >= 500
    return times


def by_the_guest(folder: Path) -> float:
    shared = folder / "shared"
    with VM([*replace(REFERENCE, pages=50, loop=True).args(), *port.device_args(shared)]) as vm:
        Bare(vm).wait_running()
        start(vm, None)
        port.map_port(vm)
        wait_until(lambda: port.shared_words(shared)[0] > 100, "the guest to loop")
        rates = []
        for _ in range(9):
            count, began = port.shared_words(shared)[0], time.monotonic()
            time.sleep(0.5)
            rates.append((port.shared_words(shared)[0] - count) / (time.monotonic() - began))
        if port.shared_words(shared)[1]:
            raise RuntimeError("The guest found a wrong page, so the figures are worthless")
    return median(rates)


def without_rollbacks() -> float:
    """Rounds a second of the same work, which no rate of rollbacks can exceed."""
    with reference_guest(workload=replace(REFERENCE, pages=50)) as guest:
        rates = []
        for _ in range(5):
            count, began = guest.mailbox().rounds, time.monotonic()
            time.sleep(0.2)
            rates.append((guest.mailbox().rounds - count) / (time.monotonic() - began))
    return median(rates)


def fuzzer() -> float:
    """Inputs a second, from the program's start until it has found its crash."""
    with VM(port.linux_with_port()) as vm:
        guest = port.boot(vm)
        start(vm, None)
        rates = []
        for _ in range(9):
            began = time.monotonic()
            output = guest.run("fuzzer", 300)
            found = re.fullmatch(r"Run (\d+) crashed on 'BUG.?'", output)
            if not found:
                raise RuntimeError(f"The fuzzer has not found its crash: {output}")
            rates.append(int(found[1]) / (time.monotonic() - began))
    return median(rates)


def with_virtio(folder: Path) -> tuple[float, float]:
    """The medians of the first and of the last thousand in 10,000."""
    disk = folder / "disk.raw"
    disk.write_bytes(bytes(1 << 20))
    with VM([*linux_args(), *drive_args(disk, "raw")]) as vm:
        guest = Linux(vm)
        guest.wait_boot()
        guest.keep_devices_busy()
        start(vm, None)
        times = [elapsed_ms(lambda: vm.qmp("load-cp")) for _ in range(10_000)]
    return median(times[:1000]), median(times[-1000:])


def with_disk_writes(folder: Path, mib: int, disks: str) -> float:
    """The median, for a full disk of that size with 100 scattered blocks to undo."""
    image = create(folder / "disk.raw", mib * MIB)
    with VM(idle_args() + drive(image)) as vm:
        disk = Drive(vm, folder)
        for at in range(0, mib, 64):
            disk.write(1, at * MIB, 64 * MIB)
        start(vm, None)
        times = []
        for _ in range(21):
            for block in range(100):
                disk.write(2, block * (mib * MIB // 100 & -4096))
            disk.io("flush")
            times.append(elapsed_ms(partial(vm.qmp, "load-cp", disks=disks)))
    return median(times)


def bench(folder: Path) -> bool:
    loadvm = median(stock.savevm(folder).load)
    print(f"loadvm: {loadvm:.0f} ms")
    worst = 0.0
    for name, store in ("memory", None), ("a folder", folder / "run.cp"):
        for how, times in through_qmp(store).items():
            worst = max(worst, median(times))
            print(
                f"500 pages, {name}, {how}: {median(times):.2f} ms, p99 {percentile(times, 99):.2f}"
            )
    rate = by_the_guest(folder)
    print(f"50 pages, by the guest: {rate:.0f} a second", end="")
    print(f"; without rollbacks, {without_rollbacks():.0f}")
    inputs = fuzzer()
    print(f"The example fuzzer in Linux, under TCG: {inputs:.0f} inputs a second")
    early, late = with_virtio(folder)
    print(f"Linux with a virtio disk and NIC: {early:.2f} ms at first, {late:.2f} ms at last")
    small, large = (with_disk_writes(folder, mib, "image") for mib in (64, 2048))
    scratch = with_disk_writes(folder, 2048, "scratch")
    print(f"100 disk blocks of 64 MiB: {small:.1f} ms; of 2 GiB: {large:.1f} ms", end="")
    print(f", or {scratch:.1f} ms on scratch\n")
    return all(
        [
            target("A rollback through QMP / loadvm", worst / loadvm, 1 / 200),
            target("A round of the guest's loop, ms", 1000 / rate, 1000 / 5000),
            target("An input of the example fuzzer, ms", 1000 / inputs, 1000 / 500),
            target("The last thousand rollbacks / the first", late / early, 1.2),
            target("Undoing writes to a large image / a small one", large / small, 1.5),
        ]
    )
