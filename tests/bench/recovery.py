# SPDX-License-Identifier: GPL-2.0-or-later
"""Recovery from injected faults, and what holding output costs a web server."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

from bench.measure import elapsed_ms, percentile, target
from rig import faults
from rig.host import free_port
from rig.linux import Linux, linux_args
from rig.oracle import start
from rig.vm import VM

TRIALS = {"register": 150, "driver": 15, "memory": 100, "code": 40, "stack": 40}
SERVING_S = 4


def show(name: str, trials: list[faults.Trial]) -> None:
    quiet = [trial.right for trial in trials if not trial.failure]
    line = f"{name}: {len(trials)} faults; {sum(quiet)} harmless, {quiet.count(False)} unnoticed"
    for failure in "crash", "hang":
        ends = [trial.right for trial in trials if trial.failure == failure]
        line += f"; {failure}: {sum(ends)} of {len(ends)} recovered"
    print(line, flush=True)


def lost(trials: list[faults.Trial], failure: str) -> float:
    ends = [trial.right for trial in trials if trial.failure == failure]
    return ends.count(False) / len(ends)


def injecting(folder: Path) -> bool:
    chance = random.Random(1)
    trials = {}
    with faults.campaign(folder) as campaign:
        for kind, count in TRIALS.items():
            trials[kind] = [campaign.trial(kind, chance) for _ in range(count)]
            show(kind, trials[kind])
    judged = trials["register"] + trials["driver"]
    times = [ms for trial in judged for ms in trial.recovery_ms]
    print(f"{len(times)} recoveries: {median(times):.1f} ms, p99 {percentile(times, 99):.1f}\n")
    return all(
        [
            target("Crashes not recovered, share", lost(judged, "crash"), 0),
            target("Hangs not recovered, share", lost(judged, "hang"), 0.2),
            target("From detection to recovery, ms", median(times), 50),
        ]
    )


def serve(port: int, clients: int) -> tuple[float, float]:
    """Requests a second, and their median in milliseconds."""
    began = time.monotonic()
    connecting = threading.Lock()

    def fetch() -> None:
        with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            # QEMU's user networking listens with a backlog of one.
            with connecting:
                connection.request("GET", "/page")
                time.sleep(0.002)
            connection.getresponse().read()

    def client(_: int) -> list[float]:
        times = []
        while time.monotonic() < began + SERVING_S:
            times.append(elapsed_ms(fetch))
        return times

    with ThreadPoolExecutor(clients) as pool:
        times = [ms for some in pool.map(client, range(clients)) for ms in some]
    return len(times) / (time.monotonic() - began), median(times)


def serving() -> None:
    number = free_port()
    with VM(linux_args()) as vm:
        guest = Linux(vm)
        guest.wait_boot()
        guest.run("head -c 16384 /dev/urandom >/tmp/page; httpd -h /tmp")
        vm.hmp(f"hostfwd_add net tcp:127.0.0.1:{number}-:80")
        for clients in 1, 8:
            cases: dict[str, list[tuple[float, float]]] = {"none": [], "recover": [], "held": []}
            for case in list(cases) * 3:
                if case != "none":
                    start(vm, None, faults.INTERVAL_MS, recover=True, hold_output=case == "held")
                cases[case].append(serve(number, clients))
                vm.qmp("stop-cp")
            for case, results in cases.items():
                rate, ms = map(median, zip(*results, strict=True))
                print(
                    f"{clients:2} clients, {case:8}{rate:6.1f} requests a second, {ms:.0f} ms each"
                )


def bench(folder: Path) -> bool:
    serving()
    return injecting(folder)
