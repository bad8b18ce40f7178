# SPDX-License-Identifier: GPL-2.0-or-later
"""Devices that Linux keeps busy go through checkpoints, a rollback and an exact replay."""

from typing import NamedTuple

import pytest

from qemu_lab.machine import Machine
from rig import tool
from rig.drivers import initrd_with
from rig.linux import Linux, linux_args
from rig.oracle import completed, load_args, start
from rig.vm import VM

CHECKPOINTS = 12
TIMEOUT = 300
RECORD = ["-icount", "shift=2,rr=record", "-rtc", "clock=vm"]

# Each is a test that the device is ready, and a round of work that fails if the device does.
DISK = (
    "[ -b /dev/sda ]",
    "head -c 65536 /dev/urandom >/tmp/a && dd if=/tmp/a of=/dev/sda bs=16k oflag=direct && "
    "dd if=/dev/sda bs=16k count=4 iflag=direct | cmp - /tmp/a",
)
NET = (
    "ip link set eth0 up && ip address replace 10.0.2.15/24 dev eth0 && ping -c1 -W1 10.0.2.2",
    "ping -c 5 -i 0.002 -s 3000 -W 5 10.0.2.2",
)
SCREEN = "[ -c /dev/fb0 ]", "head -c 65536 /dev/urandom >/dev/fb0 && usleep 5000"
PORT = "[ -c /dev/vport1p1 ]", "head -c 16384 /dev/urandom >/dev/vport1p1"


class Case(NamedTuple):
    devices: list[str]
    modules: list[str]
    work: tuple[str, str]


def scsi(controller, module):
    return Case([controller, "scsi-hd,drive=disk"], [module], DISK)


def usb(controller, module):
    return Case(
        [f"{controller},id=usb", "usb-storage,drive=disk,bus=usb.0"], [module, "usb_storage"], DISK
    )


def nic(device, module):
    return Case([f"{device},netdev=net,romfile="], [module], NET)


# One of each kind, since each takes some seconds.
CASES = {
    "virtio-scsi-pci": scsi("virtio-scsi-pci", "virtio_scsi"),
    "lsi53c895a": scsi("lsi53c895a", "sym53c8xx"),
    "qemu-xhci": usb("qemu-xhci", "xhci_pci"),
    "e1000e": nic("e1000e", "e1000e"),
    "virtio-gpu-pci": Case([], ["virtio_gpu"], SCREEN),
    "virtio-serial-pci": Case(
        ["virtio-serial-pci", "virtserialport,chardev=port"], ["virtio_console"], PORT
    ),
}


@pytest.fixture(scope="module")
def booted(tmp_path_factory):
    """The arguments of a Linux that is ready to have a device plugged in."""
    folder = tmp_path_factory.mktemp("booted")
    modules = {module for case in CASES.values() for module in case.modules}
    args = [*linux_args(nic=None), "-initrd", initrd_with(modules, folder)]
    # This one cannot be plugged in later.
    args += ["-device", "virtio-gpu-pci,xres=320,yres=200"]
    with VM([*args, *RECORD]) as vm:
        Linux(vm).wait_boot()
        start(vm, folder / "run.cp")
    return [*args, "-load-cp", f"{load_args(folder / 'run.cp', 0)[1]},disks=scratch"]


def assert_working(guest):
    guest.run(
        "n=$(($(wc -l </tmp/rounds) + 2)); until [ $(wc -l </tmp/rounds) -ge $n ]; do "
        "[ ! -e /tmp/failed ] || { cat /tmp/failed; dmesg | tail; exit 1; }; usleep 20000; done",
        TIMEOUT,
    )


@pytest.mark.parametrize("name", CASES)
def test_a_busy_device(name, booted, store, tmp_path):
    devices, modules, (ready, work) = CASES[name]
    (tmp_path / "disk.raw").write_bytes(bytes(1 << 20))
    back_ends = ["-drive", f"if=none,id=disk,format=raw,file={tmp_path}/disk.raw"]
    back_ends += ["-netdev", "user,id=net,restrict=on", "-chardev", "null,id=port"]
    with VM([*booted, *back_ends, *RECORD]) as vm:
        guest = Linux(vm)
        for device in devices:
            assert not vm.hmp(f"device_add {device}")
        guest.run("".join(f"sh /drivers/{module}; " for module in modules) + ": >/tmp/rounds")
        guest.run(f"until {ready}; do usleep 50000; done", TIMEOUT)
        guest.start(
            f"while ({work}) >/tmp/log 2>&1; do echo >>/tmp/rounds; done; mv /tmp/log /tmp/failed"
        )
        assert_working(guest)
        vm.qmp("start-cp", store=str(store), interval=10, count=CHECKPOINTS)
        completed(vm, TIMEOUT, id=CHECKPOINTS - 1)
        assert not vm.events("CP_FAILED")
        assert_working(guest)
        for id in range(2, CHECKPOINTS, 5):
            vm.qmp("load-cp", id=id)
            assert_working(guest)
    machine = Machine(tool.query("info", store, 0)["machine"], tmp_path, ["-serial", "null"])
    replay = [*machine.args("null")[:-2], "-accel", "tcg", "-S", "-icount", "shift=2,rr=replay"]
    with VM([*replay, *load_args(store, 0)]) as vm:
        for id in range(1, CHECKPOINTS):
            if id % 2 == 0:
                vm.qmp("load-cp", id=id - 1)
            vm.qmp("run-to-cp", id=id)
            reached = vm.wait_event("CP_REACHED", TIMEOUT, id=id)["data"]
            assert reached["end"] == "exact", reached["reason"]
