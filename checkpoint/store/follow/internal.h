/*
 * What the files of the follower share
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_STORE_FOLLOW_INTERNAL_H
#define CP_STORE_FOLLOW_INTERNAL_H

#include "cp/checkpoint/store/chunk.h"
#include "cp/util/array.h"
#include "follow.h"

/* ledger.c: which chunk of the destination stands for which of the source */

typedef struct CpLedger CpLedger;

/* It starts with what an earlier follower of the same source has saved. */
CpLedger *cp_ledger_new(CpStore *source, CpStore *dest);
void cp_ledger_free(CpLedger *ledger);
/* A block has the @height 0.  Gives 0 unless the copy is in @live. */
CpRef cp_ledger_get(CpLedger *ledger, const CpLive *live, CpRef ref,
                    int height);
void cp_ledger_put(CpLedger *ledger, CpRef ref, int height, CpRef copy);
/* The ledger is of the source that has this checkpoint, or has had it. */
void cp_ledger_rely_on(CpLedger *ledger, const CpManifest *manifest);
uint64_t cp_ledger_bytes(CpLedger *ledger);
/* All the copies must be durable. */
bool cp_ledger_save(CpLedger *ledger, Error **errp);
/*
 * Forget what either store has collected.  Returns the copies of the blocks
 * that are left.  Sets *@blind if the source does not tell.
 */
GArray *cp_ledger_tidy(CpLedger *ledger, bool *blind);

/* fetch.c: reading many chunks, of which any may be gone */

typedef struct CpWanted {
    CpRef ref;
    int height;
    bool done;
    CpChunkEntry entry; /* zeros if it is unknown or missing */
} CpWanted;

typedef enum CpTaken {
    CP_TAKEN,
    CP_TAKE_LATER, /* it is a delta against a block that has not arrived */
    CP_TAKE_GARBLED, /* the bytes do not fit the entry */
    CP_TAKE_NO_MORE, /* ends the fetch, with or without an error */
} CpTaken;

/* @chunk's data is NULL if it could not be decrypted. */
typedef CpTaken CpTakeFunc(void *opaque, CpWanted *wanted,
                           const CpEncoded *chunk);

typedef struct CpFetch {
    CpStore *store;
    void *opaque;
    uint64_t bytes; /* read so far */
} CpFetch;

/* Order an array of CpWanted by reference, and remove the repeated ones. */
void cp_wanted_sort(GArray *wanted);
/*
 * These two take a sorted array.  A chunk that the store lacks is no error, but
 * stays without an entry, or not done.
 */
bool cp_fetch_entries(CpFetch *fetch, GArray *wanted, Error **errp);
bool cp_fetch_chunks(CpFetch *fetch, GArray *wanted, CpTakeFunc *take,
                     Error **errp);

/* mirror.c: copying a checkpoint chunk by chunk, in several tries if need be */

typedef struct CpMirror CpMirror;

typedef enum CpMirrored {
    CP_MIRRORED,
    CP_MIRROR_HALTED, /* by the CpGoOnFunc */
    CP_MIRROR_UNREAD, /* an error of the source; a later try may succeed */
    CP_MIRROR_FAILED, /* an error of the destination; free the mirror */
} CpMirrored;

/* Called as data arrives; @blocks have been stored in this try. */
typedef bool CpGoOnFunc(void *opaque, uint64_t fetched_bytes, uint64_t blocks);

CpMirror *cp_mirror_new(CpStore *source, CpStore *dest, CpGoOnFunc *go_on,
                        void *opaque);
void cp_mirror_free(CpMirror *mirror);
/* On success the source's @manifest has become the destination's. */
CpMirrored cp_mirror_copy(CpMirror *mirror, CpManifest *manifest, Error **errp);
/* Has the destination grown enough since the last collection for another? */
bool cp_mirror_has_grown(CpMirror *mirror);
/* With @thorough, it keeps nothing for the checkpoints that are to come. */
bool cp_mirror_collect(CpMirror *mirror, bool thorough, Error **errp);
/* Let the next follower go on from here. */
bool cp_mirror_save(CpMirror *mirror, Error **errp);

/* roster.c: the checkpoints of both stores, kept up to date with small reads */

typedef struct CpRostered {
    int64_t id;
    int64_t seen_at; /* for the first time */

    /* In the source */
    CpSlotType type;
    uint32_t uid;
    bool labelled;
    bool pruned; /* it has had the checkpoint, and has dropped it */

    /* In the destination */
    bool here;
    bool followed;
    uint64_t label_hash;
    int64_t time_us; /* 0 until it is needed */

    int64_t failed_at; /* the last try to copy it, or 0 */
} CpRostered;

typedef struct CpRoster {
    CpStore *source;
    CpStore *dest;
    /* By id: those that may yet have to be copied or dropped */
    GArray *open;
    GHashTable *labels; /* a label's hash in @dest -> its highest id there */
    int64_t dest_newest; /* as it was found */
    CpSlot top; /* the source's highest slot that has a uid, or zeros */
    int64_t next_patrol;
    bool source_has_gaps; /* it has had a slot that is CP_NOT_COPIED */
    int64_t next_sweep;
    int64_t swept_at;
} CpRoster;

CpRoster *cp_roster_new(CpStore *source, CpStore *dest);
void cp_roster_free(CpRoster *roster);
/*
 * Look at the source's new slots, and at some or @all of the old.  Returns 1;
 * or 0 if the source could not be read; or -1 if there is no point in trying
 * again.  This and the next move the elements of @open.
 */
int cp_roster_update(CpRoster *roster, bool all, Error **errp);
/* Drop what neither the source nor @follow keeps.  Returns how many, or -1. */
int cp_roster_thin(CpRoster *roster, const CpFollow *follow,
                   const CpFollowStatus *status, Error **errp);
CpRostered *cp_roster_find(CpRoster *roster, int64_t id);
/* The source's newest checkpoint, or NULL. */
CpRostered *cp_roster_newest(CpRoster *roster);
void cp_roster_note_copy(CpRoster *roster, const CpManifest *copy);

#endif
