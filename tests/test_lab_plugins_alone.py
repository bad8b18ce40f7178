# SPDX-License-Identifier: GPL-2.0-or-later
"""Our plugins in a QEMU that is started by hand, and the registers in a trace."""

import json
import stat
import struct
import subprocess
from dataclasses import replace

import pytest

from rig import lab
from rig.bare import Bare
from rig.paths import PROGRAMS, QEMU, escape
from rig.vm import VM

RECORD = struct.Struct("<Q2x2s4s48x")
SLOT = 16
FLAGS, IP = 25, 26


def plugin_args(*names):
    return [arg for name in names for arg in ("-plugin", escape(PROGRAMS / f"plugins/{name}.so"))]


def run_alone(folder, code, *plugins):
    folder.mkdir()
    guest = lab.assembled(folder, f"{code}\n{lab.POWER_OFF}")
    argv = [QEMU, "-display", "none", *guest, *plugin_args(*plugins)]
    subprocess.run(argv, cwd=folder, check=True, timeout=300, umask=0o022)
    return folder


def metrics(folder):
    files = folder.glob("*.metrics.json")
    return {name: value for file in files for name, value in json.loads(file.read_text()).items()}


def test_plugins_count_from_boot_to_power_off(tmp_path):
    def run(lines):
        code = (
            f"mov ${lines}, %ecx; mov $4 << 20, %esi; 1: mov (%esi), %eax; add $64, %esi; loop 1b"
        )
        return run_alone(tmp_path / str(lines), code, "cache", "insn", "bbv")

    few, many = run(1000), run(51_000)
    more = {name: value - metrics(few)[name] for name, value in metrics(many).items()}
    assert (more["l1d-accesses"], more["l1d-misses"], more["l2-misses"]) == (50_000,) * 3
    # The guest may get to its HLT before the power is off.
    assert more["kernel-instructions"] == pytest.approx(3 * 50_000, abs=1)
    sites = struct.iter_unpack("<3Q", (many / "bbv.counts").read_bytes())
    assert [count for address, count, _ in sites if address >> 12 == 0x100].count(51_000) == 3
    assert stat.S_IMODE((many / "bbv.counts").stat().st_mode) == 0o600


def test_plugins_count_with_a_thread_for_each_vcpu(tmp_path):
    workload = replace(lab.TIMELESS, cpus=2, rounds=20)
    args = [*workload.args("tcg,thread=multi"), *plugin_args("cache", "insn", "bbv")]
    with VM(args, wrapper=["env", "-C", str(tmp_path)]) as vm:
        writes = Bare(vm).wait_done().writes
        vm.quit()
    found = metrics(tmp_path)
    sites = struct.iter_unpack("<3Q", (tmp_path / "bbv.counts").read_bytes())
    total = found["user-instructions"] + found["kernel-instructions"]
    assert sum(count for _, count, _ in sites) == total
    assert found["user-instructions"] > found["l1d-accesses"] > writes > 0


# An instruction, what it reads, and what it writes
CASES = [
    ("div %ecx", "a c d", "a d"),
    ("idiv %ecx", "a c d", "a d"),
    ("mul %ecx", "a c", "a d"),
    ("div %cl", "a c", "a flags"),
    ("add %ecx, %eax", "a c", "a flags"),
    ("test $1, %eax", "a", "flags"),
    ("cltd", "a", "d"),
    ("cmpxchg %ecx, 0x200000", "a c", "a flags"),
    ("xadd %ecx, 0x200000", "c", "c flags"),
    ("rcl %eax", "a flags", "a flags"),
    ("nopl (%eax)", "", ""),
    ("loop .+2", "c ip", "c ip"),
]


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    """The registers that each of CASES reads and writes, by name."""
    folder = tmp_path_factory.mktemp("traced")
    known = ["mov $6, %eax", "mov $3, %ecx", "mov $0, %edx"]
    texts = [line for text, _, _ in CASES for line in (*known, text)]
    code = "".join(f".balign {SLOT}, 0x90; {text}\n" for text in texts)
    guest = lab.assembled(folder, code + lab.POWER_OFF)
    lab.run("run", "--out", folder / "out", "--exact", "--plugin", "champsim", "--", *guest)
    records = RECORD.iter_unpack(lab.trace(folder / "out/cpu0.champsim.xz"))
    slots = [r for r in records if r[0] >> 12 == 0x100 and r[0] % SLOT == 0][: len(texts)]
    names = {record[1][0]: name for record, name in zip(slots, "acd", strict=False)}
    names |= {FLAGS: "flags", IP: "ip"}
    return [
        tuple(" ".join(sorted(names[n] for n in numbers if n)) for numbers in (read, written))
        for _, written, read in slots[3::4]
    ]


@pytest.mark.parametrize("index", range(len(CASES)), ids=[case[0] for case in CASES])
def test_a_trace_has_an_instruction_s_registers(traced, index):
    assert traced[index] == CASES[index][1:]
