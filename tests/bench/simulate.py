# SPDX-License-Identifier: GPL-2.0-or-later
"""Parallel simulation beside a serial one, and the cost of an interval's start and end."""

import os
import shutil
import time
from pathlib import Path
from statistics import median
from unittest.mock import patch

from bench.measure import target
from rig import lab, tool
from rig.bare import REFERENCE, Bare, Workload
from rig.linux import Linux, create_job_disk, drive_args, linux_args
from rig.nested import linux_kvm
from rig.nginx import Nginx
from rig.oracle import completed, load_args, start
from rig.vm import VM
from rig.wait import wait_until

ROUNDS = 3
INTERVALS = 12
INTERVAL_MS = 2000  # the default
TIMELESS = Workload(
    ram_mib=REFERENCE.ram_mib, mib=REFERENCE.mib, pages=REFERENCE.pages, timeless=True
)
LINUX_UNITS = 2


def record(store: Path) -> None:
    with VM(TIMELESS.args()) as vm:
        Bare(vm).wait_rounds()
        # The first checkpoint takes long, and would make an interval of its own length.
        start(vm, store)
        vm.qmp("set-cp", interval=INTERVAL_MS)
        completed(vm, id=INTERVALS + 1)
        vm.kill()
    tool.run("prune", store, "--keep", f"1-{INTERVALS + 1}")


def simulate(store: Path | str, out: Path, *args: tool.Arg) -> tuple[float, lab.Result]:
    shutil.rmtree(out, ignore_errors=True)
    started = time.monotonic()
    result = lab.simulate(store, out, *args)
    return time.monotonic() - started, result


def speed_up(store: Path, out: Path) -> bool:
    serial, parallel, predicted = [], [], []
    for _ in range(ROUNDS):
        seconds, whole = simulate(
            store, out, "--plugin", "cache", "--checkpoints", f"1,{INTERVALS + 1}"
        )
        serial.append(seconds)
        seconds, parts = simulate(store, out, "--plugin", "cache", "-j", 2)
        parallel.append(seconds)
        predicted.append(lab.query("plan", "speedup", "--from", out)["speedup"])
        if parts["instructions"] != whole["instructions"]:
            raise RuntimeError("The intervals do not add up, so the figures are worthless")
        print(f"serial {serial[-1]:.1f} s, -j 2 {seconds:.1f} s, plan {predicted[-1]:.2f}")
    achieved = median(serial) / median(parallel)
    print(f"{whole['instructions']:,} instructions; speed-up {achieved:.2f}")
    return all(
        [
            target("-j 2 / serial, with the cache plugin", 1 / achieved, 1 / 1.8),
            target(
                "Its distance from plan's prediction", abs(achieved / median(predicted) - 1), 0.1
            ),
        ]
    )


def start_seconds(store: Path | str, out: Path) -> list[float]:
    """From the start of each job's Python until its guest runs."""
    _, result = simulate(store, out, "-j", 1, "--to", 4)
    return [a["running"] - a["started"] for i in result["intervals"] for a in i["attempts"]]


def starting(store: Path, folder: Path) -> bool:
    local = median(start_seconds(store, folder / "out"))
    with Nginx(folder) as nginx, patch.dict(os.environ, QEMU_CP_CACHE_DIR=str(folder / "cache")):
        remote = start_seconds(nginx.url(store), folder / "out")
    print(f"A start takes {local:.2f} s; over HTTP {median(remote):.2f} s")
    return target("Starting an interval from a local store, s", local, 0.3)


def finding(store: Path) -> bool:
    """Both run the same writes of the guest; only one looks for the end."""
    args = [*TIMELESS.args("tcg"), "-S", "-load-cp", f"{load_args(store, 1)[1]},lazy=off"]
    ratios = []
    for _ in range(ROUNDS + 2):
        with VM([*args, "-icount", "shift=0,rr=record"]) as vm:
            started = time.monotonic()
            vm.qmp("run-to-cp", id=2)
            if vm.wait_event("CP_REACHED", 600)["data"]["end"] != "matched":
                raise RuntimeError("The end was not found")
            searching = time.monotonic() - started
            goal = Bare(vm).mailbox().writes
        with VM([*args, "-icount", "shift=0"]) as vm:
            first = Bare(vm).mailbox().writes
            started = time.monotonic()
            vm.qmp("cont")
            time.sleep(searching)
            vm.qmp("stop")
            each = (time.monotonic() - started) / (Bare(vm).mailbox().writes - first)
        ratios.append(searching / (each * (goal - first)))
    return target("Finding an interval's end / plain -icount", median(ratios), 1.15)


def linux(folder: Path) -> None:
    """The true total is that of one simulation from the first checkpoint to the job's end."""
    disk, store = create_job_disk(folder / "disk.qcow2"), folder / "linux.cp"
    with linux_kvm(folder) as place:
        place.push(disk)
        with VM([*linux_args("kvm"), *drive_args(disk)], place=place) as vm:
            guest = Linux(vm)
            guest.wait_boot()
            guest.start_job(LINUX_UNITS)
            guest.job_checksum()
            vm.console.send(f"echo READ; sleep 1; chroot /disk /job {LINUX_UNITS}; poweroff -f\n")
            wait_until(lambda: "READ" in vm.console.text(), "the shell to read its line")
            vm.qmp("stop")
            start(vm, store, 1000)
            vm.qmp("cont")
            vm.wait(1200)
        place.pull(store)
    ids = tool.ids(store)
    serial = "--checkpoints", f"0,{ids[-1]}", "--mips", 1000
    _, whole = simulate(store, folder / "out", "--estimate", *serial)
    _, parts = simulate(store, folder / "out", "--estimate")
    error = parts["instructions"] / whole["instructions"] - 1
    print(f"\nLinux from KVM, with --estimate: {parts['ends']}; serial: {whole['ends']}")
    print(f"{parts['instructions']:,} against {whole['instructions']:,} instructions: {error:+.1%}")
    for interval in parts["intervals"]:
        print(" ", interval["end"], interval.get("budget", ""), f"{interval['instructions']:,}")


def bench(folder: Path) -> bool:
    store = folder / "run.cp"
    record(store)
    met = [speed_up(store, folder / "out"), starting(store, folder), finding(store)]
    linux(folder)
    return all(met)
