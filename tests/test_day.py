# SPDX-License-Identifier: GPL-2.0-or-later
"""A user's day with Linux on ext4: all that it synced is on the images, and nothing undone."""

import hashlib
import os
import random
import shutil
import subprocess

import pytest

from rig import tool
from rig.disks import MIB, format_of, qemu_img
from rig.killer import Killer
from rig.linux import Linux, drive_args, linux_args
from rig.oracle import start, take
from rig.paths import QEMU_IMG
from rig.vm import VM

FILE_SIZE = 200_000


def e2fs(program, *args):
    """Debian keeps these off an ordinary user's path."""
    path = shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    result = subprocess.run([path, *args], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def text_of(word):
    return (f"{word}\n".encode() * FILE_SIZE)[:FILE_SIZE]


class Desk:
    """A machine whose drives all get the same files.  `files` has the word that fills each."""

    def __init__(self, folder, names):
        self.folder = folder
        self.images = [folder / name for name in names.split()]
        self.devices = [f"vd{letter}" for letter in "ab"[: len(self.images)]]
        self.files = {}
        # A panic ends in a triple fault.
        self.args = linux_args(ram=128, nic=None, append="panic=-1 reboot=t")
        blank = folder / "blank"
        for image in self.images:
            blank.write_bytes(bytes(24 * MIB))
            e2fs("mke2fs", "-q", "-t", "ext4", "-b", "4096", blank)
            qemu_img("convert", "-f", "raw", "-O", format_of(image), blank, image)
            self.args += drive_args(image, format_of(image))

    def boot(self, vm):
        self.guest = Linux(vm)
        self.guest.wait_boot()
        for device in self.devices:
            self.guest.run(f"mkdir /mnt/{device} && mount -t ext4 /dev/{device} /mnt/{device}")

    def on_each(self, command):
        devices = " ".join(self.devices)
        return self.guest.run(f"set -e; for d in {devices}; do cd /mnt/$d; {command}; done", 120)

    def write(self, name, word, then="sync"):
        self.on_each(f"yes {word} | head -c {FILE_SIZE} | dd of={name} conv=notrunc; {then}")
        self.files = self.files | {name: word}

    def work(self, word):
        """Add a file, write over one, and remove one."""
        if len(self.files) > 2:
            self.on_each(f"rm {(oldest := next(iter(self.files)))}")
            self.files = {name: self.files[name] for name in self.files if name != oldest}
        self.write("diary", f"{word}-diary", then=":")
        self.write(word, word)

    def seen(self):
        """The digests of each drive's files, as the guest reads them from the disk."""
        self.guest.run("echo 3 >/proc/sys/vm/drop_caches")
        lines = self.guest.run("find /mnt -type f | xargs -r md5sum").splitlines()
        return {path: digest for digest, path in map(str.split, lines)}

    def digests(self, files):
        return {
            f"/mnt/{device}/{name}": hashlib.md5(text_of(word)).hexdigest()
            for device in self.devices
            for name, word in files.items()
        }

    def power_off(self, vm):
        self.guest.run("umount /mnt/*")
        vm.console.send("poweroff -f\n")
        assert vm.wait(120) == 0, vm.stderr

    def assert_on_images(self):
        """As the host's own tools read them."""
        raw, tree = self.folder / "copy.raw", self.folder / "tree"
        for image in self.images:
            qemu_img("convert", "-f", format_of(image), "-O", "raw", image, raw)
            e2fs("e2fsck", "-f", "-n", raw)
            tree.mkdir()
            e2fs("debugfs", "-R", f'rdump / "{tree}"', raw)
            found = {file.name: file.read_bytes() for file in tree.iterdir() if file.is_file()}
            shutil.rmtree(tree)
            assert found.keys() == self.files.keys()
            assert [name for name in found if found[name] != text_of(self.files[name])] == []
            # Not even in free blocks, or in the file system's journal.
            assert raw.read_bytes().count(b"undone") == 0


@pytest.mark.parametrize(
    ("images", "in_folder"), [("a.raw", False), ("a.qcow2", True), ("a.qcow2 b.raw", False)]
)
def test_work_go_back_work_crash_work_power_off_and_start(tmp_path, store, images, in_folder):
    desk = Desk(tmp_path, images)
    with VM(desk.args) as vm:
        desk.boot(vm)
        start(vm, store if in_folder else None, interval=300, recover=True)
        desk.work("breakfast")
        desk.work("morning")
        desk.write("draft", "only-in-the-page-cache", then=":")
        take(vm, label="noon")
        noon = desk.files

        desk.work("undone-by-hand")
        take(vm)
        desk.work("undone-by-hand-too")
        vm.qmp("load-cp", label="noon")
        desk.files = noon
        desk.work("afternoon")

        # A recovery goes to the older of the two newest checkpoints.
        vm.qmp("set-cp", interval=0)
        tea, id = desk.files, take(vm)["id"]
        desk.work("undone-by-a-crash")
        take(vm)
        desk.work("undone-by-a-crash-too")
        vm.console.send("echo c >/proc/sysrq-trigger\n")
        assert vm.wait_event("CP_RECOVERED", 120)["data"]["id"] == id
        vm.qmp("set-cp", interval=300)
        desk.files = tea
        desk.work("evening")
        desk.power_off(vm)

    desk.assert_on_images()
    assert not list(store.glob("overlays/*"))
    if in_folder:
        assert tool.damaged(store) == []
    with VM(desk.args) as vm:
        desk.boot(vm)
        assert desk.seen() == desk.digests(desk.files)


def is_refused(image):
    command = [QEMU_IMG, "compare", "-f", format_of(image), "-F", format_of(image), image, image]
    return "rollback" in subprocess.run(command, capture_output=True, text=True).stderr


@pytest.mark.parametrize(("images", "in_folder"), [("a.qcow2", False), ("a.raw b.qcow2", True)])
def test_days_that_end_in_a_kill(tmp_path, store, images, in_folder):
    """Once in the middle of a rollback, and once at work after one."""
    rng = random.Random(images)
    desk, killer = Desk(tmp_path, images), Killer(tmp_path)

    def begin(vm, word):
        start(vm, store if in_folder else None, interval=0)
        desk.work(word)
        id, files = take(vm)["id"], desk.files
        desk.work(f"undone-{word}")
        with killer.at():
            vm.qmp("load-cp", id=id)
        desk.files = files

    with VM(desk.args, wrapper=killer.wrapper) as vm:
        desk.boot(vm)
        begin(vm, "monday")
        desk.work("monday-evening")
        id, files = take(vm)["id"], desk.files
        desk.work("undone-in-part")
        # This rollback has about as much to do as the last.
        with killer.at(round(killer.calls * rng.uniform(0.5, 0.65))):
            vm.qmp("load-cp", id=id)
        desk.files = files
    assert killer.killed and any(map(is_refused, desk.images))

    with VM(desk.args, wrapper=killer.wrapper) as vm:
        desk.boot(vm)
        assert desk.seen() == desk.digests(desk.files)
        begin(vm, "tuesday")
        desk.work("tuesday-evening")
        vm.qmp("set-cp", interval=100)
        with killer.at(rng.randrange(10, 60)):
            for n in range(100):
                desk.write(last := f"night-{n}", last)
    assert killer.killed

    with VM(desk.args) as vm:
        desk.boot(vm)
        # Only the file that was being written may be missing or partial.
        desk.on_each(f"rm -f {last}")
        assert desk.seen() == desk.digests(desk.files)
        desk.power_off(vm)
    desk.assert_on_images()
