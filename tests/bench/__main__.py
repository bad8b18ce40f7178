# SPDX-License-Identifier: GPL-2.0-or-later
"""Run the parts that are named, or all, and fail if a target is missed."""

import sys
import tempfile
from pathlib import Path

from bench import (
    clones,
    compare,
    compare_bytes,
    flood,
    group,
    history,
    interval,
    load,
    measure,
    native,
    pause,
    recovery,
    rollback,
    sampling,
    scale,
    simulate,
    size,
    slowdown,
    standby,
    study,
    travel,
    unpatched,
    writer,
)
from rig.host import has_kvm
from rig.paths import BUILD

PARTS = {
    part.__name__.removeprefix("bench."): part
    for part in (
        *(compare, pause, slowdown, flood, load, size, writer, compare_bytes, scale),
        *(clones, interval, history, standby, study),
        *(simulate, sampling, native, travel, rollback, recovery, group, unpatched),
    )
}
WITHOUT_KVM = size, compare_bytes, history, study, sampling, recovery, group


def run(name: str) -> bool:
    print(f"\n== {name}: {PARTS[name].__doc__}\n", flush=True)
    if PARTS[name] not in WITHOUT_KVM and not has_kvm():
        print("This needs access to /dev/kvm.")
        return False
    # Not under /tmp, which may be in memory.
    with tempfile.TemporaryDirectory(prefix="bench-", dir=BUILD) as folder:
        return bool(PARTS[name].bench(Path(folder)))


def main() -> None:
    names = sys.argv[1:] or list(PARTS)
    if unknown := set(names) - set(PARTS):
        sys.exit(f"There is no part {', '.join(unknown)}; choose from {', '.join(PARTS)}.")
    missed = [name for name in names if not run(name)]
    print("\n== All targets\n", *measure.verdicts, sep="\n")
    if missed:
        sys.exit(f"\nNot every target was met in: {', '.join(missed)}")


if __name__ == "__main__":
    main()
