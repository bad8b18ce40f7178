/*
 * What ram-load.c and ram-loader.c share
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_RAM_LOAD_H
#define CHECKPOINT_RAM_LOAD_H

#include "cp/checkpoint/engine/load.h"
#include "cp/target/target.h"
#include "qemu/thread.h"
#include "ram.h"

#define MAX_THREADS 16
/* Threads take a huge page at a time, and read it in parts that stay cached. */
#define UNIT_PAGES 512
#define PART_PAGES 64

typedef struct Block {
    CpRamBlock *ram;
    CpMapRoot root;
    uint64_t old_size; /* unaligned, as the device set it */
    uint64_t next_unit; /* atomic */
    unsigned long *wanted; /* the pages to load; NULL for all */
    unsigned long *overwritten; /* by a reset; NULL until then */
    unsigned long *spared; /* persistent; may be NULL */
    unsigned long *hot; /* a rollback has changed them; may be NULL */
    void *aside; /* where its pages have been moved, or NULL */
    bool skipped; /* by the threads, this time */
} Block;

typedef struct OldPage {
    void *host;
    void *data; /* NULL for zeros */
} OldPage;

typedef struct RamLoad RamLoad;

typedef struct Loader {
    RamLoad *rl;
    QemuThread thread;
    GArray *old_pages;
    uint64_t kept; /* those of them that have data */
    CpHole hole;
    Error *err;
} Loader;

struct RamLoad {
    CpLoad *load;
    GPtrArray *ram;
    Block *blocks;
    Loader loaders[MAX_THREADS];
    int threads;
    CpShadows shadows;
    bool shadows_outdated; /* atomic */
    bool failed; /* atomic */
    bool applied;
    bool refilled; /* the blocks that were moved aside */
    bool lazy;
    bool log_was_active;
};

bool cp_ram_load_blocks(RamLoad *rl, Error **errp);
/* For the checkpoint last taken or loaded, whose pages are likely at hand. */
bool cp_ram_load_few(RamLoad *rl, Error **errp);

#endif
