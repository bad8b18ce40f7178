# SPDX-License-Identifier: GPL-2.0-or-later
"""What Linux changes in an interval, and how much of that is new."""

import shutil
import time
from pathlib import Path
from statistics import mean

from rig import tool
from rig.bare import MIB
from rig.host import kvm_boots_linux
from rig.linux import Linux, create_job_disk, drive_args, linux_args
from rig.oracle import completed
from rig.vm import VM

RAM_MIB = 512
INTERVALS_S = (1, 2, 4, 8)
RUN_S = 16
WARMUP_S = 2
WORKLOADS = {
    "compile": "/job 10000",
    "bonnie++": "while /usr/sbin/bonnie++ -q -f -u 0:0 -d /tmp -s 512 -r 256 -n 1; do :; done",
    "stream": "PATH=/usr/bin; gcc -O2 -o /stream /stream.c && /stream",
}
ROW = "{:<10}{:>4}{:>10}{:>12}{:>10}{:>12}{:>11}{:>11}"


def record(command: str, accel: str, seconds: int, store: Path) -> None:
    disk = create_job_disk(store.with_name("disk.qcow2"))
    with VM([*linux_args(accel, ram=RAM_MIB), *drive_args(disk)]) as vm:
        guest = Linux(vm)
        guest.wait_boot()
        guest.start_on_disk(command)
        time.sleep(WARMUP_S)
        count = RUN_S // seconds + 1
        vm.qmp("start-cp", store=str(store), interval=seconds * 1000, count=count)
        completed(vm, timeout=600, id=count - 1)
        if guest.run("cat /tmp/job.status 2>/dev/null || true"):
            raise RuntimeError(f"'{command}' ended early:\n{guest.output('job')}")


def cells(rows: list[dict[str, int]], unit: str) -> tuple[str, str]:
    """How many were dirty, and the share of the copies made that needed no new chunk."""
    dirty = mean(row[f"dirty-{unit}"] for row in rows)
    known = sum(row[f"zero-{unit}"] + row[f"duplicate-{unit}"] for row in rows)
    copies = known + sum(row[f"new-{unit}"] for row in rows)
    return f"{dirty:.0f}", f"{known / copies:.0%}" if copies else "-"


def bench(folder: Path) -> bool:
    accel, store = "kvm" if kvm_boots_linux() else "tcg", folder / "run.cp"
    print(f"{RUN_S} s of each with {RAM_MIB} MiB under {accel}; means, without the first\n")
    print(
        ROW.format("", "s", "pages", "duplicates", "blocks", "duplicates", "MiB each", "MiB in all")
    )
    for name, command in WORKLOADS.items():
        for seconds in INTERVALS_S:
            record(command, accel, seconds, store)
            rows = tool.query("stats", store)
            sizes = [row["stored-bytes"] / MIB for row in rows]
            counts = *cells(rows[1:], "pages"), *cells(rows[1:], "blocks")
            stored = f"{mean(sizes[1:]):.1f}", f"{sum(sizes):.0f}"
            print(ROW.format(name, seconds, *counts, *stored), flush=True)
            shutil.rmtree(store)
    return True
