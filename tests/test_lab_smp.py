# SPDX-License-Identifier: GPL-2.0-or-later
"""Exact recordings of several vCPUs, which take turns."""

from contextlib import closing
from dataclasses import replace

import pytest

from rig import guests, lab, tool
from rig.bare import Bare
from rig.linux import Linux, drive_args, linux_args
from rig.paths import QEMU_LAB
from rig.qmp import CommandError
from rig.vm import VM
from rig.wait import wait_until
from test_lab_exact import assert_exact, recorded, web_file

RACER_STEPS = 20_000
TWO = replace(lab.TIMELESS, cpus=2)
SAY_DONE = "mov $0x3f8, %dx; mov $'!', %al; out %al, %dx; 9: hlt; jmp 9b"


def wait_done(vm):
    wait_until(lambda: "!" in vm.console.text(), "the guest to be done")


def race(guest, cpus, rounds):
    threads, locked, raced = map(int, guest.run(f"racer {rounds}", 600).split())
    assert (threads, locked) == (cpus, cpus * rounds * RACER_STEPS)
    assert raced < locked


@pytest.mark.parametrize(("cpus", "machine"), [(2, "pc"), (4, "q35")])
def test_busy_linux_replays_from_boot_to_power_off(cpus, machine, store, tmp_path, out):
    image = tmp_path / "disk.raw"
    image.write_bytes(bytes(4 << 20))
    args = [*linux_args("tcg", machine, cpus=cpus), *drive_args(image, "raw")]
    args += ["-initrd", guests.built("racer") / "initrd.cpio"]
    program = [QEMU_LAB, "record", store, "--exact", "--interval", "1000", "--"]
    with web_file(tmp_path) as (url, digest), VM(args, program=program) as vm:
        guest = Linux(vm)
        guest.wait_boot(600)
        guest.start(f"wget -qO /dev/vda {url} && sync && head -c 2097152 /dev/vda | sha256sum")
        race(guest, cpus, 5)
        assert guest.finish().split()[0] == digest
        # It comes back through INIT and SIPI.
        guest.run("cd /sys/devices/system/cpu/cpu1; echo 0 >online && echo 1 >online", 300)
        race(guest, cpus, 1)
        vm.console.send("poweroff -f\n")
        assert vm.wait(300) == 0
    assert_exact(store, lab.simulate(store, out))


def test_resets_replay(store, out):
    with recorded(store, TWO.args("tcg"), 100) as vm:
        for _ in range(3):
            Bare(vm).wait_rounds()
            vm.qmp("system_reset")
            vm.wait_event("RESET")
        Bare(vm).wait_rounds()
    assert_exact(store, lab.simulate(store, out))


def test_a_checkpoint_between_a_sipi_and_its_vcpu_keeps_the_vector(store, tmp_path, out):
    def start_at(page):
        halt = f"movl $0xfdebf4, {page << 12}; "
        return halt + f"movl $0xc4500, 0xfee00300; movl ${0xC4600 + page}, 0xfee00300; "

    wait = "mov $1000000, %ecx; 1: loop 1b; "
    code = f"{start_at(8)}{wait}{start_at(9)} jmp 2f; .org 0x100; 2: {wait}{SAY_DONE}"
    with recorded(store, [*lab.assembled(tmp_path, code), "-smp", "2", "-S"], 0) as vm:
        with closing(vm.debugger()) as gdb:
            gdb.set_breakpoint(0x100100)
            gdb.resume()
            vm.wait_event("STOP")
            vm.qmp("take-cp")
            gdb.remove_breakpoint(0x100100)
            gdb.resume()
            wait_done(vm)
        assert "CS =0900" in vm.hmp("info registers 1")
    assert_exact(store, lab.simulate(store, out))


def test_a_register_of_the_second_vcpu_is_verified(store, out):
    """That vCPU is never started, so nothing but the register differs."""
    with recorded(store, [*lab.ticks_args(length="endless"), "-smp", "2"], 0) as vm:
        last_good = vm.qmp("take-cp")["id"]
        with closing(vm.debugger()) as gdb:
            gdb.select(2)
            gdb.flip_register(1, 0)
            vm.qmp("take-cp")
    result = lab.simulate(store, out, "--retries", 0, status=1)
    (failed,) = [i for i in result["intervals"] if i["end"] != "exact"]
    assert failed["from"] == last_good and "registers differ" in failed["error"]


def test_gdb_steps_one_vcpu_alone(store, tmp_path, out):
    gdb = tmp_path / "gdb"
    with recorded(store, [*TWO.args("tcg"), "-gdb", f"unix:{gdb},server=on,wait=off"], 0) as vm:
        Bare(vm).wait_rounds()
        with lab.stepper(gdb) as step:
            vm.qmp("take-cp")
            for _ in range(3):
                step()
            stepped = vm.qmp("take-cp")["id"]
    assert tool.query("list", store)[stepped]["instructions"] == 3
    assert_exact(store, lab.simulate(store, out))


def test_vcpus_cannot_come_or_go(store, tmp_path, out):
    eject = "mov $0xaf00, %dx; xor %eax, %eax; out %eax, %dx; inc %eax; out %eax, %dx; "
    eject += "mov $0xaf04, %dx; mov $8, %al; out %al, %dx; "
    args = [*lab.assembled(tmp_path, eject + SAY_DONE), "-smp", "2,maxcpus=3"]
    with recorded(store, args, 0) as vm:
        wait_done(vm)
        free, second, _ = vm.qmp("query-hotpluggable-cpus")
        with pytest.raises(CommandError, match="cannot be plugged"):
            vm.qmp("device_add", driver=free["type"], **free["props"])
        with pytest.raises(CommandError, match="cannot be plugged or unplugged"):
            vm.qmp("device_del", id=second["qom-path"])
        assert len(vm.qmp("query-cpus-fast")) == 2
    assert_exact(store, lab.simulate(store, out))
