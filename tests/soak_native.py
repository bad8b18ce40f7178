# SPDX-License-Identifier: GPL-2.0-or-later
"""`make soak-native`: mixed work under native recording, while each interval is replayed."""

import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rig import disks, exact, guests, lab, oracle
from rig.host import has_kvm
from rig.linux import Linux
from rig.paths import BUILD
from rig.wait import wait_until
from rig.workloads import InGuest, Workload, runnable

RAM_MIB = 320
AT_ONCE = 3
SCALES = 1, 4, 16
# The guest has no swap, so the anonymous memory of any three has to fit.
LARGEST = {"chase": 64, "fork": 32, "memcpy": 32}
# A boot's store is deleted once it has replayed, so these bound the disk space.
BOOT_SECONDS = 300
STORE_BYTES = 2 << 30
SHORTEST_SECONDS = 10
# Replaying is the slower, so the guest waits while it is this many intervals ahead.
AHEAD = 8
HANG_SECONDS = 900


class Boot:
    """One recording, from the boot on, with a simulation that follows it."""

    def __init__(self, folder: Path, rng: random.Random, cpus: int) -> None:
        self.rng, self.cpus = rng, cpus
        self.store, self.out = folder / "run.cp", folder / "replay"
        self.cpu = rng.choice(["qemu64", "max"])
        self.interval = rng.choice([200, 700, 2000])
        self.args = exact.machine(folder / "disk.qcow2", ram=RAM_MIB, cpus=cpus, cpu=self.cpu)
        self.deck: list[Workload] = []
        self.runs: list[InGuest] = []
        self.replayed: dict[Path, dict[str, Any]] = {}
        self.waited = 0.0

    def __str__(self) -> str:
        return f"-smp {self.cpus} -cpu {self.cpu}, a checkpoint every {self.interval} ms"

    def draw(self) -> Workload:
        """Each workload comes once before any comes again."""
        if not self.deck:
            self.deck = runnable(avx=self.cpu == "max")
            self.rng.shuffle(self.deck)
        workload = self.deck.pop()
        scale = self.rng.choice(SCALES)
        if workload.name == "reclaim" and scale == max(SCALES):
            return workload.sized(RAM_MIB)  # more than the guest has free
        size = workload.size * scale
        return workload.sized(min(size, LARGEST.get(workload.name, size)))

    def lead(self, guest: Linux, replay: subprocess.Popen[str]) -> int:
        """The intervals that are yet to be replayed.  Fails if one was not exact."""
        for file in set(self.out.glob("intervals/*/interval.json")) - self.replayed.keys():
            interval = self.replayed[file] = json.loads(file.read_text())
            if interval["end"] != "exact":
                raise AssertionError(*exact.inexact(self.store, [interval], self.runs))
        assert replay.poll() is None, f"The replay has ended early:\n{replay.communicate()[1]}"
        assert not guest.vm.events("CP_FAILED"), guest.vm.events("CP_FAILED")
        return len(oracle.history(guest.vm)) - 1 - len(self.replayed)

    def keep_pace(self, guest: Linux, replay: subprocess.Popen[str]) -> None:
        if self.lead(guest, replay) >= AHEAD:
            began = time.monotonic()
            guest.vm.qmp("stop")
            wait_until(
                lambda: self.lead(guest, replay) <= AHEAD // 2, "the replay", HANG_SECONDS, 0.2
            )
            guest.vm.qmp("cont")
            self.waited += time.monotonic() - began

    def work(self, guest: Linux, replay: subprocess.Popen[str], seconds: float) -> None:
        """Start workloads for that long, and see the last ones to their end."""
        end = time.monotonic() + seconds
        deadlines: dict[InGuest, float] = {}  # of those that run, without the time spent waiting

        def goes_on() -> bool:
            stored = sum(checkpoint["stored-bytes"] for checkpoint in oracle.history(guest.vm))
            return time.monotonic() < end and stored < STORE_BYTES

        while deadlines or goes_on():
            while len(deadlines) < AT_ONCE and goes_on():
                self.runs.append(run := InGuest(guest, self.draw()))
                run.start()
                deadlines[run] = time.monotonic() - self.waited + HANG_SECONDS
            time.sleep(0.1)
            self.keep_pace(guest, replay)
            for run, deadline in list(deadlines.items()):
                if run.has_ended():
                    run.check()
                    del deadlines[run]
                elif time.monotonic() - self.waited > deadline:
                    raise TimeoutError(f"{run.workload} has run for {HANG_SECONDS} s")

    def run(self, seconds: float) -> Counter[str]:
        began = time.monotonic()
        follow = "simulate", self.store, "--out", self.out, "--follow", "--retries", 0
        with ExitStack() as stack:
            with exact.recorded(self.store, self.args) as guest:
                guest.vm.qmp("set-cp", interval=self.interval)
                replay = stack.enter_context(lab.started(*follow))
                self.work(guest, replay, seconds)
                guest.run("! dmesg | grep -E 'BUG:|Oops|EXT4-fs error|I/O error|segfault'", 300)
                stretches = exact.stretches(guest.vm)
            recorded = time.monotonic() - began - self.waited
            result = exact.finish_replay(replay, self.out)
        exact.assert_exact(self.store, result, self.runs)
        assert stretches, "Nothing ran under KVM"
        return Counter(
            {
                "s recorded": round(recorded),
                "workloads": len(self.runs),
                "intervals": len(result["intervals"]),
                "stretches": stretches,
                "instructions": result["instructions"],
            }
        )


def show(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {what}" for what, count in counts.items())


def main() -> None:
    minutes = float(sys.argv[1])
    seed = int(sys.argv[2]) if sys.argv[2:] else random.randrange(1 << 16)
    print(f"make soak-native MINUTES={minutes:g} SEED={seed}", flush=True)
    if not has_kvm():
        sys.exit("This needs access to /dev/kvm.")
    for name in "linux", "disk":
        guests.built(name)
    began = time.monotonic()
    totals: Counter[str] = Counter()
    number = 0
    # However short, it has a boot with one vCPU and one with two.
    while (left := minutes * 60 - (time.monotonic() - began)) > 0 or number < 2:
        folder = Path(tempfile.mkdtemp(prefix="soak-native-", dir=BUILD))
        boot = Boot(folder, random.Random(f"{seed}/{number}"), cpus=1 + number % 2)
        print(f"{time.monotonic() - began:5.0f} s  {boot}", flush=True)
        try:
            share = left if number else left / 2
            counts = boot.run(min(max(share, SHORTEST_SECONDS), BOOT_SECONDS))
        except BaseException:
            print(f"The store and its replay are kept in {folder}", file=sys.stderr)
            raise
        print(f"         {show(counts)}, {disks.usage(boot.store) >> 20} MiB", flush=True)
        shutil.rmtree(folder)
        totals += counts
        number += 1
    print("Every result was right and every interval exact:", show(totals))


if __name__ == "__main__":
    main()
