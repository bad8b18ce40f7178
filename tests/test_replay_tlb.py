# SPDX-License-Identifier: GPL-2.0-or-later
"""An exact recording keeps its translated code, and its guest cannot tell what TCG has cached."""

import re
import struct

import pytest

from rig import lab
from rig.oracle import start, take
from rig.vm import VM
from rig.wait import wait_until

RECORD = ["-icount", "shift=2,rr=record", "-rtc", "clock=vm"]
ROUNDS, WALKS = 0x300000, 0x300004

# The first 4 MiB map to themselves.  The next 3,072 pages all show one page with a `ret`.
PAGING = f"""
    .set DIRECTORY, 0x200000; .set TABLES, 0x201000; .set SHOWN, 0x280000; .set ACCESSED, 5
    .set ROUNDS, {ROUNDS}; .set WALKS, {WALKS}

    /* Count the accessed bit of an entry, and clear it without a flush, as Linux does. */
    .macro harvest entry
    btrl $ACCESSED, \\entry; adcl $0, WALKS
    .endm

    mov $0x2f0000, %esp; movb $0xc3, SHOWN
    xor %ecx, %ecx
1:  mov %ecx, %eax; shl $12, %eax
    cmp $1024, %ecx; jb 2f; mov $SHOWN, %eax
2:  or $3, %eax; mov %eax, TABLES(, %ecx, 4)
    inc %ecx; cmp $4096, %ecx; jb 1b
    .irp i, 0, 1, 2, 3
    movl $TABLES + \\i * 4096 + 3, DIRECTORY + \\i * 4
    .endr
    mov $4, %ecx
1:  movl $0x83, DIRECTORY(, %ecx, 4) /* The rest are large pages. */
    inc %ecx; cmp $1024, %ecx; jb 1b
    mov $0x10, %eax; mov %eax, %cr4
    mov $DIRECTORY, %eax; mov %eax, %cr3
    mov %cr0, %eax; bts $31, %eax; mov %eax, %cr0
"""

AT_RANDOM = """
    .macro pick
    imul $1664525, %ebp; add $1013904223, %ebp
    mov $3072, %eax; mul %ebp; add $1024, %edx; mov %edx, %eax; shl $12, %eax
    .endm
1:  pick; call *%eax
    pick; call *%eax
    pick; mov 64(%eax), %ebx
    pick; harvest "TABLES(, %edx, 4)"
    pick; invlpg (%eax)
    incl ROUNDS
    testl $0xff, ROUNDS; jnz 1b
    pick; movb $0xc3, (%eax)  /* This drops translated code. */
    testl $0xfff, ROUNDS; jnz 1b
    mov 0x1000000, %eax; invlpg 0x1000000  /* TCG flushes everything for a large page. */
    jmp 1b
"""

# Each round touches nearly twice as many pages as a recording remembers.
SWEEPING = """
1:  mov $0x1000000, %esi
2:  mov (%esi), %eax
    harvest "TABLES + 0x100 * 4"
    harvest "TABLES + 0x300 * 4"
    add $4096, %esi; jnc 2b
    incl ROUNDS; jmp 1b
"""

# The flush comes in the middle of a page of code, whose blocks a replay has yet to chain.
CHANGING_KEYS = """
    mov %cr4, %eax; bts $22, %eax; mov %eax, %cr4
1:  xor %eax, %eax; xor %ecx, %ecx; xor %edx, %edx
    btrl $ACCESSED, TABLES + 0x100 * 4
    wrpkru; jmp 2f
2:  jmp 3f
    .balign 4096
3:  harvest "TABLES + 0x100 * 4"
    harvest "TABLES + 0x101 * 4"
    incl ROUNDS; jmp 1b
"""


def counters(vm):
    return struct.unpack("<2I", vm.read_memory(ROUNDS, 8))


def wait_rounds(vm, rounds):
    goal = counters(vm)[0] + rounds
    wait_until(lambda: counters(vm)[0] >= goal, "the guest to get on")


@pytest.mark.parametrize(
    ("code", "rounds"),
    [(AT_RANDOM, 20_000), (SWEEPING, 3), (CHANGING_KEYS, 100)],
    ids=["random", "sweeping", "keys"],
)
def test_accessed_bits_replay_whatever_is_translated(code, rounds, store, tmp_path):
    with VM([*lab.assembled(tmp_path, PAGING + code), "-cpu", "qemu64,+pku", *RECORD]) as vm:
        wait_rounds(vm, 1)
        start(vm, store)
        for _ in range(2):
            before = counters(vm)[1]
            wait_rounds(vm, rounds)
            assert counters(vm)[1] > before + 2
            take(vm)
        vm.kill()
    # With a plugin, code is translated for each address that it runs at.
    for name, more in {"bare": [], "watched": ["--plugin", "insn"]}.items():
        assert lab.simulate(store, tmp_path / name, *more)["ends"] == {"exact": 2}


@pytest.mark.parametrize(
    ("flush", "walks"),
    [
        ("", 0),
        ("invlpg 0x401000", 0),
        ("invlpg 0x400000", 1),
        ("mov %cr3, %eax; mov %eax, %cr3", 1),
    ],
)
def test_only_a_flush_makes_a_page_be_walked_again(flush, walks, tmp_path):
    code = f"""
        mov 0x400000, %eax; btrl $ACCESSED, TABLES + 0x400 * 4
        mov $0x401000, %esi
    1:  mov (%esi), %eax; add $4096, %esi; cmp $0x1000000, %esi; jb 1b
        {flush}
        mov 0x400000, %eax; harvest "TABLES + 0x400 * 4"
        incl ROUNDS; hlt
    """
    with VM([*lab.assembled(tmp_path, PAGING + code), *RECORD]) as vm:
        wait_until(lambda: counters(vm)[0], "the guest to finish")
        assert counters(vm) == (1, walks)


def test_a_checkpoint_drops_no_translated_code(store, tmp_path):
    def flushes():
        return int(re.search(r"TB flush count +(\d+)", vm.hmp("info jit"))[1])

    with VM([*lab.assembled(tmp_path, f"1: incl {ROUNDS}; jmp 1b"), *RECORD]) as vm:
        wait_rounds(vm, 1)
        before = flushes()
        start(vm, store)
        take(vm)
        assert flushes() == before
