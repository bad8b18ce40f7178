# SPDX-License-Identifier: GPL-2.0-or-later
"""A recorded VM with a disk, for the tests that load it from a web server."""

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from rig import disks, oracle
from rig.bare import Workload
from rig.paths import escape
from rig.vm import VM

# Its pages compress to about half, so a store has a little over 24 MiB.
GUEST = Workload(mib=48, pages=300, work_us=100)


@dataclass
class Recording:
    folder: Path
    store: Path
    args: list[str | Path]
    states: dict[int, dict[str, str]] = field(default_factory=dict)
    images: dict[int, Path] = field(default_factory=dict)

    @classmethod
    def new(cls, folder: Path, disk_size: int = disks.SIZE) -> "Recording":
        image = disks.create(folder / "disk.raw", disk_size)
        return cls(folder, folder / "run.cp", [*GUEST.args("tcg"), *disks.drive(image)])

    def step(self, vm: VM) -> int:
        """Let the guest write, change its disk, and take a checkpoint.  It stays paused."""
        drive = disks.Drive(vm, self.folder)
        vm.qmp("cont")
        oracle.advance(vm, 300)
        vm.qmp("stop")
        drive.scribble(len(self.states))
        id = int((oracle.take(vm) if self.states else oracle.start(vm, self.store))["id"])
        self.states[id] = oracle.state(vm)
        self.images[id] = drive.copy()
        return id

    def copy_to(self, folder: Path) -> "Recording":
        """The same with a store and a disk image of its own."""
        shutil.copytree(self.store, folder / self.store.name)
        new = self.new(folder)
        return replace(new, states=self.states, images=self.images)

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in (self.store / "segments").iterdir())

    def load(self, url: str, id: int | None) -> VM:
        """A new process, paused at the checkpoint."""
        which = "" if id is None else f",id={id}"
        return VM([*self.args, "-S", "-load-cp", f"store={escape(url)}{which}"])

    def assert_at(self, vm: VM, id: int) -> None:
        oracle.assert_state(vm, self.states[id])
        disks.Drive(vm, self.folder).assert_equals(self.images[id])

    def assert_loads(self, url: str, id: int) -> str:
        """Returns what QEMU printed."""
        with self.load(url, id) as vm:
            self.assert_at(vm, id)
        return vm.stderr
