# SPDX-License-Identifier: GPL-2.0-or-later
"""A drive's I/O limits hold under checkpoints, though each pause lets its queue through."""

import time
from contextlib import contextmanager

import pytest

from rig.disks import KIB, MIB, create, idle_args
from rig.oracle import completed, history, start, take
from rig.virtio import Block, Request
from rig.vm import VM
from rig.wait import wait_until

WRITERS = 4
REQUEST = 128 * KIB
QUEUE = WRITERS * REQUEST


@contextmanager
def throttled(how, rate, folder):
    """A VM with such a drive, and the driver of its device."""
    file = f"file.driver=file,file.filename={create(folder / 'disk.raw')}"
    if how == "drive":
        drive = ["-drive", f"if=none,id=disk,driver=raw,{file},throttling.bps-write={rate}"]
    else:
        drive = ["-object", f"throttle-group,id=limits,x-bps-write={rate}"]
        drive += ["-blockdev", f"throttle,node-name=disk,throttle-group=limits,{file}"]
    device = ["-device", f"{Block.DEVICE},drive=disk,request-merging=off"]
    with VM([*idle_args(), *drive, *device, *Block.args(folder)]) as vm:
        wait_until(lambda: "HLT=1" in vm.hmp("info registers"), "the firmware to end")
        block = Block(vm, folder)
        yield vm, block
        block.close()


def send(block):
    block.send([Request(True, n * MIB, MIB, REQUEST) for n in range(WRITERS)])


def wait_taken(vm):
    """Until the device has taken all requests from its ring, and handed them to the drive."""
    (device,) = vm.qmp("x-query-virtio")

    def taken():
        queue = vm.qmp("x-query-virtio-queue-status", path=device["path"], queue=0)
        available = int(vm.hmp(f"xp /1hu {queue['vring-avail'] + 2}").split()[-1])
        return queue["last-avail-idx"] == available

    wait_until(taken, "the device to take the requests")


@pytest.mark.parametrize("how", ["drive", "filter"])
def test_the_limit_holds(how, store, tmp_path):
    with throttled(how, MIB, tmp_path) as (vm, block):
        start(vm, store, interval=5)
        began, before, written = time.monotonic(), len(history(vm)), 0
        while written < 12 * QUEUE or len(history(vm)) < before + 3:
            send(block)
            block.wait()
            written += QUEUE
        # A slow host only allows more.  QEMU itself allows a tenth of a second and one request
        # in advance; a checkpoint drains the drive up to three times.
        allowed = (time.monotonic() - began + 0.1) * MIB + REQUEST + 3 * QUEUE
        assert written <= allowed


@pytest.mark.parametrize("how", ["drive", "filter"])
def test_no_command_waits_for_the_limit(how, store, tmp_path):
    # It would take days to make up for one queue.
    with throttled(how, 1, tmp_path) as (vm, block):
        start(vm, store, interval=5)
        for command in "take-cp", "stop", "take-cp":
            send(block)
            wait_taken(vm)
            vm.qmp(command)
            block.wait()
            vm.qmp("cont")
        # New limits cancel the debt, and the periodic checkpoints go on.
        if how == "drive":
            limits = dict.fromkeys(["bps", "bps_rd", "iops", "iops_rd", "iops_wr"], 0)
            vm.monitor.execute("block_set_io_throttle", {"device": "disk", "bps_wr": 2, **limits})
        else:
            vm.qmp("qom-set", path="limits", property="limits", value={"bps-write": 2})
        completed(vm, id=take(vm)["id"] + 2)
        send(block)
        wait_taken(vm)
        vm.quit()
