# SPDX-License-Identifier: GPL-2.0-or-later
"""Wherever SIGKILL lands, the next plain start finds the images as they were at one moment.

The guest is idle, and the monitor writes for it, so that there is time for many kills.
"""

import random
import shutil
import subprocess
from pathlib import Path

import pytest

from rig import tool
from rig.disks import KIB, MIB, Drive, create, drive, format_of, idle_args
from rig.killer import Killer
from rig.oracle import start, take
from rig.paths import QEMU_IMG, escape
from rig.vm import VM, QemuDied

SIZE = 2 * MIB
SECTOR = 512
# Bytes that fill blocks in the undone run, and nowhere else.
UNDONE = range(200, 212)

each_machine = pytest.mark.parametrize(
    ("images", "in_folder"),
    [("a.raw", False), ("a.qcow2", True), ("a.raw b.qcow2", True), ("a.qcow2 b.raw", False)],
)


@pytest.fixture(scope="module")
def killer(tmp_path_factory):
    return Killer(tmp_path_factory.mktemp("killer"))


def converted(image):
    """What qemu-img takes the image to hold; None if it refuses, for the right reason."""
    out = image.parent / "converted"
    command = [QEMU_IMG, "convert", "-f", format_of(image), "-O", "raw", image, out]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        assert "rollback" in result.stderr, result.stderr
        return None
    return out.read_bytes()


class Machine:
    """A VM's images, and a model of what is on them."""

    def __init__(self, folder, names, killer):
        self.folder = folder / "images"
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        self.killer = killer
        self.images = [create(self.folder / name, SIZE) for name in names.split()]
        self.model = [random.Random(0).randbytes(MIB).ljust(SIZE, b"\0") for _ in self.images]
        self.args = [*idle_args(), "-device", "pvpanic"]
        for image in self.images:
            self.args += drive(image, "discard=unmap", name=image.stem)

    def start(self):
        return VM(self.args, wrapper=self.killer.wrapper)

    def write(self, vm, index, byte, offset, size):
        """The model has it as soon as it may be on the image."""
        old = self.model[index]
        self.model = self.model.copy()
        self.model[index] = old[:offset] + bytes([byte]) * size + old[offset + size :]
        disk = Drive(vm, self.folder, self.images[index].stem)
        disk.io(f"write -q {f'-P {byte}' if byte else '-z -u'} {offset} {size}")
        disk.io("flush")

    def scribble(self, vm, rng):
        size = rng.choice([SECTOR, 4 * KIB, 5 * KIB, 64 * KIB, 300 * KIB])
        offset = rng.choice([0, SIZE - size, *rng.choices(range(0, SIZE - size, SECTOR), k=6)])
        byte = rng.choice([0, *rng.choices(range(1, UNDONE.start), k=4)])
        self.write(vm, rng.randrange(len(self.images)), byte, offset, size)

    def contents(self):
        return [converted(image) for image in self.images]

    def which(self, states):
        """The name of the state that the images are in."""
        found = self.contents()
        return next((name for name, state in states.items() if state == found), "a mixture")


def work_to_undo(machine, vm, store):
    """Returns the checkpoint, and the disks as they were then and are now."""
    start(vm, store)
    for index in range(len(machine.images)):
        machine.write(vm, index, 1, 0, 8 * KIB)
    id = take(vm)["id"]
    back = machine.model
    for index in range(len(machine.images)):
        for n, byte in enumerate(UNDONE):
            machine.write(vm, index, byte, n * 72 * KIB, 12 * KIB)
        machine.write(vm, index, 0, 896 * KIB, 128 * KIB)
        machine.write(vm, index, 2, SIZE - 70 * KIB, 70 * KIB)
    return id, {"back": back, "undone": machine.model}


def is_half_written(image: Path):
    """By the file's own bytes, whatever its format."""
    data = image.read_bytes()
    return 1 < sum(bytes([byte]) * 4 * KIB in data for byte in UNDONE) < len(UNDONE) - 1


def killed_rollback(tmp_path, images, in_folder, killer, *call):
    machine = Machine(tmp_path, images, killer)
    with machine.start() as vm:
        id, states = work_to_undo(machine, vm, machine.folder / "run.cp" if in_folder else None)
        with killer.at(*call):
            vm.qmp("load-cp", id=id)
            del states["undone"]
    return machine, states


@each_machine
def test_a_killed_rollback_has_happened_to_all_drives_or_to_none(
    tmp_path, killer, images, in_folder
):
    machine, states = killed_rollback(tmp_path, images, in_folder, killer)
    assert machine.which(states) == "back"
    calls = killer.calls
    rng = random.Random(images)
    # One call from each stretch of the rollback.
    stretch = -(-calls // 16)
    points = [rng.randrange(first, first + stretch) for first in range(1, calls + 1, stretch)]
    half_written, outcomes = 0, set()

    for point in [1, *points]:
        machine, states = killed_rollback(tmp_path, images, in_folder, killer, point)
        where = f"killed at call {point} of {calls}"
        found = machine.contents()
        assert any(
            all(disk in (None, whole) for disk, whole in zip(found, state, strict=True))
            for state in states.values()
        ), f"qemu-img takes a mixture for whole: {where}"
        half_written += any(map(is_half_written, machine.images))

        if None in found:
            # The start that mends it may be killed too.
            with killer.at(rng.randrange(1, calls // 2)), machine.start():
                pass
        with machine.start() as vm:
            machine.model = [
                Drive(vm, tmp_path, i.stem).copy().read_bytes() for i in machine.images
            ]
            outcome = next((name for name in states if states[name] == machine.model), None)
            assert outcome, f"the guest sees a mixture: {where}"
            outcomes.add(outcome)
            machine.write(vm, 0, 3, 0, 80 * KIB)
        # Nothing of the rollback may be done again, over later work.
        with machine.start() as vm:
            vm.quit()
        assert machine.which({"later": machine.model}) == "later", where

    assert half_written >= 2
    assert outcomes == {"back", "undone"}


def test_a_half_written_image_alone_is_refused(tmp_path, killer):
    killed_rollback(tmp_path, "a.raw", False, killer)
    for point in range(killer.calls // 3, killer.calls):
        machine, _ = killed_rollback(tmp_path, "a.raw", False, killer, point)
        if is_half_written(image := machine.images[0]):
            break
    assert is_half_written(image)
    copy = Path(shutil.copy(image, tmp_path / "elsewhere.raw"))
    shutil.rmtree(machine.folder)
    before = copy.read_bytes()

    assert converted(copy) is None
    compare = subprocess.run([QEMU_IMG, "compare", copy, copy], capture_output=True, text=True)
    assert compare.returncode > 1 and "rollback" in compare.stderr
    for options in ("", "snapshot=on", "readonly=on"):
        with pytest.raises(QemuDied, match="rollback") as died:
            VM([*idle_args(), *drive(copy, options)]).close()
        assert died.value.status == 1
    assert copy.read_bytes() == before


def sectors_are_of(found, old, new):
    return all(
        disk[at : at + SECTOR] in (one[at : at + SECTOR], other[at : at + SECTOR])
        for disk, one, other in zip(found, old, new, strict=True)
        for at in range(0, SIZE, SECTOR)
    )


@each_machine
def test_days_that_end_in_a_kill_at_random(tmp_path, store, killer, images, in_folder):
    rng = random.Random(images)
    machine = Machine(tmp_path, images, killer)
    checkpoints, done = {}, []

    for day in range(10):
        with machine.start() as vm:
            if not in_folder:
                checkpoints.clear()
            first = start(vm, store if in_folder else None, recover=True, keep=999)
            checkpoints[first["id"]] = machine.model
            with killer.at(rng.randrange(1, 150)):
                while True:
                    before = machine.model
                    step = rng.choice(["work"] * 5 + ["take", "take", "go back", "crash"])
                    if step == "work":
                        machine.scribble(vm, rng)
                    elif step == "take":
                        checkpoints[take(vm)["id"]] = before
                    elif step == "go back":
                        id = rng.choice(list(checkpoints))
                        machine.model = checkpoints[id]
                        vm.qmp("load-cp", id=id)
                    else:
                        # A recovery goes to the older of the two newest, unless it takes
                        # the crash for a repetition.  After a load it does not.
                        id = take(vm)["id"]
                        checkpoints[id] = before
                        vm.qmp("load-cp", id=id)
                        step = "work"
                        machine.scribble(vm, rng)
                        before = machine.model
                        checkpoints[take(vm)["id"]] = before
                        step, machine.model = "crash", checkpoints[id]
                        vm.hmp("o/b 0x505 1")
                        assert vm.wait_event("CP_RECOVERED")["data"]["id"] == id
                    done.append(step)

        with machine.start() as vm:
            vm.quit()
        found = machine.contents()
        where = f"day {day}, killed in '{step}'"
        if step == "work":
            assert sectors_are_of(found, before, machine.model), where
        else:
            assert any(found == state for state in (before, machine.model)), where
        machine.model = found

    assert {"work", "take", "go back", "crash"} == set(done)
    if in_folder:
        assert tool.damaged(store) == []


@pytest.mark.parametrize("encrypted", [False, True])
def test_an_overlay_has_all_that_was_flushed_before_a_kill(tmp_path, store, killer, encrypted):
    rng = random.Random(encrypted)
    machine = Machine(tmp_path, "a.raw", killer)
    first = machine.model
    (key := tmp_path / "key").write_text("a passphrase")
    secret = {"key-secret": "key"} if encrypted else {}
    machine.args += ["-object", f"secret,id=key,file={escape(key)}"]
    with machine.start() as vm:
        start(vm, store, **secret)
        vm.quit()

    for point in [*range(1, 12, 2), *rng.sample(range(12, 100), 4)]:
        machine.model = first
        with machine.start() as vm:
            vm.qmp("load-cp", store=str(store), **secret)
            with killer.at(point):
                while True:
                    before = machine.model
                    machine.scribble(vm, rng)

        found = first
        for file in store.glob("overlays/*.qcow2"):
            out = tmp_path / "out.qcow2"
            key_file = ["--key-file", key, "--plain"] if encrypted else []
            tool.run("export", store, *key_file, "--overlay", file, "--disk", "a", out)
            found = [converted(out)]
            file.unlink()
        assert sectors_are_of(found, before, machine.model), f"killed at call {point}"
    assert machine.contents() == first
