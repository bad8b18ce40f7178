# SPDX-License-Identifier: GPL-2.0-or-later
"""icount charges for a whole block as it begins, so a trap must not leave part of one undone."""

from contextlib import closing

import pytest

from rig import lab
from test_lab_exact import recorded

TURNS = 100
# Not on the page of the loop: beside a breakpoint, each block has one instruction.
BEGIN, END = 0x100100, 0x102000


@pytest.mark.parametrize("trap", ["into", "vmmcall", "int3", "int $5", "ud2", "rdpmc"])
def test_nothing_after_a_trap_is_counted(trap, tmp_path, store, out):
    code = f"""
        mov $0xc0000080, %ecx; rdmsr; or $0x1000, %eax; wrmsr  # allows vmmcall
        lidt pointer; mov $0x8000, %esp; mov ${TURNS}, %esi; jmp 1f; .org 0x100
    1:  jmp 2f; .org 0x1000
    2:  mov $0x7f, %al; inc %al; {trap}; nop; nop; nop; hlt
        .org 0x1100
    handler: dec %esi; jnz 2b; jmp 3f
        .org 0x2000
    3:  jmp 3b
    pointer: .word 7 * 8 - 1; .long table
    table: .rept 7; .word 0x1100, 8, 0x8e00, 0x10; .endr
    """
    args = [*lab.assembled(tmp_path, code), "-S"]
    with recorded(store, args, 0) as vm, closing(vm.debugger()) as gdb:
        for address in BEGIN, END:
            lab.run_until(vm, gdb, address)
            vm.qmp("take-cp")
    result = lab.simulate(store, out, "--plugin", "insn", "--from", 1, "--to", 2)
    assert result["ends"] == {"exact": 1}
    assert result["instructions"] == sum(result["metrics"].values()) == 5 * TURNS + 2
