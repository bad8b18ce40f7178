/*
 * Finding the 4 KiB blocks whose contents differ between two checkpoints
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef TOOLS_COMPARE_H
#define TOOLS_COMPARE_H

#include "guest.h"

/* In bytes. */
typedef struct Extent {
    uint64_t offset;
    uint64_t length;
} Extent;

/*
 * An array of Extent, in order and none touching the next.  What only the
 * larger has differs.  A RAM block is a Disk without a backing image.
 */
GArray *compare_disks(const Disk *a, const Disk *b, Error **errp);

#endif
