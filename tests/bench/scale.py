# SPDX-License-Identifier: GPL-2.0-or-later
"""A store of 100,000 checkpoints and 10 million distinct pages, beside a new one."""

import statistics
import struct
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from bench.load import load, writes_at
from bench.measure import elapsed_ms, reference_guest, target, verify
from rig.bare import MIB, PAGE, REFERENCE, Bare
from rig.deny import denying
from rig.disks import usage
from rig.oracle import load_args, start, take
from rig.paths import BUILD
from rig.vm import VM

CHECKPOINTS = 100_000
CHANGES = 100  # pages a checkpoint, each unlike any before
LOADS = 9
WRITERS = 3
WRITES = 7
TARGET = 1.5
INDEX_TARGET = 40  # bytes a chunk


@dataclass
class Writing:
    first_ms: list[float] = field(default_factory=list)
    later_ms: list[float] = field(default_factory=list)
    resident_mib: float = 0


def age(store: Path) -> None:
    """Spread the changes over as many pages as the reference guest rewrites."""
    numbers = REFERENCE.base // PAGE, REFERENCE.pages, CHECKPOINTS, CHANGES
    program = BUILD / "out/cp/tests/bench/age-store"
    times = subprocess.check_output([str(program), str(store), "ram/pc.ram", *map(str, numbers)])
    subprocess.run(["sync", "--file-system", store], check=True)
    median, longest = (int(us) / 1000 for us in times.split())
    print(f"Filling it, a checkpoint took {median:.1f} ms of CPU, and at most {longest:.1f} ms")


def chunks(store: Path) -> int:
    total = 0
    for segment in (store / "segments").iterdir():
        with segment.open("rb") as file:
            total += struct.unpack("<16xI", file.read(20))[0]
    return total


def compare_loads(new: Path, old: Path, kind: str, wrapper: Sequence[str]) -> bool:
    """Until the guest has rewritten all of its working set."""
    places = [(new, 0), (old, 0), (old, CHECKPOINTS // 2), (old, CHECKPOINTS)]
    # They have one mailbox, since the guest did not run between them.
    writes = writes_at(new, 0)
    rounds = [[load(*place, writes, wrapper).rewritten for place in places] for _ in range(LOADS)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    for (store, id), ms in zip(places, medians, strict=True):
        print(f"Checkpoint {id} of {store.name}, {kind} load: {ms:.0f} ms")
    return target(f"Slowest {kind} load, old / new", max(medians[1:]) / medians[0], TARGET)


def write(store: Path, id: int, result: Writing) -> None:
    with VM([*REFERENCE.args(), *load_args(store, id)]) as vm:
        result.first_ms.append(elapsed_ms(partial(start, vm, store)))
        for _ in range(WRITES):
            verify(Bare(vm))
            result.later_ms.append(elapsed_ms(partial(take, vm)))
        result.resident_mib = vm.memory_mib("RssAnon")


def stored_again(store: Path) -> int:
    """By a session that starts from the oldest checkpoint, whose chunks are indexed last."""
    with VM([*REFERENCE.args(), "-S", *load_args(store, 0)]) as vm:
        # Only once the guest has run does the first checkpoint look at every page.
        vm.qmp("cont")
        vm.qmp("stop")
        start(vm, store)
        return int(vm.qmp("query-cp")["stored-bytes"])


def bench(folder: Path) -> bool:
    new, old = folder / "new.cp", folder / "old.cp"
    with reference_guest() as guest:
        start(guest.vm, new, count=1)
    subprocess.run(["cp", "-r", new, old], check=True)
    age(old)
    count = chunks(old)
    print(f"It has {count} chunks in {usage(old) / MIB:.0f} MiB")

    # Before any writing: a real successor would tell a lazy load what to fetch first, and
    # only some of these checkpoints would have one.
    loads = [
        compare_loads(new, old, "lazy", []),
        compare_loads(new, old, "eager", denying("userfaultfd")),
    ]
    again = stored_again(old) / usage(new)
    writes = {new: Writing(), old: Writing()}
    for _ in range(WRITERS):
        write(new, 0, writes[new])
        write(old, CHECKPOINTS, writes[old])

    later = {store: statistics.median(result.later_ms) for store, result in writes.items()}
    first = {store: statistics.median(result.first_ms) for store, result in writes.items()}
    for store in writes:
        print(f"Writing to {store.name}: {later[store]:.0f} ms; the first {first[store]:.0f} ms")
    index = (writes[old].resident_mib - writes[new].resident_mib) * MIB
    return all(
        [
            *loads,
            target("Writing, old / new", later[old] / later[new], TARGET),
            target("The first after start-cp, old / new", first[old] / first[new], TARGET),
            target("Share of the oldest checkpoint that is stored again", again, 0.01),
            target("Writer's extra bytes a chunk", index / (count - chunks(new)), INDEX_TARGET),
        ]
    )
