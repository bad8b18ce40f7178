# SPDX-License-Identifier: GPL-2.0-or-later
"""qemu-lab measure beside valgrind, and --sample simpoint beside the full simulation."""

import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from bench.measure import target
from rig import guests, lab
from rig.paths import QEMU_LAB
from rig.tool import Arg

SOURCES = Path(__file__).with_name("phases")
RATES = "l1i-misses", "l1d-misses", "l2-misses"
_HOURS = 4 * 3600
_PYTHON = "/usr/bin/python3"


def script(*steps: str) -> list[Arg]:
    """With a sleep after each step.  Programs and inputs are known by their names."""
    words = {word for step in steps for word in re.findall(r"\w+", step)}
    files = [shutil.which(word) for word in words & {"awk", "bzip2", "sort", "xz", "zstd"}]
    files += [shutil.which("sleep"), *filter(os.path.exists, words)]
    options = [arg for file in sorted(map(str, files)) for arg in ("--file", file)]
    return [*options, "--", "sh", "-c", "; sleep 0.3; ".join(steps)]


def programs() -> dict[str, list[Arg]]:
    text = (guests.built("disk") / "root/text").read_bytes()
    for mib in 8, 24, 32:
        Path(f"text{mib}").write_bytes(text[: mib << 20])
    subprocess.run(["cc", "-O2", "-o", "kernels", SOURCES / "kernels.c"], check=True)
    ask = [_PYTHON, "-c", "import sysconfig; print(sysconfig.get_path('stdlib'))"]
    library = subprocess.check_output(ask, text=True).strip()
    words = "awk '{ for (i = 1; i <= NF; i++) print $i }' b >c"
    zstd = "zstd --single-thread"
    return {
        "xz": script("xz -T1 -1 <text24 >a", "xz -d <a >b", "xz -T1 -6 <text8 >c"),
        "job": script("bzip2 <text32 >a", "bzip2 -d <a >b", words, "sort c >d"),
        "zstd": script(f"{zstd} -12 <text32 >a", "zstd -d <a >b", f"{zstd} -19 <text8 >c"),
        "kernels": ["--", "./kernels"],
        "perl": ["--env", "PERL_HASH_SEED=0", "--", "perl", SOURCES / "index.pl", "text32"],
        "python": [
            *("--file", library, "--env", "PYTHONHASHSEED=0"),
            *("--", _PYTHON, "-BS", SOURCES / "words.py", "text8"),
        ],
    }


def timed(command: str, out: str, *args: Arg) -> tuple[float, lab.Result]:
    started = time.monotonic()
    lab.run(command, "--out", out, *args, timeout=_HOURS)
    return time.monotonic() - started, lab.result(Path(out))


def beside_valgrind() -> bool:
    Path("small").write_bytes(Path("text8").read_bytes()[: 1 << 19])
    command = "xz", "-T1", "-c", "small"
    said = subprocess.run(["valgrind", "--tool=lackey", *command], capture_output=True).stderr
    count = int(re.findall(rb"guest instrs: +([\d,]+)", said)[0].replace(b",", b""))
    beside = 'while :; do i=$((i + 1)); done & exec "$@"'
    busy = ["--file", str(shutil.which("xz")), "--", "sh", "-c", beside, "sh"]
    met = True
    for name, words in ("alone", ["--"]), ("beside a busy process", busy):
        with open("log", "wb") as log:
            argv = [str(QEMU_LAB), "measure", "--out", name, *words, *command]
            subprocess.run(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=True)
        result = lab.result(Path(name))
        user, rest = result["user-instructions"], result["left-out"]
        print(f"xz, {name}: {user:,} user instructions, {rest:,} left out; valgrind {count:,}")
        met &= target(f"measure {name}: % off valgrind", abs(100 * user / count - 100), 2)
    return met


def sample(name: str, program: list[Arg]) -> bool:
    timed("measure", f"of-{name}", *program)
    same = [f"of-{name}/run.cp", "--from", "program-start", "--to", "program-exit"]
    same += ["--only", "program", "--plugin", "cache"]
    full_seconds, full = timed("simulate", f"of-{name}/full", *same)
    seconds, some = timed("simulate", f"of-{name}/some", *same, "--sample", "simpoint")
    share = 100 * some["simulated"] / full["instructions"]
    print(
        f"{name}: {full['instructions'] / 1e9:.1f} billion instructions, {len(some['intervals'])} "
        f"slices of {some['settings']['slice']:,}; {seconds:.0f} s against {full_seconds:.0f} s"
    )
    met = target(f"{name}: % simulated with the plugin", share, 10)
    for metric in RATES:
        right, found = (r["rates"][metric]["per-1000-instructions"] for r in (full, some))
        print(f"  {metric} in 1,000 instructions: {found:.4g} for {right:.4g}")
        met &= target(f"{name}: % off in {metric}", abs(100 * found / right - 100), 5)
    return met


def bench(folder: Path) -> bool:
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        known = programs()
        met = beside_valgrind()
        for name in os.environ.get("ROWS", " ".join(known)).split():
            met &= sample(name, known[name])
        return met
