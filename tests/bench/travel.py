# SPDX-License-Identifier: GPL-2.0-or-later
"""Steps and searches backwards, beside a plain replay of the same intervals."""

import statistics
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

from bench.measure import elapsed_ms, target
from rig import exact, guests, tool
from rig.gdb import Gdb
from rig.oracle import take
from rig.travel import Replay, plain_replay, record_panic, run_to
from rig.vm import VM

INTERVALS = 10
INTERVAL_MS = 500
ROUNDS = 3
STEPS = 100


def record(folder: Path, native: bool) -> tuple[Path, int]:
    """Linux as it compiles.  Returns the store, and the first of its checkpoints."""
    store = folder / "run.cp"
    with exact.recorded(store, exact.machine(folder / "disk.qcow2"), native) as guest:
        guest.start_job(1000)
        guest.run("sleep 2", 600)
        guest.vm.qmp("set-cp", interval=INTERVAL_MS)
        first = take(guest.vm)["id"]
        guest.vm.wait_event("CP_COMPLETED", 600, id=first + INTERVALS)
    tool.run("prune", store, "--keep", f"{first}-{first + INTERVALS}")
    return store, first


def replay_ms(vm: VM, store: Path, first: int) -> list[float]:
    """Of each interval, in one QEMU that keeps its translated code."""
    vm.qmp("load-cp", store=str(store), id=first, disks="scratch", lazy=False)
    return [elapsed_ms(partial(run_to, vm, first + n + 1)) for n in range(INTERVALS)]


def search_ms(vm: Replay, gdb: Gdb, last: int, insert: str) -> float:
    """From the end to the start, with a breakpoint or watchpoint that is never hit."""
    vm.seek(last)
    gdb.request(insert)
    replies: list[str] = []
    ms = elapsed_ms(lambda: replies.append(gdb.move("bc")))
    gdb.request("z" + insert[1:])
    if "replaylog:begin" not in replies[0]:
        raise RuntimeError(f"The search has ended early: {replies[0]}")
    return ms


def measure(folder: Path, native: bool) -> bool:
    folder.mkdir()
    store, first = record(folder, native)
    name, middle = "--native" if native else "--exact", INTERVALS // 2
    rounds: dict[str, list[Any]] = {kind: [] for kind in ("plain", "break", "watch", "step")}
    with (
        plain_replay(store, first, folder / "scratch") as plain,
        Replay(store) as vm,
        vm.stub() as gdb,
    ):
        vm.seek(first + middle + 1)
        gdb.move("bs")
        length = vm.where()[1]
        for number in range(ROUNDS):
            rounds["plain"].append(replay_ms(plain, store, first))
            # In the kernel's code and in its data, which no instruction reaches at these addresses.
            rounds["break"].append(search_ms(vm, gdb, first + INTERVALS, "Z0,ffffffff81000123,1"))
            rounds["watch"].append(search_ms(vm, gdb, first + INTERVALS, "Z2,ffffffff81000120,8"))
            vm.seek(first + middle, length * (number + 1) // (ROUNDS + 1))
            rounds["step"].append([elapsed_ms(lambda: gdb.move("bs")) for _ in range(STEPS + 1)])
        memory = vm.position()["waypoint-bytes"] / 2**20

    whole = statistics.median(map(sum, rounds["plain"]))
    interval = statistics.median(each[middle] for each in rounds["plain"])
    firsts = statistics.median(each[0] for each in rounds["step"])
    repeated = [ms for each in rounds["step"] for ms in each[1:]]
    step = statistics.mean(repeated)
    print(f"{name}: a replay takes {whole:.0f} ms, and its middle interval {interval:.0f} ms")
    print(
        f"  reverse-stepi: {firsts:.0f} ms at first, then {step:.1f} (at most {max(repeated):.1f})"
    )
    print(f"  states in memory: {memory:.0f} MiB")
    met = [target(f"{name}: a repeated reverse-stepi / its interval", step / interval, 0.05)]
    for kind in "break", "watch":
        ratio = statistics.median(rounds[kind]) / whole
        met.append(target(f"{name}: reverse-continue, {kind}point / replay", ratio, 1.5))
    return all(met)


def from_panic(folder: Path) -> bool:
    """A search that finds something, and so has to go there too."""
    store = folder / "panic.cp"
    first = record_panic(store, interval=INTERVAL_MS, between=INTERVALS)
    symbols = subprocess.check_output(["nm", guests.built("buggy") / "init"], text=True)
    (service,) = (line.split()[0] for line in symbols.splitlines() if line.endswith(" service"))
    plains, searches = [], []
    with (
        plain_replay(store, first, folder / "scratch") as plain,
        Replay(store) as vm,
        vm.stub() as gdb,
    ):
        gdb.watch(int(service, 16) + 16, 8)
        vm.seek(first + INTERVALS + 1)
        gdb.move("bc")
        first = vm.where()[0]
        for _ in range(ROUNDS):
            plains.append(sum(replay_ms(plain, store, first)))
            vm.seek(first + INTERVALS)
            searches.append(elapsed_ms(partial(gdb.move, "bc")))
            if vm.where()[0] != first:
                raise RuntimeError("The search has missed the write")
    ratio = statistics.median(searches) / statistics.median(plains)
    print(f"panic: a replay takes {statistics.median(plains):.0f} ms")
    return target("panic: reverse-continue to the write / replay", ratio, 1.5)


def bench(folder: Path) -> bool:
    compiling = [measure(folder / "exact", False), measure(folder / "native", True)]
    return all([*compiling, from_panic(folder)])
