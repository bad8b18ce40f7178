# SPDX-License-Identifier: GPL-2.0-or-later
"""Running Python as a user of qemu_lab would, and the examples of its guide."""

import re
import subprocess
import sys
from pathlib import Path

from rig.paths import ROOT


def examples() -> list[str]:
    return re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/python.md").read_text(), re.M | re.S)


def python(folder: Path, *args: str, status: int = 0) -> str:
    """Its stdout and stderr."""
    done = subprocess.run(
        [sys.executable, *args],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def pytest(folder: Path, source: str, *options: str, status: int = 0) -> str:
    """Run `source` as a file of tests."""
    (folder / "test_it.py").write_text(source)
    (folder / "pytest.ini").touch()
    options = ("-q", "-W", "error", "--strict-markers", f"--basetemp={folder / 'tmp'}", *options)
    return python(folder, "-m", "pytest", *options, "test_it.py", status=status)
