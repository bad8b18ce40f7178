/*
 * What a store should hold, kept in plain arrays
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef TESTS_UNIT_MODEL_H
#define TESTS_UNIT_MODEL_H

#include "cp/checkpoint/store/maintenance.h"
#include "qapi/error.h"

/* version.c: one checkpoint */

enum { MAP_RAM, MAP_DISK, MAPS };
#define BLOCKS_MAX 4200

/*
 * A block is known by its seed.  CP_REF_ZERO and CP_REF_BACKING stand for
 * themselves; the seeds of a family give blocks that are nearly the same.
 */
#define FAMILY 256
#define NOISE(n) ((2 * (n) + 1) * FAMILY)
#define TEXT(n) ((2 * (n) + 2) * FAMILY)

typedef enum Fate {
    FATE_KEPT,
    FATE_UNSURE, /* it may be listed, and then it must be whole */
    FATE_GONE,
} Fate;

typedef struct Version {
    int64_t id;
    int64_t parent;
    const char *label;
    uint32_t seeds[MAPS][BLOCKS_MAX];
    uint32_t blob;

    Fate fate;
    bool announced; /* its commit succeeded */
    bool dropped; /* it will be gone after a collection */
} Version;

/* A version that is being written. */
typedef struct Draft {
    CpWriter *writer;
    CpManifest *base; /* pins what it started from */
    CpMap *maps[MAPS];
    Version version;
} Draft;

extern const char *const map_names[MAPS];
extern const uint64_t map_blocks[MAPS];

void make_block(uint32_t seed, void *block);
void assert_block(uint32_t seed, const void *block);
/* False if the store gives an error.  Wrong data ends the test. */
bool version_matches(const Version *version, CpStore *store,
                     const CpManifest *manifest, Error **errp);
bool version_loads(const Version *version, CpStore *store, Error **errp);

/* @from and its @base, which this takes, may both be NULL. */
Draft *draft_new(CpWriter *writer, const Version *from, CpManifest *base);
void draft_put(Draft *draft, int map, uint64_t block, uint32_t seed);
/* Puts @count blocks, of as many families from @seed's on. */
void draft_put_run(Draft *draft, uint64_t block, unsigned count, uint32_t seed);
void draft_fill(Draft *draft, int map, uint64_t block, uint64_t count,
                CpRef ref);
/* New blocks, duplicates, small edits and fills. */
void draft_scribble(Draft *draft, GRand *rand, unsigned changes);
/* These free @draft.  A commit fills in @result even if it fails. */
bool draft_commit(Draft *draft, Version *result, Error **errp);
CpManifest *draft_seal(Draft *draft, Version *result, CpCommit **commit);
void draft_abort(Draft *draft);

/* history.c: all of a store's checkpoints, as an array of Version */

typedef GPtrArray History;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(History, g_ptr_array_unref)

History *history_new(void);
History *history_clone(History *history);
Version *history_find(History *history, int64_t id);
/* NULL if none is sure to be there. */
Version *history_newest(History *history);

/* Starts from nothing if @from is NULL or cannot be pinned. */
Draft *history_branch(CpStore *store, CpWriter *writer, const Version *from);
/* Checks that the id is a new one. */
Version *history_commit(History *history, Draft *draft, Error **errp);
bool history_drop(History *history, CpStore *store, const int64_t *ids,
                  size_t count, Error **errp);
bool history_collect(History *history, CpStore *store, CpCollection *collection,
                     Error **errp);
/* Drops, and collects all that is unused. */
bool history_prune(History *history, CpStore *store, const int64_t *ids,
                   size_t count, Error **errp);
/* Returns @ok, which says whether all of them are sure to have been copied. */
bool history_note_copy(History *from, History *to, const int64_t *ids,
                       size_t count, bool ok);
bool history_copy(History *from, History *to, CpCopy *copy, const int64_t *ids,
                  size_t count, Error **errp);

/* The store lists what it must, all that it lists is whole, and it verifies. */
void history_check(History *history, CpStore *store);
/* After a power cut: what is listed now must stay, and the rest stay away. */
void history_settle(History *history, CpStore *store);

/* Returns the number of checkpoints. */
uint64_t assert_verifies(CpStore *store);
/* Frees *@errp, which must match the glob @pattern. */
void assert_error(Error **errp, const char *pattern);

#endif
