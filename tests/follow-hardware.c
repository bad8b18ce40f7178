/*
 * Preloaded into QEMU, this calls cp_tcg_follow_hardware(true) before main().
 * OFFSET is that function's in the program.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include <stdbool.h>
#include <sys/auxv.h>

static void __attribute__((constructor)) follow(void)
{
    unsigned long base = getauxval(AT_PHDR) & -getauxval(AT_PAGESZ);

    ((void (*)(bool))(base + OFFSET))(true);
}
