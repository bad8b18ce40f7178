# SPDX-License-Identifier: GPL-2.0-or-later
"""Recording Linux exactly as it runs workloads, and judging the replay."""

import subprocess
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rig import lab, tool
from rig.linux import Linux, create_job_disk, drive_args, linux_args
from rig.paths import QEMU_LAB
from rig.vm import VM
from rig.workloads import InGuest

_REPLAY_SECONDS = 3600


def machine(
    disk: Path, accel: str = "tcg", *, ram: int = 512, cpus: int = 1, cpu: str = "qemu64"
) -> list[str | Path]:
    """QEMU's arguments for Linux with a new job disk."""
    return [*linux_args(accel, ram=ram, cpus=cpus), "-cpu", cpu, *drive_args(create_job_disk(disk))]


@contextmanager
def recorded(store: Path, args: Iterable[str | Path], native: bool = True) -> Iterator[Linux]:
    """The guest once it has booted.  The recording starts before that."""
    options = ["--exact", "--native"] if native else ["--exact"]
    with VM(args, program=[QEMU_LAB, "record", store, *options, "--"]) as vm:
        guest = Linux(vm)
        guest.wait_boot()
        yield guest
        vm.quit()


def stretches(vm: VM) -> int:
    """How often the guest has run under KVM so far."""
    return int(vm.qmp("query-cp")["native"]["stretches"])


def replay(store: Path, out: Path, *args: tool.Arg) -> lab.Result:
    """Simulate, and leave the intervals that fail to the caller.  None gets a second try."""
    with lab.started("simulate", store, "--out", out, "--retries", 0, *args) as process:
        return finish_replay(process, out)


def finish_replay(process: subprocess.Popen[str], out: Path) -> lab.Result:
    _, stderr = process.communicate(timeout=_REPLAY_SECONDS)
    assert (out / "result.json").exists(), f"qemu-lab gave {process.returncode}:\n{stderr}"
    return lab.result(out)


def inexact(store: Path, intervals: Iterable[dict[str, Any]], runs: list[InGuest]) -> list[str]:
    """A line for each interval that is not exact, which names the workloads that ran in it."""
    times = {row["id"]: row["time-us"] / 1e6 for row in tool.query("list", store)}
    lines = []
    for interval in intervals:
        if interval["end"] != "exact":
            first, last = interval["from"], interval["to"]
            names = [
                str(run.workload)
                for run in runs
                if run.created <= times[last] and times[first] <= (run.removed or time.time())
            ]
            lines.append(
                f"From checkpoint {first} to {last}, with {', '.join(names) or 'no workload'}: "
                f"{interval.get('error', interval['end'])}"
            )
    return lines


def assert_exact(store: Path, result: lab.Result, runs: list[InGuest]) -> None:
    """The simulation has every interval of the store, and each is exact."""
    lines = inexact(store, result["intervals"], runs)
    assert not lines, "\n".join(["Not every interval is exact:", *lines])
    assert [interval["to"] for interval in result["intervals"]] == tool.ids(store)[1:]
