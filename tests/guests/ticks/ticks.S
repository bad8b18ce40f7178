/*
 * A guest that sleeps between timer ticks, with the same registers each time
 *
 * At each tick it does a sum and counts in memory; at the last it powers off.
 * The build gives their number as TICKS.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#define MULTIBOOT_MAGIC 0x1badb002
#define SUM_STEPS       100
#define PIT_DIVISOR     11932           /* 100 Hz */
#define VECTOR          0x20
#define CS32            0x08
#define APIC_SPURIOUS   0xfee000f0
#define APIC_ENABLE     0x1ff
#define APIC_LINT0      0xfee00350
#define APIC_EXTERNAL   0x700

        .macro outbyte port, value
        mov $\value, %al
        out %al, $\port
        .endm

        .text
        .code32
        .long MULTIBOOT_MAGIC, 0, -MULTIBOOT_MAGIC
        .globl start
start:
        lgdt gdt_pointer
        ljmp $CS32, $1f
1:      mov $stack_top, %esp
        mov $tick, %eax
        mov %ax, gate
        shr $16, %eax
        mov %ax, gate + 6
        lidt idt_pointer
        movl $APIC_ENABLE, APIC_SPURIOUS
        movl $APIC_EXTERNAL, APIC_LINT0
        outbyte 0x20, 0x11
        outbyte 0x21, VECTOR
        outbyte 0x21, 0x04
        outbyte 0x21, 0x03              /* automatic end of interrupt */
        outbyte 0x21, 0xfe
        outbyte 0x43, 0x34
        outbyte 0x40, (PIT_DIVISOR & 0xff)
        outbyte 0x40, (PIT_DIVISOR >> 8)
        jmp *sleep_pointer              /* a branch that names no register */
sleep:
        xor %eax, %eax
        sti
        hlt
/* It never returns, so that the stack stays as it is. */
tick:
        mov $stack_top, %esp
        mov $SUM_STEPS, %ecx
2:      add %ecx, sum
        loop 2b
        incl ticks
        cmpl $TICKS, ticks
        jb sleep
        mov $0x604, %dx
        mov $0x2000, %ax
        out %ax, %dx
3:      hlt
        jmp 3b

        .balign 8
gdt:
        .quad 0
        .quad 0x00cf9b000000ffff
gdt_pointer:
        .word 15
        .long gdt
idt_pointer:
        .word (VECTOR + 1) * 8 - 1
        .long gate - VECTOR * 8
gate:
        .word 0, CS32, 0x8e00, 0
sleep_pointer:
        .long sleep

        .balign 4096
ticks:  .long 0
sum:    .long 0
        .skip 64
stack_top:

        .section .note.GNU-stack, "", @progbits
