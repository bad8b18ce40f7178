/*
 * Work on a store as a whole: listing, verifying, pruning, copying
 *
 * Any thread may call these, beside readers and writers in any process.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_STORE_MAINTENANCE_H
#define CP_STORE_MAINTENANCE_H

#include "store.h"

/* Called often with the progress of the step @what.  May be NULL. */
typedef void CpProgressFunc(const char *what, uint64_t done, uint64_t total);

/* Listing */

typedef struct CpListed {
    int64_t id;
    bool damaged; /* its slot in the catalog is damaged; only @id is known */
    bool labelled; /* it has a label, which has not moved to a newer one */
    int64_t ancestor; /* the nearest that is not pruned, or CP_NO_ID */

    /* Private */
    uint32_t uid;
    bool standalone;
    CpRef manifest;
    uint64_t stored_bytes;
    uint64_t write_us;
} CpListed;

/* An array of CpListed, by id. */
GArray *cp_store_list(CpStore *store, Error **errp);
/* Of those, @id and its ancestors, newest first.  @id may be dropped. */
GArray *cp_store_list_ancestry(CpStore *store, int64_t id, Error **errp);
/* NULL if @list has no such checkpoint. */
CpListed *cp_listed_find(GArray *list, int64_t id);
/* Cheaper than cp_store_get(), and without a pin. */
CpManifest *cp_store_get_listed(CpStore *store, const CpListed *listed,
                                Error **errp);
/* For a listed one that fails to read: has a prune taken it since? */
bool cp_store_was_pruned(CpStore *store, int64_t id);
/* As cp_store_get_listed(), but then it gives NULL without an error. */
CpManifest *cp_store_get_unless_pruned(CpStore *store, const CpListed *listed,
                                       Error **errp);

/* What a folder's files take on disk, overlays included.  Fails for a URL. */
int64_t cp_store_disk_usage(CpStore *store, Error **errp);

/* For the destination of a follower: fails if a VM checkpoints to @store. */
bool cp_store_check_no_vm(CpStore *store, Error **errp);

/* Verifying */

/* @id is CP_NO_ID for damage that keeps no checkpoint from loading. */
typedef void CpDamageFunc(void *opaque, int64_t id, const char *why);

typedef struct CpVerified {
    uint64_t checkpoints;
    uint64_t held; /* dropped ones, not among @checkpoints */
    uint64_t chunks;
} CpVerified;

/*
 * Read all of every checkpoint, also of those that are dropped but held.
 * Damage goes to @damage; this fails only if the catalog cannot be read.
 */
bool cp_store_verify(CpStore *store, CpDamageFunc *damage, void *opaque,
                     CpProgressFunc *progress, CpVerified *verified,
                     Error **errp);

/* Pruning: dropping checkpoints, then collecting the space that they took */

/* Take checkpoints off the list.  That is durable after a collection. */
bool cp_store_drop(CpStore *store, const int64_t *ids, size_t count,
                   Error **errp);

typedef struct CpCollection {
    /* A segment is rewritten if more than this much of it is unused. */
    int slack_percent;
    /* Wait for another collection to end, or else do nothing? */
    bool wait;
    /* Of CpRef, or NULL: blocks to keep, for a checkpoint that is to come. */
    GArray *spared;
    CpProgressFunc *progress;

    /* Results */
    uint64_t live_bytes;
    uint64_t catalog_bytes; /* how much of the catalog had to be read */
    uint64_t pinned; /* dropped checkpoints that are still in use */
    uint64_t held; /* other dropped ones, which an overlay file needs */
    uint64_t stuck_segments; /* the disk is too full to rewrite them */
} CpCollection;

/*
 * Give back the space that no checkpoint needs.  This waits for the open
 * transactions, so the caller must have none.
 */
bool cp_store_collect(CpStore *store, CpCollection *collection, Error **errp);

/* Copying */

typedef struct CpCopy CpCopy;
struct CpCopy {
    CpStore *source;
    CpStore *dest;
    bool whole_store; /* then skip checkpoints that are pruned meanwhile */
    CpProgressFunc *progress;
    /*
     * Set this for standalone copies.  It is called for each map of a @manifest
     * that is not standalone yet, and may itself write it, or more, to @writer.
     * Returns 1 if it did, 0 if not, -1 on an error.  The bases are both NULL,
     * or an earlier checkpoint and its standalone copy.
     */
    int (*write_map)(CpCopy *copy, CpWriter *writer, const char *name,
                     const CpManifest *manifest, const CpManifest *source_base,
                     const CpManifest *dest_base, Error **errp);

    /* Results */
    uint64_t copied;
    uint64_t skipped; /* the destination had them already */
    uint64_t stored_bytes;
};

typedef struct CpCopyTarget {
    CpWriter *writer;
    CpMap *map;
    CpProgressFunc *progress; /* or NULL */
    const char *doing;
    uint64_t blocks;
} CpCopyTarget;

/* For cp_map_read_changes(): writes each change to a CpCopyTarget. */
bool cp_copy_change(void *target, uint64_t block, uint64_t count, CpRef ref,
                    const void *data, Error **errp);

/*
 * Copy the checkpoints @ids, in ascending order, under the same ids.  If the
 * destination has given one of them to another checkpoint, nothing is copied.
 */
bool cp_store_copy(CpCopy *copy, const int64_t *ids, size_t count,
                   Error **errp);

#endif
