# SPDX-License-Identifier: GPL-2.0-or-later
"""simulate --only, and the figures for each address space, in a Linux of the user's own."""

import struct
from collections import Counter

import pytest

from rig import lab, port, tool
from rig.linux import Linux, drive_args
from rig.paths import QEMU_LAB
from rig.vm import VM

pytestmark = pytest.mark.xdist_group("only")

PLUGINS = "--plugin", "insn", "--plugin", "cache", "--plugin", "bbv"
# The same busybox runs the marked program and the busy one, so they share translated code.
SCRIPT = "/bin/sha256sum /bin/busybox; /bin/usleep 20000; /bin/md5sum /bin/rig-run"
MARKED = f"qemu-cp-guest mark sh -c '{SCRIPT}'"
BUSY = "--from", "busy", "--to", "calm"


@pytest.fixture(scope="module")
def linux(tmp_path_factory):
    """With two vCPUs, and page tables of their own for user mode."""
    folder = tmp_path_factory.mktemp("linux")
    (folder / "disk.raw").write_bytes(bytes(8 << 20))
    args = [*port.linux_with_port(cpus=2), *drive_args(folder / "disk.raw", "raw")]
    args[args.index("-append") + 1] += " pti=on"
    options = "--exact", "--start-at", "alone", "--interval", "100"
    with VM(args, program=[QEMU_LAB, "record", folder / "run.cp", *options, "--"]) as vm:
        guest = Linux(vm)
        guest.wait_boot(600)
        take = "qemu-cp-guest checkpoint"
        guest.run(
            f"{take} alone; {MARKED}; {take} over; /bin/sha256sum /dev/zero & {take} busy; "
            f"{MARKED}; {take} calm; kill $!; {take} disk; "
            f"dd if=/dev/vda of=/dev/vda bs=4k count=300 iflag=direct oflag=direct; {take} end",
            300,
        )
        many = "for i in $(seq 24); do /bin/true $(printf %3700s | tr ' ' x); done"
        guest.run(f"{take} many; {many}; {take} done", 300)
        vm.quit()
    return folder / "run.cp"


@pytest.fixture(scope="module")
def everything(linux):
    return lab.simulate(linux, linux.with_name("all"), *BUSY, *PLUGINS)


def by_name(result, figure):
    sums = Counter()
    for space in result["address-spaces"]:
        sums[space["name"]] += space[figure]
    return +sums


def test_start_at_holds_periodic_checkpoints_back(linux):
    rows = tool.query("list", linux)
    assert rows[1]["label"] == "alone"
    assert sum("label" not in row for row in rows[2:-1]) > 2


def test_user_and_kernel_add_up_to_all(linux, everything, tmp_path):
    user, kernel = (
        lab.simulate(linux, tmp_path / only, *BUSY, *PLUGINS, "--only", only)
        for only in ("user", "kernel")
    )
    for result, name in (user, "user"), (kernel, "kernel"):
        assert result["instructions"] == everything["metrics"][f"{name}-instructions"] > 10**6
        assert result["instructions"] + result["left-out"] == everything["instructions"]
        assert sum(sum(v.values()) for v in lab.vectors(tmp_path / name)) == pytest.approx(
            result["instructions"], abs=len(result["intervals"])
        )
    # What is not counted still goes through the caches.
    assert +Counter(user["metrics"]) + Counter(kernel["metrics"]) == everything["metrics"]


def test_the_address_spaces_add_up_and_have_names(linux, everything):
    spaces = everything["address-spaces"]
    assert sum((Counter(space["metrics"]) for space in spaces), Counter()) == everything["metrics"]
    for space in spaces:
        assert space["user-instructions"] == space["metrics"].get("user-instructions", 0)
        assert space["name"] or not space["user-instructions"]
    assert sum(space["name"] == "sha256sum" for space in spaces) == 2
    assert by_name(everything, "user-instructions").most_common(1)[0][0] == "sha256sum"
    rows = lab.table(linux.with_name("all") / "address-spaces.csv")
    assert sum(int(row["l2-misses"]) for row in rows) == everything["metrics"]["l2-misses"]


def test_a_process_has_its_name_wherever_its_stack_begins(linux, out):
    # With strings of almost a page, every other stack has a page without memory below them.
    spaces = lab.simulate(linux, out, "--from", "many", "--to", "done")["address-spaces"]
    assert sum(space["name"] == "true" for space in spaces) == 24
    assert all(space["name"] for space in spaces if space["user-instructions"])


def test_a_marked_program_counts_the_same_beside_a_busy_one(linux, everything, tmp_path, out):
    args = *PLUGINS, "--only", "program"
    alone = lab.simulate(linux, tmp_path / "alone", "--from", "alone", "--to", "over", *args)
    beside = lab.simulate(linux, out, *BUSY, *args)
    count = beside["metrics"]["user-instructions"]
    assert count == pytest.approx(alone["metrics"]["user-instructions"], rel=0.0001)
    assert count < 0.8 * everything["metrics"]["user-instructions"]
    assert by_name(beside, "user-instructions").keys() >= {"sh", "sha256sum", "usleep", "md5sum"}
    assert (
        sum(beside["metrics"][f"{m}-instructions"] for m in ("user", "kernel"))
        == (beside["instructions"])
    )

    sliced = lab.simulate(linux, tmp_path / "sliced", *BUSY, *args, "--slice", "1234567")
    assert {each["instructions"] for each in sliced["intervals"][:-1]} == {1234567}
    assert by_name(sliced, "instructions") == by_name(beside, "instructions")
    assert sliced["metrics"] == beside["metrics"]


def test_a_trace_has_only_what_is_selected(linux, out):
    args = "--from", "disk", "--to", "end", "--plugin", "champsim", "--only", "user"
    result = lab.simulate(linux, out, *args)
    for vcpu in result["vcpus"]:
        trace = lab.trace(out / f"cpu{vcpu['index']}.champsim.xz")
        addresses = [address for (address,) in struct.iter_unpack("<Q56x", trace)]
        assert len(addresses) == vcpu["instructions"] and max(addresses, default=0) < 2**47


def test_a_job_may_end_with_disk_requests_under_way(linux, out):
    # A QEMU for each slice, which leaves its replay at the slice's end.
    whole = lab.simulate(linux, out / "whole", "--from", "disk", "--to", "end")["instructions"]
    args = "--slice", whole // 12, "--retries", 0, "--timeout", 60, "--", "-name", "each"
    result = lab.simulate(linux, out / "each", "--from", "disk", "--to", "end", *args)
    assert result["instructions"] == whole


def test_a_call_gate_changes_the_privilege_too(tmp_path, out):
    code = f"""
            lgdt pointer; ljmp $8, $1f
        1:  mov $16, %ax; mov %ax, %ds; mov %ax, %ss; mov $0x200000, %esp
            movl $0x200000, 0x300004; movl $16, 0x300008; mov $40, %ax; ltr %ax
            mov $gate, %eax; mov %ax, table + 48; shr $16, %eax; mov %ax, table + 54
            push $35; push $0x280000; push $27; push $user; mov $1000, %ecx; lret
        user: lcall $51, $0; jmp user
        gate: dec %ecx; jz 2f; lret
        2:  {lab.POWER_OFF}
        table: .quad 0, 0xcf9a000000ffff, 0xcf92000000ffff, 0xcffa000000ffff, 0xcff2000000ffff
            .quad 0x893000000067, 0xec0000080000
        pointer: .word 55; .long table
    """
    args = "--only", "user", "--plugin", "insn", "--", *lab.assembled(tmp_path, code)
    result = lab.query("run", "--out", out, *args)
    assert result["instructions"] == 1999
    assert result["metrics"] == {"user-instructions": 1999, "kernel-instructions": 0}
