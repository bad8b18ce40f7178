# SPDX-License-Identifier: GPL-2.0-or-later
"""How old a standby's newest checkpoint is, with a source at 50 ms behind a link of 10 MB/s."""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

from bench.measure import event_time, percentile, reference_guest, target, verify
from rig.bare import MIB, REFERENCE, Bare, Workload
from rig.disks import usage
from rig.nginx import Nginx
from rig.oracle import completed, load_args, start
from rig.paths import QEMU_CP
from rig.standby import Follower, SlowLink, newest_id
from rig.vm import VM

RATE = 10e6
SECONDS = 10
FIRST_COPY_S = 30
SETTLING_S = 3  # the first checkpoint is as old as its copy took
SAMPLE_S = 0.02
TARGET = 0.5
SMALL = replace(REFERENCE, ram_mib=256, mib=96)
WORKLOADS = {
    "2,000 pages, 24 bytes each": replace(SMALL, pages=2000),
    "500 pages, 2 KiB each": replace(SMALL, pages=500, churn=True),
}

Method = Callable[[str, Path], AbstractContextManager[object]]


class Figures(NamedTuple):
    first_s: float
    ages_s: list[float]  # empty if it never had a checkpoint
    mb_per_s: float = 0
    source_mb_per_s: float = 0
    disk_mib: float = 0


@contextmanager
def copy_loop(url: str, dest: Path) -> Iterator[None]:
    """With an empty cache, and never held up by a prune of the copy."""
    script = 'while kill -0 $PPID; do "$0" copy "$1" "$2"; done'
    env = os.environ | {"QEMU_CP_CACHE_DIR": str(dest.parent / "cache")}
    with subprocess.Popen(
        ["sh", "-c", script, QEMU_CP, url, dest],
        env=env,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as loop:
        try:
            yield
        finally:
            os.killpg(loop.pid, signal.SIGKILL)


def watch(vm: VM, link: SlowLink, dest: Path) -> Figures:
    """Reads the copy's catalog itself.  A checkpoint's age counts from its CP_COMPLETED."""
    began = time.monotonic()
    while newest_id(dest) is None:
        if time.monotonic() > began + FIRST_COPY_S:
            return Figures(FIRST_COPY_S, [])
        time.sleep(SAMPLE_S)
    first_s = time.monotonic() - began
    time.sleep(SETTLING_S)
    began, sent, samples = time.monotonic(), link.sent, []
    while time.monotonic() < began + SECONDS:
        samples.append((time.time(), newest_id(dest)))
        time.sleep(SAMPLE_S)
    rate = (link.sent - sent) / (time.monotonic() - began) / 1e6
    # Its event comes a moment after its slot.
    completed(vm, id=samples[-1][1])
    events = vm.events("CP_COMPLETED")
    done = {event["data"]["id"]: event_time(event) for event in events}
    since, until = samples[0][0], samples[-1][0]
    stored = sum(e["data"]["stored-bytes"] for e in events if since < event_time(e) <= until)
    ages = [now - done[id] for now, id in samples if id is not None]
    return Figures(first_s, ages, rate, stored / (until - since) / 1e6)


def measure(folder: Path, workload: Workload, method: Method) -> Figures:
    folder.mkdir()
    store, dest = folder / "run.cp", folder / "standby.cp"
    with (
        Nginx(folder) as nginx,
        SlowLink(nginx, RATE) as link,
        reference_guest(workload=workload) as guest,
    ):
        start(guest.vm, store, 50, keep=8)
        with method(link.url(store), dest):
            figures = watch(guest.vm, link, dest)
    if figures.ages_s:
        figures = figures._replace(disk_mib=usage(dest) / MIB)
        with VM([*workload.args(), *load_args(dest)]) as vm:
            verify(Bare(vm))
    shutil.rmtree(folder)
    return figures


def show(name: str, figures: Figures) -> None:
    if not figures.ages_s:
        print(f"  {name:<16}no checkpoint after {FIRST_COPY_S} s", flush=True)
        return
    print(
        f"  {name:<16}first checkpoint after {figures.first_s:.1f} s; then its age is "
        f"{median(figures.ages_s):.2f} s, p99 {percentile(figures.ages_s, 99):.2f} s; "
        f"{figures.mb_per_s:.1f} MB/s, of {figures.source_mb_per_s:.1f} that the source stores; "
        f"{figures.disk_mib:.0f} MiB on disk",
        flush=True,
    )


def bench(folder: Path) -> bool:
    met = True
    for name, workload in WORKLOADS.items():
        print(name)
        ours = measure(folder / "run", workload, Follower)
        show("copy --follow", ours)
        loop = measure(folder / "run", workload, copy_loop)
        show("a loop of copy", loop)
        # A copy with no checkpoint lacks all of the run.
        ours_s, loop_s = (median(figures.ages_s or [FIRST_COPY_S]) for figures in (ours, loop))
        met &= target(f"Standby's age / a loop's, {name}", ours_s / loop_s, TARGET)
    return met
