# SPDX-License-Identifier: GPL-2.0-or-later
"""Compile our C files again as a compile_commands.json says, but with -Werror."""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def compiles(entry: dict[str, str]) -> bool:
    argv = shlex.split(entry["command"])
    for flag in "-o", "-MF":
        argv[argv.index(flag) + 1] = os.devnull
    return subprocess.run([*argv, "-Werror"], cwd=entry["directory"]).returncode == 0


def has_our_code(entry: dict[str, str]) -> bool:
    path = Path(entry["directory"], entry["file"])
    return "/qemu/cp/" in entry["file"] or (path.exists() and b'"cp/patches/' in path.read_bytes())


def main() -> None:
    entries = json.loads(Path(sys.argv[1]).read_text())
    ours = {entry["file"]: entry for entry in entries if has_our_code(entry)}
    if not ours:
        sys.exit(f"{sys.argv[1]} lists none of our files")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        sys.exit(not all(list(pool.map(compiles, ours.values()))))


if __name__ == "__main__":
    main()
