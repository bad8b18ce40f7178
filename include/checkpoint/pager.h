/*
 * Threads that bring a checkpoint's pages into empty RAM
 *
 * They use neither the BQL nor the main loop, so any thread may touch that RAM
 * at any time.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_PAGER_H
#define CHECKPOINT_PAGER_H

#include "cp/checkpoint/ram/ram.h"
#include "cp/checkpoint/store/store.h"

typedef struct CpPager CpPager;

/* The pager's threads call these. */
typedef struct CpPagerOps {
    /* Once at most, and before anyone gets zeros for a page.  Takes @err. */
    void (*failed)(Error *err);
    /* RAM is ordinary memory again. */
    void (*released)(void);
    /* Freeing the pager will not have to wait. */
    void (*ended)(void);
} CpPagerOps;

/* Serves faults from now on, with the help of @fillers threads once told to. */
CpPager *cp_pager_new(CpStore *store, const CpManifest *manifest,
                      GPtrArray *blocks, int fillers, const CpPagerOps *ops,
                      Error **errp);
/* Fetch the other pages too, those first that the guest is likely to need. */
void cp_pager_fill(CpPager *pager);
/* Until this, that fetches only a guess at the working set. */
void cp_pager_want_all(CpPager *pager);
/* These pages are to be zeros from now on.  Any thread may call this. */
void cp_pager_skip(CpPager *pager, RAMBlock *rb, uint64_t page, uint64_t count);
/* Ends the work where it is. */
void cp_pager_free(CpPager *pager);

#endif
