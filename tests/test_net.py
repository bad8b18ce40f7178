# SPDX-License-Identifier: GPL-2.0-or-later
"""Checkpoints lose no packet, and see what vhost writes."""

import socket
import struct
import tempfile

import pytest

from rig.linux import Linux, linux_args
from rig.nested import nested
from rig.oracle import completed, load_args, memory, start, take
from rig.vm import VM
from rig.wait import wait_until

# This sends until every buffer on the way is full.
FLOOD = "ping -q -i 0.001 -s 1400 10.0.2.2 2>&1 | grep 'No buffer space'"
LAST_PING = "ping -c 1 -s 100 -W 1 10.0.2.2 || true"


@pytest.fixture
def listener():
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(f"{folder}/wire", family=socket.AF_UNIX) as server,
    ):
        server.settimeout(60)
        yield server


def wired_args(listener):
    """A guest whose network is a socket that takes frames only when the test reads it."""
    return [
        *linux_args(nic=None, append="ipv6.disable=1"),
        *("-netdev", f"stream,id=net,addr.type=unix,addr.path={listener.getsockname()}"),
        *("-device", "virtio-net-pci,id=nic,netdev=net,romfile="),
    ]


def accept(listener):
    with listener.accept()[0] as connection:
        connection.settimeout(60)
        return connection.makefile("rwb")


def read_flood(guest, wire):
    """The sequence numbers of the pings that are under way."""
    guest.start(LAST_PING)
    numbers = []
    while (length := struct.unpack("!I", wire.read(4))[0]) > 1400:
        numbers.append(struct.unpack_from("!H", wire.read(length), 40)[0])
    return numbers


def transmits_waiting(vm):
    path = "/machine/peripheral/nic/virtio-backend"
    return vm.qmp("x-query-virtio-queue-status", path=path, queue=1)["inuse"]


def test_a_waiting_transmit_is_neither_lost_nor_left_hanging(listener, store):
    with VM(wired_args(listener)) as vm, accept(listener) as wire:
        guest = Linux(vm)
        guest.wait_boot()
        guest.run("arp -s 10.0.2.2 52:54:00:00:00:02")
        # Or Linux 6.11 and later would keep most frames back from the NIC.
        guest.run("echo max >/sys/class/net/eth0/queues/tx-0/byte_queue_limits/limit_min")
        # Each pause completes the transmits that wait, so the first has to be over.
        start(vm, store)
        guest.run(FLOOD)
        assert transmits_waiting(vm) == 1
        id = take(vm)["id"]
        take(vm)
        numbers = read_flood(guest, wire)
        sent = int(guest.run("cat /sys/class/net/eth0/statistics/tx_packets"))
        assert numbers == list(range(sent - 1))

    with VM([*wired_args(listener), "-S", *load_args(store, id)]) as vm, accept(listener) as wire:
        assert transmits_waiting(vm) == 0
        vm.qmp("cont")
        assert read_flood(Linux(vm), wire) == []


def test_frames_that_wait_for_the_guest_survive_pauses(listener, store):
    frame = bytes.fromhex("ffffffffffff 525400000002 88b5") + bytes(1000)
    with VM(wired_args(listener)) as vm, accept(listener) as wire:
        guest = Linux(vm)
        guest.wait_boot()
        vm.qmp("start-cp", store=str(store), interval=1)
        completed(vm)
        sent = 0
        while vm.qmp("query-cp")["completed"] < 50:
            wire.write((struct.pack("!I", len(frame)) + frame) * 2000)
            wire.flush()
            sent += 2000
        vm.qmp("stop-cp")
        counter = "cat /sys/class/net/eth0/statistics/rx_packets"
        wait_until(lambda: int(guest.run(counter)) == sent, f"all {sent} frames")


def test_a_load_makes_the_nic_announce_nothing(listener, store):
    with VM(wired_args(listener)) as vm, accept(listener):
        guest = Linux(vm)
        guest.wait_boot()
        vm.qmp("start-cp", store=str(store), count=1)
        completed(vm)
        # The second resets the device that the first has loaded.
        vm.qmp("load-cp")
        vm.qmp("load-cp")
        assert guest.run("sleep 0.5; cat /sys/class/net/eth0/statistics/tx_packets") == "0"


def test_pages_that_vhost_writes_are_captured(tmp_path):
    """Nested, so that the tap device and vhost are the outer guest's."""
    store = tmp_path / "run.cp"
    with nested(tmp_path) as place:
        outer = place.outer
        outer.run("tunctl -t tap0 && ip address add 10.0.3.1/24 dev tap0 && ip link set tap0 up")
        args = [
            *linux_args("kvm", nic=None, ram=128),
            *("-netdev", "tap,id=net,ifname=tap0,script=no,downscript=no,vhost=on"),
            *("-device", "virtio-net-pci,netdev=net,romfile="),
        ]
        with VM(args, place=place) as vm:
            guest = Linux(vm)
            guest.wait_boot(300)
            guest.run("ip address flush dev eth0; ip address add 10.0.3.2/24 dev eth0")
            vm.qmp("start-cp", store=str(store), interval=200)
            completed(vm)
            assert f"vhost-{vm.pid}" in outer.run("cat /proc/[0-9]*/task/*/comm 2>/dev/null; true")

            outer.run("head -c 2000000 /dev/urandom >/tmp/sent")
            guest.start("nc -l -p 5000 -e sh -c 'cat >/tmp/received'")
            outer.run("until nc 10.0.3.2 5000 </tmp/sent; do sleep 0.5; done", timeout=300)
            guest.finish()
            assert guest.run("md5sum </tmp/received") == outer.run("md5sum </tmp/sent")

            vm.qmp("stop")
            id = take(vm)["id"]
            expected = memory(vm)
            vm.qmp("load-cp", id=0)
            vm.qmp("load-cp", id=id)
            assert memory(vm) == expected
