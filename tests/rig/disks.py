# SPDX-License-Identifier: GPL-2.0-or-later
"""Disk images, and a VM's drives written and read by stock means alone."""

import hashlib
import itertools
import os
import random
import subprocess
from pathlib import Path
from typing import Any

from rig.oracle import start, take
from rig.paths import QEMU_IMG, escape
from rig.vm import VM

KIB = 1 << 10
MIB = 1 << 20
SIZE = 4 * MIB

_serial = itertools.count()


def qemu_img(*args: str | Path) -> None:
    result = subprocess.run([QEMU_IMG, *args], capture_output=True, text=True, check=False)
    assert result.returncode == 0, f"qemu-img {args}: {result.stdout}{result.stderr}"


def format_of(image: Path) -> str:
    return "qcow2" if image.suffix == ".qcow2" else "raw"


def create(image: Path, size: int = SIZE, seed: int = 0) -> Path:
    """An image in the format of its suffix, with noise in up to its first MiB."""
    raw = image.with_suffix(".tmp")
    with raw.open("wb") as file:
        file.write(random.Random(seed).randbytes(min(size, MIB)))
        file.truncate(size)
    if format_of(image) == "raw":
        return raw.rename(image)
    qemu_img("convert", "-f", "raw", "-O", "qcow2", raw, image)
    raw.unlink()
    return image


def overlay(image: Path, base: Path, size: int | None = None) -> Path:
    sizes = [str(size)] if size else []
    qemu_img("create", "-f", "qcow2", "-F", format_of(base), "-b", base, image, *sizes)
    return image


def digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def flip(file: Path, offset: int) -> None:
    """Change one bit."""
    with file.open("r+b") as f:
        os.pwrite(f.fileno(), bytes([os.pread(f.fileno(), 1, offset)[0] ^ 4]), offset)


def allocated(path: Path) -> int:
    return path.stat().st_blocks * 512


def usage(folder: Path) -> int:
    """What the files under it take on disk."""
    return sum(allocated(file) for file in folder.rglob("*") if file.is_file())


def idle_args(machine: str = "pc") -> list[str]:
    """A machine whose firmware finds nothing to boot, and halts."""
    return ["-nodefaults", "-accel", "tcg", "-machine", machine, "-m", "16", "-bios", "qboot.rom"]


def drive(
    image: Path, options: str = "", *, name: str = "disk", device: str = "virtio-blk-pci"
) -> list[str]:
    """A drive called `name`, in a device called `name`-dev."""
    spec = f"file={escape(image)},format={format_of(image)},if=none,id={name},{options}"
    return ["-drive", spec.rstrip(","), "-device", f"{device},drive={name},id={name}-dev"]


def blockdev(image: Path, *, name: str = "disk") -> list[str]:
    """The same as drive(), spelled as management tools do."""
    return [
        *("-blockdev", f"file,node-name={name}-file,filename={escape(image)}"),
        *("-blockdev", f"{format_of(image)},node-name={name},file={name}-file"),
        *("-device", f"virtio-blk-pci,drive={name},id={name}-dev"),
    ]


class Drive:
    """A view of whatever a drive holds at the moment.  Copies go to `folder`."""

    def __init__(self, vm: VM, folder: Path, name: str = "disk") -> None:
        self.vm = vm
        self.folder = folder
        self.name = name

    def _info(self) -> Any:
        return next(
            info
            for info in self.vm.qmp("query-block")
            if info["device"] == self.name or f"{self.name}-dev" in info.get("qdev", "").split("/")
        )

    @property
    def node(self) -> str:
        return str(self._info()["inserted"]["node-name"])

    @property
    def size(self) -> int:
        return int(self._info()["inserted"]["image"]["virtual-size"])

    def io(self, command: str) -> None:
        """Run a qemu-io command through the device's own backend."""
        output = self.vm.hmp(f'qemu-io -d {self._info()["qdev"]} "{command}"')
        # qemu-io reports on QEMU's stdout.
        assert not output and " failed" not in self.vm.stderr, output

    def write(self, byte: int, offset: int, size: int = 4 * KIB) -> None:
        self.io(f"write -q -P {byte} {offset} {size}")

    def scribble(self, seed: int) -> None:
        """Write here and there, not aligned to blocks, and to the last sector."""
        rng = random.Random(seed)
        size = self.size
        for _ in range(4):
            offset = rng.randrange(0, size - 32 * KIB, 512)
            self.write(rng.randrange(1, 256), offset, rng.randrange(512, 32 * KIB, 512))
        self.write(seed % 255 + 1, size - 512, 512)

    def start_copy(self, **options: Any) -> Path:
        """Start the backup job "copy", to the node "copy"."""
        target = self.folder / f"copy-{next(_serial)}.raw"
        with target.open("wb") as file:
            file.truncate(self.size)
        self.vm.qmp(
            "blockdev-add", driver="file", node_name="copy", filename=str(target),
            discard="unmap", cache={"no-flush": True},
        )  # fmt: skip
        self.vm.qmp(
            "blockdev-backup", job_id="copy", device=self.node, target="copy", sync="full",
            **options,
        )  # fmt: skip
        return target

    def finish_copy(self) -> None:
        assert "error" not in self.vm.wait_event("BLOCK_JOB_COMPLETED", device="copy")["data"]
        self.vm.wait_event("JOB_STATUS_CHANGE", id="copy", status="null")
        self.vm.qmp("blockdev-del", node_name="copy")

    def copy(self) -> Path:
        target = self.start_copy()
        self.finish_copy()
        return target

    def assert_equals(self, image: Path) -> None:
        copy = self.copy()
        qemu_img("compare", "-U", "-f", "raw", "-F", format_of(image), copy, image)
        if format_of(image) == "raw":
            assert copy.stat().st_size == image.stat().st_size
        copy.unlink()


class History:
    """Checkpoints of a VM that nothing else writes to, each with a copy of the drives."""

    def __init__(self, vm: VM, folder: Path, *names: str) -> None:
        self.vm = vm
        self.folder = folder
        self.names = names or ("disk",)
        self.drive = Drive(vm, folder, self.names[0])
        self.copies: dict[int, dict[str, Path]] = {}

    def _note(self, id: int) -> int:
        self.copies[id] = {name: Drive(self.vm, self.folder, name).copy() for name in self.names}
        return id

    def start(self, store: Path) -> int:
        return self._note(start(self.vm, store)["id"])

    def take(self) -> int:
        return self._note(take(self.vm)["id"])

    def step(self) -> int:
        """Change every drive and take a checkpoint."""
        for name in self.names:
            Drive(self.vm, self.folder, name).scribble(next(_serial))
        return self.take()

    def assert_at(self, id: int, vm: VM | None = None) -> None:
        for name, copy in self.copies[id].items():
            Drive(vm or self.vm, self.folder, name).assert_equals(copy)

    def assert_loads(self, store: Path, vm: VM | None = None) -> None:
        """Load each checkpoint, in an order that goes both back and forth."""
        ids = sorted(self.copies)
        for id in ids[::2] + ids[1::2][::-1]:
            (vm or self.vm).qmp("load-cp", store=str(store), id=id)
            self.assert_at(id, vm)
