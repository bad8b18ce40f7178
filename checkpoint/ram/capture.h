/*
 * The tools of RAM's capture.  Each object is for one thread at a time.
 *
 * Pages are numbered among all RAM.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_RAM_CAPTURE_H
#define CP_RAM_CAPTURE_H

#include "block/thread-pool.h"
#include "ram.h"

/*
 * The staging area has the copies of pages that wait for the writer.  A page
 * that is copied again replaces its earlier copy, so the area grows with the
 * dirty set, not with the number of passes.
 */
typedef struct CpStaging CpStaging;

CpStaging *cp_staging_new(void);
void cp_staging_free(CpStaging *staging);
size_t cp_staging_count(CpStaging *staging);
/* How many more pages fit without allocating or faulting. */
size_t cp_staging_room(CpStaging *staging);
/* Make that at least @pages, if memory allows. */
bool cp_staging_reserve(CpStaging *staging, size_t pages);
/* Page numbers must be below this. */
void cp_staging_set_limit(CpStaging *staging, uint64_t pages);
/* Where to copy @page to, or NULL if out of memory. */
void *cp_staging_place(CpStaging *staging, uint64_t page);
/* The copy of @page, or NULL. */
const void *cp_staging_get(CpStaging *staging, uint64_t page);
/* Empty the area, and leave room for no more than @pages. */
void cp_staging_clear(CpStaging *staging, size_t pages);

/* Up to this many pages stay staged after a capture, for a rollback to it. */
#define CP_FEW_PAGES 4096
/* The page as @manifest has it, if that is still staged; or else NULL. */
const void *cp_ram_staged_copy(const CpManifest *manifest, uint64_t page);

typedef struct CpPageCopy {
    void *to;
    const void *from;
} CpPageCopy;

/* The threads that help to copy, or NULL if there can be none. */
ThreadPool *cp_copier_new(void);
/* Copy many scattered pages in up to @threads threads, the caller's included */
void cp_copier_run(ThreadPool *pool, const CpPageCopy *copies, size_t count,
                   int threads);

/*
 * What one checkpoint saw of the pages, from which the next chooses those to
 * leave unprotected.  A protected page costs the guest a fault when it is next
 * written.  An unprotected, or hot, one has to be copied in every pause.
 */
typedef struct CpHotPages {
    uint64_t limit; /* the bits in each of these sets of pages */
    unsigned long *changed;
    unsigned long *unprotected;
    /* Those changed in the last @age checkpoints, and in a few before them */
    unsigned long *lately;
    unsigned long *earlier;
    unsigned age;
} CpHotPages;

/* Copying the hot pages may take this much of the time for a freeze. */
#define CP_HOT_SHARE_PERCENT 75

typedef struct CpHotCosts {
    int64_t copy_ns; /* of a page, in the pause */
    int64_t fault_ns; /* of a page, shared out among the vCPUs */
    int64_t interval_us; /* 0 if there is none */
    int64_t short_us; /* the time for a freeze */
    int64_t long_us; /* the same, if that saves the guest much */
    uint64_t most; /* the pages that there is room for */
} CpHotCosts;

CpHotPages *cp_hot_new(uint64_t limit);
void cp_hot_free(CpHotPages *seen);

/* From here on, @last is of the checkpoint before, or NULL. */

/* @seen is complete: let it take over what @last remembers. */
void cp_hot_follow(CpHotPages *seen, CpHotPages *last);
/*
 * A guest that spends its time in faults gets to other pages in each interval,
 * so none would ever be hot.  If @dirty pages show that, count the changes of
 * several checkpoints as those of the last.
 */
void cp_hot_look_back(CpHotPages *last, uint64_t dirty,
                      const CpHotCosts *costs);
/* Does the dirty log show @page, whether it was written or not? */
bool cp_hot_unprotected(const CpHotPages *last, uint64_t page);
/*
 * Count up to @most of the block's @dirty pages that will likely be written
 * again, and set them in @hot unless that is NULL.
 */
uint64_t cp_hot_predict(const CpHotPages *last, const CpRamBlock *block,
                        const unsigned long *dirty, uint64_t most,
                        unsigned long *hot);
/* How many of @predicted pages to make hot */
uint64_t cp_hot_allowance(uint64_t predicted, const CpHotCosts *costs);

#endif
