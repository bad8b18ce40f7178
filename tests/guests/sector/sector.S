/*
 * A boot sector that counts TICKS ticks of the BIOS's timer, and powers off
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

        .code16
        .globl start
start:
        mov $TICKS, %cx
1:      sti
        hlt
        incw %cs:0x8000
        loop 1b
        mov $0x604, %dx
        mov $0x2000, %ax
        out %ax, %dx
2:      hlt
        jmp 2b

        .org 510
        .word 0xaa55
