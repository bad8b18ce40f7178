/*
 * Loading RAM while the guest already runs, through userfaultfd
 *
 * There is at most one such load at a time.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_RAM_LAZY_H
#define CP_RAM_LAZY_H

#include "cp/checkpoint/engine/load.h"
#include "ram.h"

/* lazy.c.  These need the BQL unless they say otherwise. */

/*
 * Start to fill @blocks, which must be private, anonymous and without a page.
 * Takes a reference to them and to @load's manifest, which must have a pin.
 */
bool cp_lazy_start(const CpLoad *load, GPtrArray *blocks, Error **errp);
/* Unless a page has failed already, any that does now stops the VM. */
bool cp_lazy_commit(Error **errp);
/* Or else: leave the pages that are missing as zeros. */
void cp_lazy_cancel(void);
/* Wait for any lazy load to end, since @load is about to begin. */
void cp_lazy_before_load(CpLoad *load);

/* Are pages still missing?  Any thread may call this and the next. */
bool cp_lazy_pending(void);
void cp_lazy_wait(void);
/* Has all that was read from RAM so far been right? */
bool cp_lazy_check(Error **errp);

/*
 * pager.c: a pager is the threads that bring the pages in.  They use
 * neither the BQL nor the main loop, so any thread may touch RAM at any time.
 */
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

/* Serves faults from now on.  If @sparing, it fetches little beyond them. */
CpPager *cp_pager_new(CpStore *store, CpManifest *manifest, GPtrArray *blocks,
                      bool sparing, const CpPagerOps *ops, Error **errp);
/* Fetch the pages that the guest is likely to need... */
void cp_pager_fill(CpPager *pager);
/* ...and then all the others. */
void cp_pager_want_all(CpPager *pager);
/* These pages are to be zeros from now on.  Any thread may call this. */
void cp_pager_skip(CpPager *pager, RAMBlock *rb, uint64_t page, uint64_t count);
/* Ends the work where it is. */
void cp_pager_free(CpPager *pager);

#endif
