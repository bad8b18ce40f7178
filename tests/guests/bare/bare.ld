/* SPDX-License-Identifier: GPL-2.0-or-later */
ENTRY(start)

SECTIONS {
    . = 1M;
    .text : { *(.multiboot) *(.text*) *(.rodata*) }
    /* TCG is slow to write to a page that holds code. */
    .data ALIGN(4K) : { *(.data*) }
    .bss : { *(.bss*) }
    /DISCARD/ : { *(.note*) }
}
