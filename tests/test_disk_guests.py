# SPDX-License-Identifier: GPL-2.0-or-later
"""Checkpoints of Linux with disk requests in flight."""

import hashlib
import random

import pytest

from rig import oracle
from rig.disks import MIB, Drive, create, drive, overlay
from rig.linux import Linux, linux_args
from rig.oracle import start
from rig.preload import preload
from rig.vm import VM
from rig.wait import wait_until

# Each round writes new noise and reads it back from the disk, in two streams:
# one with O_DIRECT, one through the page cache.  A load that mixes the RAM of
# one moment with the disk of another makes a comparison fail.
WORK = """
stream() {{
    until [ -e /tmp/stop ]; do
        head -c 256k /dev/urandom >/tmp/noise$1
        dd if=/tmp/noise$1 of={device} bs=32k seek=$1 $2 status=none || return
        dd if={device} bs=32k skip=$1 count=8 iflag=direct status=none | cmp - /tmp/noise$1 ||
            return
    done
}}
stream 0 oflag=direct & direct=$!
stream 64 conv=fsync && wait $direct
"""
FINISH = "touch /tmp/stop"

# Then requests end in the pause, where their interrupts could get lost.
THROTTLED = "throttling.iops-total=100"
CONTROLLERS = {
    "ide": ("/dev/sda", [], "ide-hd", ""),
    "ahci": ("/dev/sda", ["-machine", "q35", "-bios", "qboot.rom"], "ide-hd", ""),
    "virtio-blk": ("/dev/vda", [], "virtio-blk-pci", THROTTLED),
    "virtio-blk-iothread": (
        "/dev/vda", ["-object", "iothread,id=io"], "virtio-blk-pci,iothread=io", THROTTLED,
    ),
    "virtio-scsi": ("/dev/sda", ["-device", "virtio-scsi-pci"], "scsi-hd", THROTTLED),
}  # fmt: skip


def boot(vm, device):
    linux = Linux(vm)
    linux.wait_boot()
    linux.run(f"until [ -b {device} ]; do sleep 0.1; done")
    return linux


def wait_for_reads(linux):
    before = linux.disk_requests("rd")
    # After 30 s, Linux would ask a SCSI disk again.
    wait_until(lambda: linux.disk_requests("rd") > before + 10, "the guest to go on reading", 20)


def busy_checkpoints(vm, count):
    """Wait for that many that have changes to the disk, and return their ids."""

    def enough():
        ids = [info["id"] for info in oracle.history(vm) if info["dirty-blocks"]]
        return len(ids) >= count and ids

    return wait_until(enough, "the guest to go on writing", 120)


@pytest.mark.parametrize("controller", CONTROLLERS)
def test_a_guest_in_the_middle_of_disk_io_loads_intact(controller, tmp_path, store):
    device, extra, model, options = CONTROLLERS[controller]
    image = overlay(tmp_path / "disk.qcow2", create(tmp_path / "base.raw"))
    args = [*linux_args(ram=128, nic=None), *extra, *drive(image, options, device=model)]
    with VM(args) as vm:
        linux = boot(vm, device)
        linux.start(WORK.format(device=device))
        start(vm, store, interval=30)
        busy = busy_checkpoints(vm, 8)

        # This one builds on all the others, so it lacks any DMA that they missed.
        vm.qmp("stop")
        last = oracle.take(vm)["id"]
        memory, contents = oracle.memory(vm), Drive(vm, tmp_path).copy()
        assert not vm.events("CP_FAILED")
        vm.qmp("stop-cp")

        with VM([*args, "-S", *oracle.load_args(store, last)]) as other:
            assert oracle.memory(other) == memory
            Drive(other, tmp_path).assert_equals(contents)

        vm.qmp("cont")
        for id in (busy[6], busy[1], busy[4]):
            vm.qmp("load-cp", id=id)
            linux.run(FINISH)
            assert linux.finish(timeout=60) == ""

        # Here the RAM to put back is what the abandoned run's DMA wrote.
        vm.qmp("stop")
        vm.qmp("load-cp", id=last)
        assert oracle.memory(vm) == memory


@pytest.mark.parametrize(
    ("device", "extra", "model"),
    [
        ("/dev/vda", [], "virtio-blk-pci,iothread=io"),
        ("/dev/sda", ["-device", "virtio-scsi-pci,iothread=io"], "scsi-hd"),
    ],
    ids=["virtio-blk", "virtio-scsi"],
)
def test_an_iothread_that_is_held_up_loses_no_interrupt(device, extra, model, tmp_path, store):
    """It sends the interrupt after it has told the pause that the request is done."""
    wrapper, delay_us = preload("slow-wake", tmp_path, 1)
    image = create(tmp_path / "disk.raw")
    args = [*linux_args(ram=128, nic=None), "-object", "iothread,id=io", *extra]
    args += ["-name", "debug-threads=on"]
    with VM([*args, *drive(image, device=model)], wrapper=wrapper) as vm:
        linux = boot(vm, device)
        linux.start(f"while :; do dd if={device} of=/dev/null bs=4k iflag=direct; done")
        delay_us[0] = 2000
        start(vm, store, interval=5)
        oracle.completed(vm, id=100)
        vm.qmp("stop-cp")
        delay_us[0] = 0
        wait_for_reads(linux)
        for id in range(90, 100):
            vm.qmp("load-cp", id=id)
            wait_for_reads(linux)


def test_a_guest_reads_all_of_its_cd_after_a_smaller_one_was_put_in(tmp_path, store):
    large, small = tmp_path / "large.iso", create(tmp_path / "small.iso", MIB // 2)
    large.write_bytes(random.Random(1).randbytes(2 * MIB))
    args = [*linux_args(ram=128, nic=None), *drive(large, "media=cdrom", device="ide-cd")]
    with VM(args) as vm:
        linux = boot(vm, "/dev/sr0")
        start(vm, store)
        vm.qmp("blockdev-change-medium", id="disk-dev", filename=str(small), force=True)
        vm.qmp("load-cp")
        expected = hashlib.sha256(large.read_bytes()).hexdigest()
        assert linux.run("sha256sum </dev/sr0").split()[0] == expected
