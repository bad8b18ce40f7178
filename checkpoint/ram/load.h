/*
 * What the files that load RAM share
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_RAM_LOAD_H
#define CP_RAM_LOAD_H

#include "cp/checkpoint/engine/load.h"
#include "cp/target/target.h"
#include "qemu/thread.h"
#include "handover.h"
#include "ram.h"

#define MAX_THREADS 16
/* This many pages are read at once, and still stay in the cache. */
#define BATCH_PAGES 64

/* What cp_ram_write_blocks() does to a block */
typedef enum Method {
    METHOD_NONE,
    METHOD_COMPARE_ALL, /* write the pages that differ */
    METHOD_COMPARE_WANTED, /* the same, among those that are set in @wanted */
    METHOD_REPAIR, /* among @overwritten, and without saving the old ones */
    METHOD_FILL, /* it is empty, so decode straight into it */
    METHOD_TEMPLATE, /* leave it alone, and decode into the template */
} Method;

typedef struct Block {
    CpRamBlock *ram;
    CpMapRoot root;
    uint64_t old_size; /* unaligned, as the device set it */
    Method method;
    uint64_t next_unit; /* atomic */

    /* Sets of pages, or NULL */
    unsigned long *wanted;
    unsigned long *overwritten; /* by a reset */
    unsigned long *persistent; /* the guest wants them left as they are */
    unsigned long *changed; /* by this load, if a rollback wants to know */

    void *aside; /* where the load has moved its old pages, or NULL */
    unsigned long *moved; /* the strides that are there; others were empty */
    bool shared; /* the template has it, if there is one */
    uint64_t template_offset;
} Block;

typedef struct RamLoad RamLoad;
typedef struct RamStrategy RamStrategy;

/* One of the threads that write pages */
typedef struct Loader {
    RamLoad *rl;
    QemuThread thread;
    struct UndoSlab *undo; /* what it has overwritten, the latest first */
    CpHole hole;
    Error *err;
} Loader;

/* KVM's copies of the guest's page tables */
typedef struct Shadows {
    CpShadows kind;
    bool outdated; /* atomic */
    bool dropping; /* @thread has been started */
    QemuThread thread;
    Error *err;
} Shadows;

struct RamLoad {
    CpLoad *load;
    const RamStrategy *strategy;
    GPtrArray *ram;
    Block *blocks;
    uint64_t wanted; /* pages, in all blocks */
    Loader loaders[MAX_THREADS];
    int threads;
    Shadows shadows;
    bool failed; /* atomic */
    bool applied;
    CpManifest *ram_base; /* a reference to the load's */

    /* The template that is to be mapped, if there is a @handover */
    CpHandover *handover;
    char *template_name;
    uint64_t template_size;
    int template_fd;
};

#define FOR_EACH_BLOCK(b, rl) \
    for (Block *b = (rl)->blocks; b < (rl)->blocks + (rl)->ram->len; b++)

/* What the kinds of load differ in.  repair and revert are optional. */
struct RamStrategy {
    /* Set the block's method.  Its dirty pages are wanted already. */
    bool (*plan)(RamLoad *rl, Block *block, Error **errp);
    bool (*write)(RamLoad *rl, Error **errp);
    /* After a reset.  It may change methods, which are all METHOD_REPAIR. */
    void (*repair)(RamLoad *rl);
    void (*revert)(RamLoad *rl);
    /* The dirty log works as usual again. */
    void (*end)(RamLoad *rl, bool loaded);
};

extern const RamStrategy cp_ram_full, cp_ram_fresh, cp_ram_rollback,
                         cp_ram_onward, cp_ram_shared;

/* Is this memory ours alone, and does nothing count on its staying mapped? */
bool cp_ram_can_move(const CpRamBlock *ram);

/* Carry out each block's method, on all cores. */
bool cp_ram_write_blocks(RamLoad *rl, Error **errp);
/* Make the page equal @data, or zeros if that is NULL.  Sets @loader's err. */
bool cp_ram_write_page(Loader *loader, Block *block, uint64_t page,
                       const void *data);
/* Put the pages that were overwritten back, or else forget them. */
void cp_ram_settle_old_pages(RamLoad *rl, bool put_back);

/* aside.c */

/* The block's mappings begin and end only at multiples of this. */
size_t cp_ram_stride(const Block *block);
/* Let the host merge its equal pages, if the user does. */
void cp_ram_allow_merging(const Block *block);
/* Leave the block without pages of its own, or as it was if this fails. */
bool cp_aside_make(Block *block, Error **errp);
/* The block must have no pages of its own, and no template that is new. */
void cp_aside_put_back(Block *block);
/* Forget the old pages, if any. */
void cp_aside_drop(Block *block);

/* load-shared.c */

/* Steps of each load.  If it is to map a template, they choose the strategy. */
void cp_ram_shared_begin(CpLoad *load);
bool cp_ram_shared_check(RamLoad *rl, Error **errp);
/* Does RAM lie on any template?  On that of @load's checkpoint? */
bool cp_ram_on_template(void);
bool cp_ram_is_shared(const CpLoad *load);

/* template.c */

/*
 * Get or make the template of the shared blocks.  If there is none, @refusal is
 * set if the load can do without, and @errp if the checkpoint cannot be read.
 */
void cp_template_get(RamLoad *rl, Error **refusal, Error **errp);
/* METHOD_TEMPLATE, up to page @end.  @buf has room for a batch. */
bool cp_template_fill(Loader *loader, Block *block, CpMap *map, uint64_t page,
                      uint64_t end, uint8_t *buf);

/* forecast.c */

typedef struct CpForecast CpForecast;

/* For the template that @rl has mapped.  NULL if it would not pay, or fails. */
CpForecast *cp_forecast_new(RamLoad *rl);
/* Copy no more pages, but go on sharing what is known.  Takes NULL. */
void cp_forecast_stop(CpForecast *forecast);
void cp_forecast_free(CpForecast *forecast);

/* The steps of dropping shadow page tables, in order */

/* Before the dirty log's sync, when that has only what QEMU has written. */
void cp_ram_shadows_survey(RamLoad *rl);
/* No memory slot may change from here to the end. */
void cp_ram_shadows_begin(RamLoad *rl);
/* These words are about to be overwritten.  For any thread. */
void cp_ram_shadows_watch(RamLoad *rl, const void *before, const void *after,
                          size_t size);
/* True if RAM has been @written, and no outdated table is left. */
bool cp_ram_shadows_end(RamLoad *rl, bool written, Error **errp);

#endif
