# SPDX-License-Identifier: GPL-2.0-or-later
"""Ordinary machines, with their usual firmware, through qemu-lab's own commands."""

import pytest

from rig import lab, tool
from rig.devices import probe_args, wait_rounds
from rig.linux import Linux, linux_args
from rig.oracle import advance, assert_restores, start, take
from rig.paths import QEMU_LAB
from rig.vm import VM
from rig.wait import wait_until

MACHINES = {
    "q35": "q35 -vga std -nic user,restrict=on",
    "isapc": "isapc -cpu qemu64",
    "microvm": "microvm -device virtio-rng-device",
    "microvm-options": "microvm,acpi=off,rtc=off,ioapic2=off",
    "microvm-pcie": "microvm,pcie=on,usb=on -device virtio-rng-pci -device usb-kbd",
    "virtio-mem": "pc -m maxmem=1G -object memory-backend-ram,id=m,size=64M "
    "-device virtio-mem-pci,memdev=m,requested-size=4M",
}


def recording(store, args):
    return VM(args, program=[QEMU_LAB, "record", store, "--exact", "--interval", "0", "--"])


@pytest.mark.parametrize("name", MACHINES)
def test_a_machine_is_recorded_opened_and_replayed(name, store, out):
    board, *more = MACHINES[name].split()
    with recording(store, [*probe_args(board), *more]) as vm:
        for _ in range(2):
            wait_rounds(vm)
            take(vm)
        vm.quit()
    with VM([], program=[QEMU_LAB, "open", store, "--"]) as vm:
        wait_rounds(vm)
    last = tool.ids(store)[-1]
    assert lab.simulate(store, out, "--checkpoints", f"0,1,{last}")["ends"] == {"exact": 2}


def test_microvm_rolls_back(accel, store):
    with VM([*lab.TIMELESS.args(accel), "-machine", "microvm"]) as vm:
        advance(vm)
        start(vm, store)
        advance(vm)
        assert_restores(vm, [*lab.TIMELESS.args(accel), "-machine", "microvm"], store)
        vm.qmp("cont")
        advance(vm)


def test_linux_goes_on_with_the_memory_that_virtio_mem_gave_it(store):
    args = [*linux_args(ram="256,maxmem=1G", nic=None)]
    args += ["-object", "memory-backend-ram,id=m,size=256M"]
    with VM([*args, "-device", "virtio-mem-pci,id=mem,memdev=m,requested-size=128M"]) as vm:
        Linux(vm).wait_boot()
        wait_until(lambda: vm.qmp("qom-get", path="mem", property="size"), "Linux to plug it")
        digest = Linux(vm).run("head -c 2000000 /dev/urandom | tee /tmp/noise | md5sum")
        start(vm, store)
    with VM([], program=[QEMU_LAB, "open", store, "--"]) as vm:
        assert Linux(vm).run("md5sum </tmp/noise") == digest
        assert vm.qmp("qom-get", path="mem", property="size")
