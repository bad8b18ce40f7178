# SPDX-License-Identifier: GPL-2.0-or-later
"""What every method of saving is measured with."""

import itertools
import math
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from rig.bare import REFERENCE, Bare, Workload, tsc_hz
from rig.qmp import Event
from rig.vm import VM

# The README's interval, and a guest that gives the writer something to do
HEADLINE_MS = 500
CHURNING = replace(REFERENCE, churn=True)


@dataclass
class Result:
    """One value a snapshot, in milliseconds or bytes; `lost` is in % of the guest's speed."""

    name: str
    felt: list[float] = field(default_factory=list)
    takes: list[float] = field(default_factory=list)
    lost: list[float] = field(default_factory=list)
    size: list[float] = field(default_factory=list)
    load: list[float] = field(default_factory=list)


@contextmanager
def reference_guest(
    *args: str | Path, accel: str = "kvm", workload: Workload = REFERENCE
) -> Iterator[Bare]:
    with VM([*workload.args(accel), *args]) as vm:
        guest = Bare(vm)
        guest.wait_rounds()
        yield guest
        verify(guest)


def verify(guest: Bare) -> None:
    if guest.wait_rounds().mismatches:
        raise RuntimeError("The guest found a wrong page, so the figures are worthless")


def elapsed_ms(action: Callable[[], object]) -> float:
    started = time.monotonic()
    action()
    return (time.monotonic() - started) * 1000


@contextmanager
def longest_gap(guest: Bare, gaps: list[float]) -> Iterator[None]:
    """Append the longest time without progress, whatever its cause, that the guest saw."""
    since = guest.mailbox().cpus[0].tsc
    yield
    guest.wait_rounds(1)
    gaps.append(max((gap.us for gap in guest.gaps(since=since)), default=0) / 1000)


def longest_gaps(guest: Bare, times: list[float]) -> list[float]:
    """The guest's longest gap between each two of these values of time.time()."""
    now, tsc = time.time(), guest.mailbox().cpus[0].tsc
    marks = [tsc - int((now - at) * tsc_hz()) for at in times]
    gaps = guest.gaps(since=marks[0])
    return [
        max((gap.us / 1000 for gap in gaps if begin <= gap.start < end), default=0)
        for begin, end in itertools.pairwise(marks)
    ]


def speed(guest: Bare, meanwhile: Callable[[], object]) -> float:
    """Its writes a second."""
    before = guest.mailbox().writes
    ms = elapsed_ms(meanwhile)
    return (guest.mailbox().writes - before) * 1000 / ms


def memcpy_ms(folder: Path, mib: int = REFERENCE.mib, pages: int = REFERENCE.pages) -> float:
    program = folder / "memcpy"
    source = Path(__file__).with_name("memcpy.c")
    # Without builtins, the compiler can neither drop nor replace the C library's copy.
    subprocess.run(
        ["cc", "-O2", "-fno-builtin", "-Wall", "-Werror", "-o", program, source], check=True
    )
    return int(subprocess.check_output([program, str(mib), str(pages)])) / 1000


def event_time(event: Event) -> float:
    return float(event["timestamp"]["seconds"] + event["timestamp"]["microseconds"] / 1e6)


# What target() has printed
verdicts: list[str] = []


def target(what: str, value: float, limit: float) -> bool:
    verdict = "met" if value <= limit else "MISSED"
    verdicts.append(f"{what:<56}{value:>8.3g}   at most {limit:<8.3g}{verdict}")
    print(verdicts[-1], flush=True)
    return value <= limit


def percentile(values: Sequence[float], percent: float) -> float:
    """By nearest rank, so of fewer than 100 values the 99th is the largest."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]
