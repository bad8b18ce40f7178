/*
 * Giving pages to empty memory through userfaultfd
 *
 * Each way of giving a page wakes whoever waits for it, and none replaces a
 * page that is there.  Any thread may call these.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_RAM_USERFAULT_H
#define CP_RAM_USERFAULT_H

#include "ram.h"

/* Returns a descriptor that reports the missing pages of @blocks, or -1. */
int cp_uffd_open(GPtrArray *blocks, Error **errp);
/* Report no more of @ram, and wake all who wait for a page of it. */
void cp_uffd_release(int uffd, const CpRamBlock *ram);
/* Leaves out the pages that are there already. */
bool cp_uffd_copy(int uffd, void *to, const void *from, size_t pages,
                  Error **errp);
/* May stop early, but always wakes those who wait for the first page. */
bool cp_uffd_zero(int uffd, void *to, size_t pages, Error **errp);

/*
 * A copy makes small pages, which are slow to allocate and slow for the guest.
 * Since Linux 6.8, a unit can instead be prepared in a spare huge page, which
 * is then moved into place.
 */
typedef struct CpSpare {
    uint8_t *page; /* it starts as NULL */
} CpSpare;

/* Would a spare page be as good as one that @ram has allocated itself? */
bool cp_spare_suits(const CpRamBlock *ram);
/* Make @spare a unit of zeros.  Fails if the host has no huge page for it. */
bool cp_spare_prepare(CpSpare *spare);
/* If this fails, it may still have moved some of the unit. */
bool cp_spare_move(CpSpare *spare, int uffd, void *to);
/* Must follow a cp_spare_prepare() whose page has not been moved. */
void cp_spare_release(CpSpare *spare);

/* Join the small pages of a unit into a huge one, if the host can. */
void cp_unit_collapse(void *unit);

#endif
