# SPDX-License-Identifier: GPL-2.0-or-later
"""Exact recording and replay of Linux, beside the host and plain TCG."""

import os
import shutil
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from bench.measure import target
from rig import end_to_end, exact, lab, workloads
from rig.linux import Linux
from rig.oracle import take
from rig.vm import VM
from rig.workloads import InGuest, Workload

ROUNDS = 2
# The last is run from boot to result.  rig/workloads.py has the units.
SIZES = {
    "compute": 600,
    "compute-static": 600,
    "gzip": 48 << 10,
    "xz": 2 << 10,
    "python": 2000,
    "chase": 200,
    "sha256sum": 128,
    "compile": 75,
    "compiles": 18,
    "syscalls": 1000,
    "job": 8 << 10,
}
NATIVE_TO_HOST = {
    **dict.fromkeys(["compute", "compute-static"], 1.2),
    **dict.fromkeys(["gzip", "xz", "python", "chase"], 2.5),
    "compile": 6,
}
RECORDING_TO_TCG = 1.5
REPLAY_TO_TCG = 1.25
RUN_TO_PLAIN = 0.6
JOBS = 2
NODES = 16, 64, 256
COLUMNS = "host", "plain TCG", "--exact", "--native", "replay"

# Seconds, by row and column
Times = dict[tuple[Workload, str], list[float]]


def take_turn(guest: Linux, row: Workload, recorded: bool) -> tuple[float, InGuest, range]:
    """The seconds, the run, and the checkpoints at which its intervals start."""
    guest.vm.qmp("cont")
    run = InGuest(guest, row)
    first = take(guest.vm)["id"] if recorded else 0
    run.start()
    seconds = run.wait()
    last = take(guest.vm)["id"] if recorded else 0
    run.check()
    guest.vm.qmp("stop")
    return seconds, run, range(first, last)


def job_seconds(intervals: list[lab.Result]) -> float:
    return float(sum(a["ended"] - a["started"] for i in intervals for a in i["attempts"]))


def one_round(folder: Path, rows: list[Workload], times: Times) -> None:
    """Three new VMs and the host take turns at each row.  Only one of them runs at a time."""
    stores = {"--exact": folder / "exact.cp", "--native": folder / "native.cp"}
    runs: dict[str, list[InGuest]] = defaultdict(list)
    starts: dict[tuple[Workload, str], range] = {}
    with ExitStack() as stack:
        guests: dict[str, Linux] = {}
        for column in "plain TCG", *stores:
            args = exact.machine(folder / f"{len(guests)}.qcow2")
            if column in stores:
                recording = exact.recorded(stores[column], args, column == "--native")
                guests[column] = stack.enter_context(recording)
            else:
                guests[column] = Linux(stack.enter_context(VM(args)))
                guests[column].wait_boot()
            # Or the first row that asks for random bytes would wait for Linux to gather entropy.
            guests[column].run("head -c 1 /dev/random >/dev/null")
            guests[column].vm.qmp("stop")
        for row in rows:
            workloads.expected(row)  # which also fills the host's page cache
            times[row, "host"].append(workloads.on_host(row).seconds)
            for column, guest in guests.items():
                seconds, run, starts[row, column] = take_turn(guest, row, column in stores)
                times[row, column].append(seconds)
                runs[column].append(run)
            print(f"{row}:", ", ".join(f"{c} {times[row, c][-1]:.2f} s" for c in COLUMNS[:-1]))
        assert exact.stretches(guests["--native"].vm), "Nothing ran under KVM"

    # This replay is only a check, so it may have all cores.
    result = exact.replay(stores["--exact"], folder / "exact")
    exact.assert_exact(stores["--exact"], result, runs["--exact"])
    result = exact.replay(stores["--native"], folder / "native", "-j", 1)
    exact.assert_exact(stores["--native"], result, runs["--native"])
    for row in rows:
        own = [i for i in result["intervals"] if i["from"] in starts[row, "--native"]]
        times[row, "replay"].append(job_seconds(own))
        print(f"{row}: replay of {len(own)} intervals {times[row, 'replay'][-1]:.2f} s")


def table(folder: Path, rows: list[Workload], rounds: int) -> bool:
    times: Times = defaultdict(list)
    for _ in range(rounds):
        (work := folder / "round").mkdir()
        one_round(work, rows, times)
        shutil.rmtree(work)
    medians = {key: median(seconds) for key, seconds in times.items()}
    print(f"\n{'Seconds':<20}", *(f"{column:>10}" for column in COLUMNS))
    for row in rows:
        print(f"{row!s:<20}", *(f"{medians[row, column]:10.2f}" for column in COLUMNS))
    print()
    met = []
    for row in rows:
        for column, baseline, limit in (
            ("--native", "host", NATIVE_TO_HOST.get(row.name)),
            ("--native", "plain TCG", RECORDING_TO_TCG),
            ("--exact", "plain TCG", RECORDING_TO_TCG),
            ("replay", "plain TCG", REPLAY_TO_TCG),
        ):
            if limit:
                ratio = medians[row, column] / medians[row, baseline]
                met.append(target(f"{row}: {column} / {baseline}", ratio, limit))
    return all(met)


def predict(out: Path, recording: float) -> None:
    """`recording` is its time with no simulation beside it, as on a node of its own."""
    result = lab.result(out)
    intervals = result["intervals"]
    simulating = sum(interval["seconds"] for interval in intervals)
    starting = (job_seconds(intervals) - simulating) / len(intervals)
    print(
        f"\nRecording alone takes {recording:.1f} s.  Simulating takes {simulating:.1f} s in all, "
        f"starting an interval {starting:.2f} s, and a pause {result['pause-us'] / 1000:.1f} ms."
    )
    costs = ["--runtime", str(recording), "--sim-slowdown", str(simulating / recording)]
    print("Nodes   In use   Best interval, s   Predicted, s   / the recording")
    for nodes in NODES:
        plan = lab.query(
            "plan", "speedup", "--from", out, *costs, "--interval", "auto", "--nodes", nodes
        )
        print(
            f"{nodes:5}{plan['nodes']:9}{plan['interval']:19.3f}{plan['seconds']:15.1f}"
            f"{plan['seconds'] / recording:18.2f}"
        )


def boot_to_result(folder: Path, job: Workload, rounds: int) -> bool:
    plain, ours, alone = [], [], []
    for number in range(rounds):
        plain.append(end_to_end.plain(folder, job))
        ours.append(end_to_end.parallel(folder / f"run-{number}", job, "kvm", JOBS))
        alone.append(end_to_end.recording(folder / f"alone-{number}.cp", job))
        print(
            f"{job}: one QEMU {plain[-1].seconds:.1f} s for {plain[-1].accesses:,} accesses, "
            f"run -j {JOBS} {ours[-1].seconds:.1f} s for {ours[-1].accesses:,}"
        )
    baseline, seconds = (median(run.seconds for run in runs) for runs in (plain, ours))
    print(f"\nFrom boot to result: one QEMU {baseline:.1f} s, run -j {JOBS} {seconds:.1f} s")
    met = target(f"{job}: run -j {JOBS} / one QEMU, with cache", seconds / baseline, RUN_TO_PLAIN)
    middle = ours.index(sorted(ours)[rounds // 2])
    predict(folder / f"run-{middle}", median(alone))
    return met


def bench(folder: Path) -> bool:
    """ROWS="gzip job=4096" in the environment chooses rows and sizes, and ROUNDS their runs."""
    words = os.environ.get("ROWS", "").split() or SIZES
    chosen = [workloads.parse(f"{w}={SIZES[w]}" if w in SIZES else w) for w in words]
    rounds = int(os.environ.get("ROUNDS") or ROUNDS)
    rows = [row for row in chosen if row.name != "job"]
    met = [table(folder, rows, rounds)] if rows else []
    if job := next((row for row in chosen if row.name == "job"), None):
        met.append(boot_to_result(folder, job, rounds))
    return all(met)
