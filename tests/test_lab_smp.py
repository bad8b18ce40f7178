# SPDX-License-Identifier: GPL-2.0-or-later
"""Exact recordings of several vCPUs, which take turns."""

import filecmp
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
from test_lab_exact import assert_exact, counts_by_address, recorded, web_file

RACER_STEPS = 20_000
PASSES = 1000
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
            lab.run_until(vm, gdb, 0x100100)
            vm.qmp("take-cp")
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


def figures(part):
    return {"instructions": part["instructions"], **part["metrics"]}


def added(parts):
    return {name: sum(figures(part)[name] for part in parts) for name in figures(parts[0])}


@pytest.fixture(scope="module")
def walkers(tmp_path_factory):
    """Two vCPUs that read arrays of their own again and again.  Those fit in their caches."""
    folder = tmp_path_factory.mktemp("walkers")
    code = f"""
        mov $second, %esi; mov $0x8000, %edi; mov $64, %ecx; rep movsb
        movl $0xc4500, 0xfee00300; movl $0xc4608, 0xfee00300
        mov ${PASSES}, %edx; jmp 1f; .org 0x100
    1:  mov $0x200000, %esi; mov $300, %ecx
    2:  mov (%esi), %eax; add $64, %esi; loop 2b
        dec %edx; jnz 1b
        {SAY_DONE}
        .code16
    second: mov $0x4000, %ax; mov %ax, %ds; mov ${PASSES}, %dx
    1:  mov $0x9000, %si; mov $200, %cx
    2:  mov (%si), %ax; add $64, %si; loop 2b
        dec %dx; jnz 1b
    3:  hlt; jmp 3b
    """
    args = [*lab.assembled(folder, code), "-smp", "2", "-S"]
    with recorded(folder / "run.cp", args, 0) as vm, closing(vm.debugger()) as gdb:
        # Cut where each vCPU is at the top of its loop, after the other has had a slice.
        for address in (0x8008, 0x100100, 0x8008):
            lab.run_until(vm, gdb, address)
            vm.qmp("take-cp")
        gdb.resume()
        wait_done(vm)
    return folder / "run.cp"


def test_results_are_given_for_each_vcpu(walkers, tmp_path, out):
    plugins = [arg for name in lab.PLUGINS for arg in ("--plugin", name)]
    text = lab.run("simulate", walkers, "--out", out, *plugins).stdout
    result = lab.result(out)
    assert_exact(walkers, result)
    first, second = result["vcpus"]
    assert figures(second) == {
        "instructions": PASSES * (3 * 200 + 4) + 4,
        "kernel-instructions": second["instructions"],
        "user-instructions": 0,
        "l1i-misses": 1,
        "l1d-accesses": PASSES * 200,
        "l1d-misses": 200,
        "l2-misses": 200,  # the other has brought its code in
    }
    for part in result, *result["intervals"]:
        assert [vcpu["index"] for vcpu in part["vcpus"]] == [0, 1]
        assert added(part["vcpus"]) == figures(part)
    for index, vcpu in enumerate(result["vcpus"]):
        shares = [interval["vcpus"][index] for interval in result["intervals"]]
        assert added(shares) == figures(vcpu)
        assert sum(bool(share["metrics"]["l1d-accesses"]) for share in shares) > 1
        assert len(lab.trace(out / f"cpu{index}.champsim.xz")) == 64 * vcpu["instructions"]
    assert counts_by_address(out)[0x800E] == PASSES * 200
    assert counts_by_address(out).total() == result["instructions"]

    whole = tmp_path / "serial"
    serial = lab.simulate(walkers, whole, *plugins, "--checkpoints", f"0,{tool.ids(walkers)[-1]}")
    assert serial["vcpus"] == result["vcpus"]
    assert filecmp.cmp(whole / "blocks.csv", out / "blocks.csv", shallow=False)
    for name in "cpu0.champsim.xz", "cpu1.champsim.xz":
        assert lab.trace(whole / name) == lab.trace(out / name)

    lab.run("report", out, "-o", tmp_path / "report.html")
    for shown in text, (tmp_path / "report.html").read_text():
        assert "vCPU 1" in shown
        assert f"{first['instructions']:,}" in shown and f"{second['instructions']:,}" in shown
