# SPDX-License-Identifier: GPL-2.0-or-later
"""The guide to getting a file from an old checkpoint works.

Its commands run in the nested rig, whose kernel has FUSE and nbd whatever the host's has.
"""

import hashlib
import re
import shlex
import subprocess

import pytest

from rig import guests, tool
from rig.disks import MIB
from rig.linux import Linux, drive_args, linux_args
from rig.nested import nested
from rig.oracle import start, take
from rig.paths import BUILD, ROOT
from rig.vm import VM

pytestmark = pytest.mark.xdist_group("old-files")


def write_notes(guest):
    """Returns their hash.  An fsync commits the journal, and writes nothing in its place."""
    command = "dd if=/dev/urandom of=/disk/home/new bs=1000 count=300 conv=fsync 2>/dev/null"
    guest.run(f"{command} && cd /disk/home && mv new notes.txt && sync .")
    return guest.run("sha256sum /disk/home/notes.txt").split()[0]


@pytest.fixture(scope="module")
def monday(tmp_path_factory):
    """A folder with run.cp, and the hash of the notes on Monday."""
    folder = tmp_path_factory.mktemp("old-files")
    disk = folder / "disk.raw"
    with disk.open("wb") as file:
        file.truncate(64 * MIB)
    subprocess.run(["/sbin/sfdisk", "-q", disk], input=b"start=2048", check=True)
    subprocess.run(["/sbin/mke2fs", "-qt", "ext4", "-E", f"offset={MIB}", disk, "63M"], check=True)

    with VM([*linux_args(nic=None), *drive_args(disk, "raw")]) as vm:
        guest = Linux(vm)
        guest.wait_boot()
        # The page cache must keep the file system's own blocks until the checkpoint.
        guest.run("echo 0 >/proc/sys/vm/dirty_writeback_centisecs")
        guest.run("mount /dev/vda1 /disk && mkdir /disk/home")
        write_notes(guest)
        guest.run("mount -o remount,ro /disk && mount -o remount,rw /disk")
        start(vm, folder / "run.cp")
        notes = write_notes(guest)
        take(vm, label="monday")
        write_notes(guest)
        take(vm)
    return folder, notes


@pytest.fixture(scope="module")
def place(monday):
    folder, _ = monday
    with nested(folder, ram_mib=512) as place:
        place.push(folder / "run.cp")
        yield place


def follow(place, heading, wrapper=()):
    """Runs the section's commands in a new folder, /run/work, and returns the notes' hash."""
    text = (ROOT / "docs/old-files.md").read_text()
    script = re.search(rf"^## {heading}\n.*?^```sh\n(.*?)^```", text, re.M | re.S)[1]
    (place.exchange / "script").write_text(script)
    kernel = guests.built("kernel")
    # Another user may be unable to enter the folders of the programs and the test.
    (place.exchange / "setup").write_text(f"""
        export MODPROBE_OPTIONS="-d {kernel}" PATH=/run/bin:/usr/bin:/bin:/usr/sbin:/sbin
        export HOME=/run/work TMPDIR=/run/work
        mount -t tmpfs -o mode=1777 none /run
        mkdir /run/bin /run/lock /run/work
        cp {BUILD}/qemu-nbd /run/bin
        cp {place.exchange}/script /run
        cp -R {place.folder}/run.cp /run/work
        chown -R 65534 /run/work
        modprobe fuse
        chmod 666 /dev/fuse # as Debian's udev does
        cd /run/work
        {shlex.join(wrapper)} sh -e /run/script
        test "$(ls | xargs)" = "notes.txt run.cp"
        diff -r run.cp {place.folder}/run.cp
        sha256sum notes.txt
    """)
    output = place.outer.run(f"chroot /mnt /bin/sh -e {place.exchange}/setup", timeout=600)
    return output.split()[-2]


def test_the_notes_of_monday_are_only_in_the_journal(monday):
    folder, notes = monday
    out = folder / "monday.raw"
    tool.run("export", folder / "run.cp", "monday", "--disk", "virtio0", out, "--format", "raw")
    out.write_bytes(out.read_bytes()[MIB:])

    def read():
        argv = ["/sbin/debugfs", "-R", "cat /home/notes.txt", out]
        return hashlib.sha256(subprocess.run(argv, capture_output=True).stdout).hexdigest()

    assert read() != notes
    subprocess.run(["/sbin/e2fsck", "-p", out], check=True)
    assert read() == notes


def test_without_root(place, monday):
    nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    # The rig's /tmp is read-only, and nbdfuse puts its socket there.
    own_tmp = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /tmp && exec "$@"', "sh"]
    assert follow(place, "Without root", own_tmp + nobody) == monday[1]


def test_as_root(place, monday):
    assert follow(place, "As root") == monday[1]
