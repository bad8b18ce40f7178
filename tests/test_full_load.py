# SPDX-License-Identifier: GPL-2.0-or-later
"""A load that resets the machine leaves and drops the same as a rollback."""

from rig import firmware, port
from rig.bare import PAGE, Bare, Workload
from rig.firmware import wait_more
from rig.oracle import start
from rig.vm import VM

SMALL = Workload(mib=1, pages=10, ram_mib=32)
# In the kernel's image, which a reset copies into RAM; it maps nothing that exists.
IN_THE_KERNEL = 0x110000


def persist(registers, address):
    registers.write(port.KEY, 1)
    registers.write(port.PAGES, address // PAGE << 24 | 1)
    return registers.command(port.PERSIST)


def test_persistent_memory_where_the_kernel_was_loaded_is_left_alone(store, tmp_path):
    registers = port.Registers(tmp_path / "qtest")
    with VM([*SMALL.args("tcg"), *port.device_args(), *registers.args]) as vm:
        Bare(vm).wait_running()
        registers.connect(vm)
        assert persist(registers, IN_THE_KERNEL) == port.DONE
        start(vm, store, count=1)
        registers.ask(f"writeq {IN_THE_KERNEL} 0x600d0")
        vm.qmp("load-cp")
        assert vm.qmp("query-cp")["load"]["reset"]
        assert registers.ask(f"readq {IN_THE_KERNEL}") == 0x600D0


def test_memory_that_a_reset_unplugs_cannot_be_persistent(tmp_path):
    registers = port.Registers(tmp_path / "qtest")
    memory = ["-m", "32,maxmem=1G", "-object", "memory-backend-ram,id=more,size=128M"]
    memory += ["-device", "virtio-mem-pci,memdev=more"]
    with VM([*SMALL.args("tcg"), *memory, *port.device_args(), *registers.args]) as vm:
        Bare(vm).wait_running()
        registers.connect(vm)
        (device,) = vm.qmp("query-memory-devices")
        assert persist(registers, device["data"]["memaddr"]) == port.NOT_RAM


def test_a_paused_vm_drops_the_code_that_it_had_translated(store, tmp_path):
    args = firmware.args("tcg")
    with VM(args) as vm:
        wait_more(vm)
        start(vm, store)
    # This one counts its rounds in the next field of the report.
    other = tmp_path / "other.rom"
    other.write_bytes(args[-1].read_bytes().replace(b"\xff\x06\x04\x05", b"\xff\x06\x08\x05"))
    with VM([*args, "-bios", other]) as vm:
        wait_more(vm, "stuck")
        vm.qmp("stop")
        vm.qmp("load-cp", store=str(store))
        vm.qmp("cont")
        assert not wait_more(vm).stuck
