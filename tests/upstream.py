# SPDX-License-Identifier: GPL-2.0-or-later
"""`make check-upstream`: QEMU's own tests.  A failure counts if stock QEMU passes."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

from rig.host import has_kvm, kvm_boots_linux
from rig.paths import BUILD

FORK, STOCK = BUILD / "out", BUILD / "stock" / "out"
# Each suite's environment.
SUITES: dict[str, dict[str, str]] = {
    "unit": {},
    # On q35, Debian 12's SeaBIOS would wait 30 s in each of the 70 migration tests.
    "qtest-x86_64": {"QTEST_QEMU_MACHINE_TYPE": "pc"},
    "qtest-aarch64": {},
    "qtest-riscv64": {},
    "block": {},
}
# QEMU has no migration tests for RISC-V.
MIGRATED = "x86_64", "aarch64"


def wrapper() -> list[str]:
    """The tests' guests crash or crawl under a software KVM.  Without it, they take TCG."""
    if not has_kvm() or kvm_boots_linux():
        return []
    unshare = ["unshare", "--mount", *["--map-root-user"] * bool(os.getuid())]
    return [*unshare, "sh", "-c", 'mount --bind -o ro "$0" /dev/kvm && exec "$@"', __file__]


def meson_test(folder: Path, *choice: str, **env: str) -> dict[str, str]:
    """Each test's result."""
    log = folder / "meson-logs" / "testlog.json"
    log.unlink(missing_ok=True)
    meson = folder / "pyvenv" / "bin" / "meson"
    argv = [*wrapper(), str(meson), "test", "-C", str(folder), "-t", "3", *choice]
    subprocess.run(argv, env=os.environ | env)
    if not log.exists():
        sys.exit(f"The tests in {folder} did not build")
    rows = map(json.loads, log.read_text().splitlines())
    return {row["name"].partition(" / ")[2]: row["result"] for row in rows}


def failed(results: dict[str, str]) -> list[str]:
    return [name for name, result in results.items() if result not in ("OK", "SKIP")]


def main() -> None:
    results: dict[str, str] = {}
    there: dict[str, str] = {}
    for suite, env in SUITES.items():
        here = meson_test(FORK, f"--suite={suite}", **env)
        results |= here
        if broken := failed(here):
            there |= meson_test(STOCK, *broken, **env)
    # One that runs out of time there has not shown what else would fail.
    excused = [name for name in failed(there) if there[name] != "TIMEOUT"]
    for arch, end in itertools.product(MIGRATED, ("SRC", "DST")):
        name, env = f"qtest-{arch}/migration-test", SUITES[f"qtest-{arch}"]
        stock = {f"QTEST_QEMU_BINARY_{end}": str(STOCK / f"qemu-system-{arch}")}
        (result,) = meson_test(FORK, name, **env, **stock).values()
        results[f"{name}, with stock QEMU as {end}"] = result

    ours = [name for name in failed(results) if name not in excused]
    print(*(f"Fails without our patches too: {name}\n" for name in excused), sep="", end="")
    print(*(f"FAILED: {name}\n" for name in ours), sep="", end="")
    print(f"{list(results.values()).count('OK')} passed, {len(ours)} failed")
    sys.exit(bool(ours))


if __name__ == "__main__":
    main()
