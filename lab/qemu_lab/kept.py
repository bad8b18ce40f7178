# SPDX-License-Identifier: GPL-2.0-or-later
"""A QEMU that replays one interval after another, and so translates the guest's code only once.

It has a folder of its own, from which each job takes what was written for it.
"""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qemu_lab.errors import LabError
from qemu_lab.qemu import Qemu

# Takes the folder to run in, and one for placeholders.
Launch = Callable[[Path, Path], Qemu]


def _hardware(description: dict[str, Any]) -> list[object]:
    return [description[name] for name in ("type", "cpu", "hardware")]


class Kept:
    """`launch` starts it at checkpoint `start`, of which `description` is, on `common`'s RAM."""

    def __init__(
        self,
        parent: Path,
        description: dict[str, Any],
        start: int,
        common: int | None,
        launch: Launch,
    ) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="qemu-", dir=parent))
        self._cwd, scratch = self._folder / "cwd", self._folder / "scratch"
        self._hardware = _hardware(description)
        self._taken: dict[str, int] = {}  # how much of each log
        self.at: int | None = start  # the checkpoint that it has loaded or reached
        self.common = common
        self._cwd.mkdir()
        scratch.mkdir()
        self.qemu = launch(self._cwd, scratch)

    def go_to(self, description: dict[str, Any], start: int, load: dict[str, object]) -> bool:
        """False if it takes a new QEMU, which will also tell best what is wrong."""
        if _hardware(description) != self._hardware:
            return False
        try:
            # It cannot go on from a power-off or a panic.
            if self.at != start or self.qemu.command("query-status")["status"] != "paused":
                self.qemu.command("load-cp", load)
        except LabError:
            return False
        self.at = start
        return True

    def hand_over(self, results: Path) -> None:
        for path in self._cwd.iterdir():
            if path.suffix != ".log":
                path.rename(results / path.name)
                continue
            # QEMU goes on writing to it.
            with path.open("rb") as log, (results / path.name).open("wb") as part:
                log.seek(self._taken.get(path.name, 0))
                shutil.copyfileobj(log, part)
                self._taken[path.name] = log.tell()

    def close(self) -> None:
        self.qemu.close()
        shutil.rmtree(self._folder, ignore_errors=True)
