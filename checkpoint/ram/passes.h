/*
 * The state of a capture of RAM, which capture.c and passes.c share
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_RAM_PASSES_H
#define CP_RAM_PASSES_H

#include "cp/checkpoint/engine/capture.h"
#include "qemu/units.h"
#include "capture.h"

/* This many pages are always worth staging. */
#define STAGE_PAGES (128 * MiB / CP_BLOCK_SIZE)
/* Room kept ready for the pause. */
#define SPARE_PAGES (8 * MiB / CP_BLOCK_SIZE)
#define BATCH_PAGES 32768

typedef struct Block {
    const CpRamBlock *ram;
    CpMap *map;
    unsigned long *todo; /* taken from the log, not yet copied */
    unsigned long *hot; /* those of @todo that wait for the pause */
    unsigned long *done; /* copied at least once */
    unsigned long *excluded; /* taken from the log, and saved as zeros */
} Block;

/* Some pages of a block, in ascending order */
typedef struct Batch {
    Block *block;
    size_t count;
    uint32_t pages[BATCH_PAGES];
    CpPageCopy copies[BATCH_PAGES];
    CpPut puts[BATCH_PAGES];
} Batch;

/* What one checkpoint of a session leaves to the next */
typedef struct RamSession {
    CpStaging *staging;
    ThreadPool *copier;
    Batch batch;
    CpHotPages *last_seen;
    uint64_t staged_last_time;
    uint32_t staged_uid; /* the checkpoint whose pages are still staged */
    int64_t staged_id;

    /* What a page costs.  The last two are 0 until they are measured. */
    int64_t copy_ns;
    int64_t pause_copy_ns;
    int64_t fault_ns;
} RamSession;

typedef struct RamCapture {
    CpCapture *cap;
    RamSession *rs;
    GPtrArray *ram;
    Block *blocks;
    CpHotPages *seen;
    uint64_t stage_limit; /* the pages that the staging area may have */
    int threads; /* that may copy at once */

    /* The bits in the blocks' bitmaps of these names */
    uint64_t todo;
    uint64_t hot;
    uint64_t excluded;

    /* Of the passes so far */
    uint64_t last_cold; /* the pages of the last; UINT64_MAX before the first */
    uint64_t streamed; /* likewise, of the last that streamed */
    double share; /* of the time in a pass that the guest may run */

    bool measured;
    bool frozen;
    bool out_of_memory;
} RamCapture;

/* Add the pages of the dirty log to @todo, or to @excluded. */
void cp_ram_take_dirty(RamCapture *rc);
/* Those stay dirty: the guest may include them again, or roll back. */
void cp_ram_give_back_excluded(RamCapture *rc);
/* Would staging @todo pass the limit, while streaming still gains? */
bool cp_ram_must_stream(RamCapture *rc);
/* Stage or stream @todo, but for the hot pages, while the guest runs. */
void coroutine_fn cp_ram_pass(RamCapture *rc);
/*
 * Stage them in this thread, and the hot ones too once @frozen.  Returns the
 * microseconds that it took, and updates the mean *@page_ns.
 */
int64_t cp_ram_stage(RamCapture *rc, int64_t *page_ns);

#endif
