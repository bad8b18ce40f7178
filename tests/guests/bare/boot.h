/*
 * What boot.S has for the guests
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#ifndef BARE_BOOT_H
#define BARE_BOOT_H

#include <stdint.h>

/* The top page table.  The processor reads it, so it is volatile. */
extern volatile uint64_t pml4[];

#endif
