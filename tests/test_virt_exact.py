# SPDX-License-Identifier: GPL-2.0-or-later
"""Arm and RISC-V: exact recordings, their simulation and their replay, and qemu-lab measure."""

import filecmp
import re
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest

from qemu_lab.arch import ARM, RISCV
from rig import exact, lab, tool, virt
from rig.linux import Linux, drive_args
from rig.paths import QEMU_LAB
from rig.travel import Replay
from rig.vm import VM

pytestmark = virt.needed

UNITS = 3
PLUGINS = ["--plugin", "insn", "--plugin", "cache", "--plugin", "bbv"]
# Between them, these and the defaults of test_virt.py have most of what the machines offer.
BOARDS = {
    ARM: ("virt,gic-version=3,virtualization=on,secure=on", "max,pauth-impdef=on"),
    RISCV: ("virt,aia=aplic-imsic", "max"),
}
TURNS = 5_000_000
# Two instructions in each turn, in a child too.
LOOPS = {ARM: "1: subs %0, %0, 1; b.ne 1b", RISCV: "1: addi %0, %0, -1; bnez %0, 1b"}
PROGRAM = r"""
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>
int main(int argc, char **argv)
{
    long turns = TURNS;
    pid_t child;

    closefrom(3);
    child = fork();
    __asm__ volatile(LOOP : "+r"(turns) :: "cc");
    if (child) {
        wait(NULL);
        puts(argv[1]);
    }
    return 0;
}
"""
# It runs 64 KiB of code a hundred times, from pages that it cannot read.
UNREADABLE = r"""
#include <sys/mman.h>
__asm__(".balign 4096; code: .rept 16384; .long NOP; .endr; ret; .balign 4096; end:");
void code(void), end(void);
int main(void)
{
    int failed = mprotect(code, (char *)end - (char *)code, PROT_EXEC);

    for (int i = 0; i < 100; i++) {
        code();
    }
    return failed;
}
"""
NOPS = {ARM: "0xd503201f", RISCV: "0x13"}

each_arch = [pytest.param(a, marks=pytest.mark.xdist_group(f"exact-{a}")) for a in virt.ARCHES]


@dataclass
class Recorded:
    arch: str
    store: Path
    longest: int  # the most instructions that the guest counted for a round of oddities


@pytest.fixture(scope="module", params=each_arch)
def recorded(request, tmp_path_factory):
    """Two vCPUs boot, do the job and the oddities between labels, and begin to boot again."""
    arch, folder = request.param, tmp_path_factory.mktemp("exact")
    store = folder / "run.cp"
    args = virt.linux_args(arch, *BOARDS[arch], cpus=2)
    args += ["-device", "vmgenid"]
    args += drive_args(virt.create_disk(folder / "disk.qcow2"))
    program = [QEMU_LAB, "record", store, "--arch", arch, "--exact", "--interval", "500", "--"]
    with VM(args, program=program) as vm:
        guest = Linux(vm)
        guest.wait_boot()
        guest.run("qemu-cp-guest checkpoint begin")
        virt.start_job(guest, UNITS, "qemu-cp-guest mark")
        assert guest.job_checksum() == virt.checksum(UNITS)
        guest.run("qemu-cp-guest checkpoint end; pidof qemucp-keeper && exit 1; umount /disk")
        vm.qmp("set-cp", interval=10)
        guest.run("qemu-cp-guest checkpoint odd")
        longest = int(guest.run("oddities"))
        guest.run("qemu-cp-guest checkpoint even")
        vm.qmp("set-cp", interval=500)
        vm.console.send("reboot -f\n")
        vm.wait_event("RESET")
        vm.qmp("take-cp")
        vm.quit()
    return Recorded(arch, store, longest)


def test_every_interval_replays_exactly(recorded, out):
    result = exact.replay(recorded.store, out, "--plugin", "insn")
    exact.assert_exact(recorded.store, result, [])
    # -icount charges for whole blocks, and the plugin counts each instruction as it runs.
    for interval in result["intervals"]:
        assert interval["instructions"] == sum(interval["metrics"].values())
    assert all(vcpu["instructions"] > 10**6 for vcpu in result["vcpus"])


def test_the_counts_in_parallel_are_the_serial_ones(recorded, tmp_path, out):
    # The two runs need not choose the same warm-up, so both begin with empty caches.
    options = [*PLUGINS, "--only", "program", "--warmup", 0]
    parallel = lab.simulate(recorded.store, out, *options, "--from", "begin", "--to", "end")
    whole = tmp_path / "serial"
    serial = lab.simulate(recorded.store, whole, *options, "--checkpoints", "begin,end")
    assert len(parallel["intervals"]) > 2 and list(parallel["ends"]) == ["exact"]
    for one, other in zip([serial, *serial["vcpus"]], [parallel, *parallel["vcpus"]], strict=True):
        assert (one["instructions"], one["metrics"]) == (other["instructions"], other["metrics"])
    assert filecmp.cmp(whole / "blocks.csv", out / "blocks.csv", shallow=False)

    metrics = parallel["metrics"]
    assert metrics["user-instructions"] == parallel["user-instructions"]
    assert metrics["kernel-instructions"] == parallel["kernel-instructions"] > 0
    assert 0 < metrics["l1d-misses"] < metrics["l1d-accesses"] < parallel["instructions"]
    names = {s["name"] for s in parallel["address-spaces"] if s["user-instructions"]}
    assert {"job", "numbers"} <= names and "rig-run" not in names


def test_odd_instructions_replay_and_count_alike_under_a_plugin(recorded, tmp_path, out):
    assert 1000 < recorded.longest < 10**7
    options = ["--plugin", "cache", "--warmup", 0]
    parallel = lab.simulate(recorded.store, out, *options, "--from", "odd", "--to", "even")
    serial = lab.simulate(
        recorded.store, tmp_path / "serial", *options, "--checkpoints", "odd,even"
    )
    assert len(parallel["intervals"]) > 2 and list(parallel["ends"]) == ["exact"]
    assert parallel["metrics"]["l1d-accesses"] == serial["metrics"]["l1d-accesses"]


def test_the_guest_goes_on_live_from_an_exact_recording(recorded):
    with VM([], program=[QEMU_LAB, "open", recorded.store, "begin", "--"]) as vm:
        guest = Linux(vm)
        virt.start_job(guest, 1)
        assert guest.job_checksum() == virt.checksum(1)


def test_gdb_goes_forwards_and_backwards(recorded):
    show = ["p/x $pc", "p/x $sp"]
    with Replay(recorded.store, "begin") as vm:
        id = vm.where()[0] + 2
        vm.seek(id, 100_000)
        steps = [*show, "stepi 50", *show, "reverse-stepi 50", *show]
        # For Linux on RISC-V, gdb would pass over a trap's whole handler in one step.
        said = vm.gdb("set osabi none", *steps, arch=recorded.arch)
        assert vm.where()[0] == id
    before, later, again = re.findall(r"\$\d+ = (\w+)\n\$\d+ = (\w+)", said)
    assert before == again != later


@pytest.mark.parametrize("arch", each_arch)
def test_measure_counts_a_cross_compiled_program(arch, tmp_path, out):
    defines = [f"-DTURNS={TURNS}", f'-DLOOP="{LOOPS[arch]}"', "-D_GNU_SOURCE"]
    cc = [f"{arch}-linux-gnu-gcc", "-O1", *defines, "-xc", "-", "-o"]
    subprocess.run([*cc, tmp_path / "static", "-static"], input=PROGRAM, text=True, check=True)
    done = lab.run("measure", "--out", out, *PLUGINS, "--", tmp_path / "static", "hello")
    assert done.stdout.startswith("hello\n") and "still running" not in done.stderr
    result = lab.result(out)
    # A static program's start takes up to 130,000 instructions, with Debian 13's compiler.
    assert 0 < result["metrics"]["user-instructions"] - 4 * TURNS < 200_000
    assert 0 < result["kernel-instructions"] < TURNS
    totals = sum(map(Counter, lab.vectors(out)), Counter())
    ((hottest, count),) = totals.most_common(1)
    assert count == pytest.approx(4 * TURNS, abs=10)
    (block,) = [row for row in lab.table(out / "blocks.csv") if int(row["id"]) == hottest]
    code = subprocess.check_output(
        [f"{arch}-linux-gnu-objdump", "-d", tmp_path / "static"], text=True
    )
    assert re.search(rf" {block['last'].removeprefix('0x')}:.*\tb\.?ne", code)
    assert tool.query("info", out / "run.cp", 0)["machine"]["arch"] == arch

    subprocess.run([*cc, tmp_path / "dynamic"], input=PROGRAM, text=True, check=True)
    refused = lab.run("measure", "--out", tmp_path / "no", "--", tmp_path / "dynamic", status=1)
    assert "-static" in refused.stderr


@pytest.mark.parametrize("arch", each_arch)
def test_code_that_cannot_be_read_misses_in_the_cache(arch, tmp_path, out):
    cc = [f"{arch}-linux-gnu-gcc", "-static", "-xc", "-", "-o", tmp_path / "program"]
    subprocess.run(cc, input=UNREADABLE.replace("NOP", NOPS[arch]), text=True, check=True)
    lab.run("measure", "--out", out, "--plugin", "cache", "--", tmp_path / "program")
    assert lab.result(out)["metrics"]["l1i-misses"] == pytest.approx(100 * 1024, rel=0.1)
