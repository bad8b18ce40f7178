# SPDX-License-Identifier: GPL-2.0-or-later
"""Arm and RISC-V: checkpoints, loads, rollbacks, recovery, the guest's library and cores."""

import re
import struct
import subprocess
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest

import qemu_lab
from qemu_lab.arch import ARM, RISCV
from rig import lab, tool, virt
from rig.linux import Linux, drive_args
from rig.oracle import assert_restores, assert_state, completed, load_args, start, state, take
from rig.paths import QEMU_LAB
from rig.qtest import Qtest, qtest_args
from rig.vm import VM, QemuDied
from rig.wait import wait_until

pytestmark = virt.needed

UNITS = 16


@dataclass
class Run:
    arch: str
    args: list
    store: Path
    checksum: str
    states: dict  # by the ids of some checkpoints in the middle of the job

    def load(self, id, *more):
        return virt.start(self.arch, [*self.args, *more, *load_args(self.store, id)])


def wait_unit(guest, unit):
    wait_until(lambda: f"unit {unit} " in guest.output("job"), f"unit {unit}", 300)


def each_arch(*archs):
    return [pytest.param(arch, marks=pytest.mark.xdist_group(f"virt-{arch}")) for arch in archs]


@pytest.fixture(scope="module", params=each_arch(*virt.ARCHES))
def run(request, tmp_path_factory):
    """Two vCPUs do the job, with a checkpoint every 200 ms."""
    arch, folder = request.param, tmp_path_factory.mktemp("virt")
    disk = drive_args(virt.create_disk(folder / "disk.qcow2"))
    # With the host's clock, the RTC's state would differ from one moment to the next.
    args = [*virt.linux_args(arch, cpus=2), *disk, "-rtc", "clock=vm"]
    states = {}
    with virt.start(arch, args) as vm:
        start(vm, folder / "run.cp", interval=200)
        guest = Linux(vm)
        guest.wait_boot()
        virt.start_job(guest, UNITS)
        for unit in 1, 4:
            wait_unit(guest, unit)
            vm.qmp("stop")
            states[take(vm)["id"]] = state(vm)
            vm.qmp("cont")
        checksum = guest.job_checksum()
        vm.quit()
    return Run(arch, args, folder / "run.cp", checksum, states)


def test_the_job_is_right_under_checkpoints_and_after_each_load(run):
    assert run.checksum == virt.checksum(UNITS)
    assert not tool.damaged(run.store)
    ids = tool.ids(run.store)
    for id, expected in run.states.items():
        with run.load(id, "-S") as vm:
            assert_state(vm, expected)
    # A periodic one, which was copied while the guest ran
    with run.load(ids[ids.index(max(run.states)) + 2]) as vm:
        assert Linux(vm).job_checksum() == run.checksum


def test_rollbacks_bring_back_the_state_and_the_job_goes_on(run, store):
    with run.load(min(run.states)) as vm:
        guest = Linux(vm)
        start(vm, store, interval=100)
        vm.qmp("stop")
        first, expected = take(vm)["id"], state(vm)
        for unit in 2, 3, 2:
            vm.qmp("cont")
            wait_unit(guest, unit)
            vm.qmp("stop")
            vm.qmp("load-cp", id=first)
            assert_state(vm, expected)
        vm.qmp("cont")
        wait_unit(guest, 3)
        assert_restores(vm, run.args, store, detour=first)
        vm.qmp("cont")
        assert guest.job_checksum() == run.checksum


def test_no_checkpoint_loses_a_vcpu_that_is_being_started(run):
    with run.load(max(run.states)) as vm:
        guest = Linux(vm)
        guest.job_checksum()
        online = "/sys/devices/system/cpu/cpu1/online"
        guest.start(f"until [ -e /tmp/end ]; do echo 0 >{online} && echo 1 >{online} || exit; done")
        start(vm, None, keep=4)
        for _ in range(300):
            vm.qmp("load-cp", id=take(vm)["id"])
        guest.run("touch /tmp/end")
        assert guest.finish(timeout=60) == ""


def test_a_crash_is_recovered_from(run):
    with run.load(max(run.states)) as vm:
        guest = Linux(vm)
        assert guest.job_checksum() == run.checksum
        guest.run("echo kept >/disk/note; sync")
        start(vm, None, recover=True)
        guest.run("echo lost >/disk/note; sync; qemu-cp-guest heartbeat 500")
        vm.console.send("echo c >/proc/sysrq-trigger\n")
        vm.wait_event("CP_RECOVERED", reason="heartbeat")
        assert guest.run("echo 1 >/proc/sys/vm/drop_caches; cat /disk/note") == "kept"


def test_the_guest_takes_checkpoints_and_rolls_back(run):
    with run.load(max(run.states)) as vm:
        guest = Linux(vm)
        guest.job_checksum()
        start(vm, None)
        assert guest.run("qemu-cp-guest checkpoint mine") == "taken"
        assert completed(vm)["label"] == "mine"
        assert guest.run("tally") == "4"
        checks = guest.run("regions", 300).splitlines()
        assert len(checks) > 4 and all(check.endswith(": ok") for check in checks), checks


def test_memory_tags_that_linux_has_copied_are_saved():
    with virt.start(ARM, virt.linux_args(ARM, "virt,mte=on", "max,pauth-impdef=on")) as vm:
        guest = Linux(vm)
        guest.wait_boot()
        start(vm, None)
        assert guest.run("tags") == "0 wrong"


def test_an_alarm_of_the_rtc_rings_again_after_a_rollback(tmp_path):
    time, alarm, ringing, clear = (0x901_0000 + offset for offset in (0, 4, 0x14, 0x1C))
    args = [*virt.board(ARM), "-rtc", "clock=vm", "-S", *qtest_args(tmp_path / "qtest")]
    with virt.start(ARM, args) as vm, closing(Qtest(tmp_path / "qtest")) as bus:
        bus.ask(f"writel {alarm} {int(bus.ask(f'readl {time}'), 16) + 1}")
        start(vm, None)
        for _ in range(2):
            vm.qmp("cont")
            wait_until(lambda: int(bus.ask(f"readl {ringing}"), 16), "the alarm", 30)
            bus.ask(f"writel {clear} 1")
            vm.qmp("load-cp", id=0)


def device_tree_seed(vm, arch):
    """The guest is about to boot."""
    ram = vm.read_memory(virt.RAM_START[arch], 256 << 20)
    (start,) = [at for at in range(0, len(ram), 1 << 20) if ram.startswith(b"\xd0\r\xfe\xed", at)]
    structure, strings = struct.unpack_from(">II", ram, start + 8)
    name = ram.index(b"rng-seed\0", start + strings) - start - strings
    at = ram.index(struct.pack(">III", 3, 32, name), start + structure)
    return ram[at + 12 : at + 44]


def test_open_builds_the_same_machine_which_can_boot_again(run):
    id, expected = max(run.states.items())
    with VM(["-S"], program=[QEMU_LAB, "open", run.store, str(id), "--"]) as vm:
        assert_state(vm, expected)
        seeds = set()
        for _ in range(2):
            vm.qmp("system_reset")
            vm.wait_event("RESET")
            seeds.add(device_tree_seed(vm, run.arch))
        assert len(seeds) == 2
        vm.qmp("cont")
        guest = Linux(vm)
        guest.wait_boot()
        assert (
            guest.run("nproc; mount -t ext4 /dev/vda /disk; ls /disk/1.text") == "2\n/disk/1.text"
        )


def test_a_plain_recording_is_simulated_as_an_estimate(run, out):
    # This is so much of the job, however fast the host is.
    first, last = run.states
    result = lab.simulate(run.store, out, "--from", first, "--to", last, "--estimate")
    assert len(result["intervals"]) == last - first and "failed" not in result["ends"]
    assert result["user-instructions"] > 10**6


def test_python_chooses_the_emulator(run):
    with qemu_lab.load(run.store, max(run.states)) as vm:
        assert vm.run("uname -m").output.strip() == run.arch
    with pytest.raises(qemu_lab.LabError, match="arch=aarch64 or arch=riscv64"):
        qemu_lab.boot(virt.board(run.arch))


@pytest.mark.parametrize(
    ("arch", "machine", "acpi"),
    [
        (ARM, "virt", False),
        (ARM, "virt,gic-version=3", False),
        (ARM, "virt", True),
        (RISCV, "virt", False),
        (RISCV, "virt,aia=aplic-imsic", False),
        (RISCV, "virt", True),
    ],
)
def test_clones_and_rollbacks_draw_different_random_numbers(arch, machine, acpi):
    draw = "head -c 16 /dev/urandom | md5sum"
    args = virt.linux_args(arch, machine) + (virt.uefi_args(arch) if acpi else [])
    with qemu_lab.boot(args, arch=arch) as vm:
        vm.console.wait_for("<shell ready>", 180)
        assert ("DSDT" in vm.run("ls /sys/firmware/acpi/tables || :").output) == acpi
        vm.run("head -c 1 /dev/random")  # UEFI has given it no seed
        booted, drawn = vm.checkpoint(), set()
        for _ in range(3):
            with vm.clone(booted) as clone:
                drawn.add(clone.run(draw).output)
                assert "same random" not in clone.stderr
            vm.rollback(booted)
            drawn.add(vm.run(draw).output)
            assert vm.run("dmesg | grep -c 'virtual machine fork'").output.strip() == "1"
        assert len(drawn) == 6


def test_gdb_reads_the_registers_and_the_memory_of_a_core(run, tmp_path):
    for id in reversed(tool.ids(run.store)):
        with run.load(id, "-S") as vm:
            registers = vm.hmp("info registers")
            pc = int(re.search(r"(?:PC=|pc +)(\w+)", registers)[1], 16)
            second = int(re.search(r"(?:X01=|x1/ra +)(\w+)", registers)[1], 16)
            code = vm.hmp(f"x/1wx {pc & ~3}").split()[-1]
        # RISC-V's firmware is in no page table.
        if pc >> 63:
            break
    tool.run("export", run.store, id, "--core", tmp_path / "core", "--paging")
    commands = ["info threads", "p/x $pc", "p/x $x1", f"x/1wx {pc & ~3}"]
    argv = ["gdb-multiarch", "-nx", "-batch", "-c", tmp_path / "core"]
    said = subprocess.check_output([*argv, *(f"-ex={c}" for c in commands)], text=True)
    assert f"$1 = {pc:#x}\n$2 = {second:#x}\n" in said and said.split()[-1] == code
    assert "LWP 2" in said


def refusal(arch, args, store):
    with pytest.raises(QemuDied) as died:
        virt.start(arch, [*args, *load_args(store)])
    assert died.value.status == 1
    return died.value.stderr


def test_another_architecture_is_refused_with_the_program_to_use(run, timeless):
    assert tool.query("info", run.store, 0)["machine"]["arch"] == run.arch
    (other,) = set(virt.ARCHES) - {run.arch}
    for arch, args in ("x86_64", []), (other, virt.board(other)):
        assert f"load it with qemu-system-{run.arch}" in refusal(arch, args, run.store)
    assert "load it with qemu-system-x86_64" in refusal(run.arch, virt.board(run.arch), timeless)


def test_another_cpu_or_board_is_refused_with_the_option_to_use(run):
    cases = {
        ARM: [
            ("-cpu max", "-cpu cortex-a72"),
            ("-cpu cortex-a72,pmu=off", "-cpu cortex-a72,pmu=on"),
            ("-machine highmem=off", ",highmem=true"),
            ("-machine gic-version=3", ",gic-version=2"),
        ],
        RISCV: [
            ("-cpu max", "-cpu rv64"),
            ("-cpu rv64,zicond=on", "-cpu rv64,zicond=off"),
            ("-cpu rv64,pmu-mask=0x18", "pmu-num=16"),
            ("-machine aia=aplic", ",aia=none"),
        ],
    }
    for option, advice in cases[run.arch]:
        assert advice in refusal(run.arch, [*run.args, *option.split()], run.store)


@pytest.mark.parametrize(
    ("arch", "args", "advice"),
    [
        (ARM, "-machine virt", "-cpu cortex-a72"),
        (ARM, "-machine virt-2.7 -cpu cortex-a57", "-machine virt"),
        (ARM, "-machine virt -cpu max -device uefi-vars-sysbus", "uefi-vars-sysbus"),
        (RISCV, "-machine virt,iommu-sys=on", "riscv-iommu"),
        (RISCV, "-machine virt -cpu rv32 -bios none", "-cpu rv64"),
    ],
)
def test_other_machines_take_no_checkpoints(arch, args, advice):
    with virt.start(arch, ["-S", "-nodefaults", *args.split()]) as vm:
        assert advice in vm.hmp("start-cp")


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("-- -M virt", "--arch aarch64 or --arch riscv64"),
        ("--arch riscv64 --exact --native -- -M virt", "only under TCG"),
    ],
)
def test_qemu_lab_asks_for_what_it_needs(words, advice, store):
    assert advice in lab.run("record", store, *words.split(), status=2).stderr


def test_a_group_may_have_members_of_both(tmp_path, store):
    tables = [
        f"[vm.{arch}]\narch = '{arch}'\nargs = '{' '.join(virt.board(arch))}'\n"
        for arch in virt.ARCHES
    ]
    (tmp_path / "net.toml").write_text("".join([*tables, f"[[link]]\nends = {list(virt.ARCHES)}"]))
    args = [tmp_path / "net.toml", store, "--interval", 100, "--count", 2]
    assert lab.query("group", "run", *args)["ids"] == [0, 1]
    assert lab.query("group", "load", *args)["ids"] == [2, 3]
    for arch in virt.ARCHES:
        assert tool.query("info", store, 3, "--member", arch)["machine"]["arch"] == arch
