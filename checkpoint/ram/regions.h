/*
 * Memory that the guest has excluded from checkpoints, or wants left alone
 *
 * Everything here needs the BQL.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_RAM_REGIONS_H
#define CP_RAM_REGIONS_H

#include "ram.h"

/* For the port.  Values and results are those of its registers. */

typedef struct CpRegions CpRegions;
extern const VMStateDescription vmstate_cp_regions;

CpRegions *cp_regions_init(void);
void cp_regions_reset(void);
void cp_regions_begin(uint64_t key);
void cp_regions_add_pages(uint64_t value);
void cp_regions_add_bytes(uint64_t value);
int cp_regions_finish(bool persistent);
void cp_regions_drop(uint64_t key);

/* For captures and loads */

/* Move the excluded pages of @from to @to; returns how many. */
uint64_t cp_regions_move_excluded(const CpRamBlock *block, unsigned long *from,
                                  unsigned long *to);
/* What tells the persistent regions from any others. */
uint64List *cp_regions_describe(void);
/* The block's pages in those of @described that still exist, or NULL. */
unsigned long *cp_regions_persistent(const uint64List *described,
                                     const CpRamBlock *block);

/* The bytes at one end of a region, which are less than a page */
typedef struct CpFragment {
    hwaddr address;
    size_t size;
    void *data; /* what a load is to put there; NULL for zeros */
} CpFragment;

/* Append those of the regions of @described, or if NULL of the excluded. */
void cp_regions_fragments(const uint64List *described, GArray *fragments);

#endif
