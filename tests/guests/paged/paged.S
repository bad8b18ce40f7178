/*
 * Turn on one of x86's paging modes, and halt.
 *
 * The first MiBs stay where they are.  From HIGH on, two small pages show the
 * markers in reverse order, and a large page at LARGE shows all from 0 again.
 * LEVELS is 2, 3 (PAE) or 5.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#define MULTIBOOT_MAGIC 0x1badb002
#define HIGH            0xc0000000
#define LARGE           0xc0400000

#define CR0_PG          0x80000000
#define MSR_EFER        0xc0000080
#define EFER_LME        0x100
#define PRESENT         0x01
#define PRESENT_LARGE   0x81

#if LEVELS == 2
#define CR4             0x10            /* PSE */
#define ENTRY           4
#define LARGE_SHIFT     22
#elif LEVELS == 3
#define CR4             0x20            /* PAE */
#else
#define CR4             0x1020          /* LA57, PAE */
#endif
#ifndef ENTRY
#define ENTRY           8
#define LARGE_SHIFT     21
#endif

#define SET(table, index, value) movl $(value), table + ENTRY * (index)

        .text
        .code32
        .long MULTIBOOT_MAGIC, 0, -MULTIBOOT_MAGIC
        .globl start
start:
        SET(small, 0, second + PRESENT)
        SET(small, 1, first + PRESENT)
        SET(directories, 0, PRESENT_LARGE)
        SET(directories, HIGH >> LARGE_SHIFT, small + PRESENT)
        SET(directories, LARGE >> LARGE_SHIFT, PRESENT_LARGE)
        mov $directories, %eax
#if LEVELS >= 3
        SET(level3, 0, directories + PRESENT)
        SET(level3, 3, directories + 3 * 4096 + PRESENT)
        mov $level3, %eax
#endif
#if LEVELS == 5
        SET(level4, 0, level3 + PRESENT)
        SET(level5, 0, level4 + PRESENT)
        mov $MSR_EFER, %ecx
        mov $EFER_LME, %eax
        xor %edx, %edx
        wrmsr
        mov $level5, %eax
#endif
        mov %eax, %cr3
        mov $CR4, %eax
        mov %eax, %cr4
        mov %cr0, %eax
        or $CR0_PG, %eax
        mov %eax, %cr0
        mov $0x600df00d, %esi
1:      hlt
        jmp 1b

        .data
        .balign 4096
first:  .fill 1024, 4, 0x11111111
second: .fill 1024, 4, 0x22222222

        .bss
        .balign 4096
small:          .skip 4096
directories:    .skip 4 * 4096
level3:         .skip 4096
level4:         .skip 4096
level5:         .skip 4096
