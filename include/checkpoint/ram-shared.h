/*
 * Guest RAM that is a shared mapping of a file
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_RAM_SHARED_H
#define CHECKPOINT_RAM_SHARED_H

#include "cp/checkpoint/ram/ram.h"

/* A memory back end has mapped @mr, and nothing has written to it yet. */
bool cp_ram_backend_mapped(MemoryRegion *mr, Error **errp);

/* The last hole that was found.  It starts as zeros. */
typedef struct CpHole {
    const CpRamBlock *block;
    uint64_t start, end;
} CpHole;

/*
 * The page's contents, without making the host allocate it.  Any thread may
 * call this.  What is written to @hole after it was found goes unseen.
 */
const void *cp_ram_peek(const CpRamBlock *block, uint64_t page, CpHole *hole);

#endif
