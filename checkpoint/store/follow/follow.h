/*
 * Keeping a copy of a store up to date while a VM writes it
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_STORE_FOLLOW_FOLLOW_H
#define CP_STORE_FOLLOW_FOLLOW_H

#include "cp/checkpoint/store/maintenance.h"

#define CP_NEVER INT64_MAX

/* Times are those of g_get_monotonic_time(), unless they say otherwise. */
typedef struct CpFollowStatus {
    int64_t id; /* the destination's newest checkpoint, or CP_NO_ID */
    int64_t time_us; /* when that was taken, by the source's clock */
    /* When it was last known to be the source's newest, or CP_NEVER. */
    int64_t current_at;
    int64_t source_id; /* the source's newest at the last look, or CP_NO_ID */
    int64_t news_at; /* when that was first seen */
    uint64_t missing; /* checkpoints that only the source had at that look */
    uint64_t copied;
    uint64_t fetched_bytes;
    const char *trouble; /* why it does not get on, or NULL */
} CpFollowStatus;

typedef struct CpFollow CpFollow;
struct CpFollow {
    CpStore *source; /* which nothing else may be reading yet */
    CpStore *dest;
    /* The newest copies stay even if the source drops them: as in CpRules. */
    uint64_t keep_last;
    int64_t keep_within_us;
    /*
     * Unless a VM is known to write the source, end after so long without a new
     * checkpoint.  If negative: at once, but never if the source cannot tell.
     */
    int64_t wait_us;

    /* Called often; returns false to end.  @status lasts only for the call. */
    bool (*report)(CpFollow *follow, const CpFollowStatus *status);
    /* Optional.  Gets the destination's newest checkpoint when that changes. */
    void (*arrived)(CpFollow *follow, const CpManifest *manifest);
};

/* Where a destination has gone its own way */
typedef struct CpFork {
    int64_t first; /* the lowest id that the two stores do not share */
    int64_t end; /* of the destination's ids; @first if it has none of those */
    /* Its checkpoints, as ascending int64_t: */
    GArray *own; /* from @first on */
    GArray *branch; /* just before, which the source has seen but never got */
} CpFork;

void cp_fork_clear(CpFork *fork);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(CpFork, cp_fork_clear)

/*
 * Become the only follower into @dest, until the result is unreferenced.  All
 * that is below needs this.
 */
CpPin *cp_follow_claim(CpStore *source, CpStore *dest, Error **errp);
/* Fails if the two are of different runs.  Clear @fork even then. */
bool cp_fork_find(CpStore *source, CpStore *dest, CpFork *fork, Error **errp);
/* Give up @dest's own ids.  Its own checkpoints, if any, move to @aside. */
bool cp_fork_undo(CpStore *dest, const CpFork *fork, CpStore *aside,
                  Error **errp);
/* The destination must have no fork.  It may be killed at any moment. */
bool cp_store_follow(CpFollow *follow, Error **errp);

#endif
