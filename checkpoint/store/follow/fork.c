/*
 * A destination that has gone its own way
 *
 * After a failover, each store may have given the same ids to other
 * checkpoints.  The uids tell them apart.  One store cannot hold both lines, so
 * the destination's has to leave before it can follow.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "internal.h"

#define WINDOW 1024

typedef struct Search {
    CpStore *source;
    CpFork *fork;
    bool has_history; /* the destination has had a checkpoint */
    Error *err;

    /* The source's slots from @first on */
    int64_t first;
    CpSlot slots[WINDOW];
} Search;

CpPin *cp_follow_claim(CpStore *source, CpStore *dest, Error **errp)
{
    Error *err = NULL;
    CpPin *claim;

    if (cp_store_same(source, dest)) {
        error_setg(errp, "Store '%s' cannot follow itself", dest->path);
        return NULL;
    }
    if (!cp_store_check_no_vm(dest, errp)) {
        return NULL;
    }
    claim = cp_pin_byte(dest, F_WRLCK, CP_LOCK_FOLLOWER, &err);
    if (!claim && errno == EAGAIN) {
        g_clear_pointer(&err, error_free);
        error_setg(&err, "Store '%s' has a follower already", dest->path);
    }
    error_propagate(errp, err);
    return claim;
}

/* Gets the destination's slots, newest first, up to one that both have had. */
static bool compare_slot(void *opaque, const CpSlot *ours)
{
    Search *s = opaque;
    CpFork *fork = s->fork;
    int64_t id = ours->id;
    const CpSlot *theirs;

    if (id < s->first) {
        s->first = MAX(id + 1 - WINDOW, 0);
        if (cp_catalog_read(s->source, s->first, WINDOW, s->slots,
                            &s->err) < 0) {
            return false;
        }
    }
    theirs = &s->slots[id - s->first];
    fork->end = fork->end ?: id + 1;
    s->has_history |= ours->uid;
    if (ours->uid && ours->uid == theirs->uid) {
        fork->first = fork->first ?: id + 1;
        if (theirs->manifest != CP_NOT_COPIED) {
            return false;
        }
    }
    if (ours->type == CP_SLOT_DAMAGED) {
        error_setg(&s->err, "the catalog's entry for checkpoint %" PRId64
                   " fails its checksum; prune that", id);
        return false;
    }
    if (ours->type == CP_SLOT_COMMITTED) {
        g_array_prepend_val(fork->first ? fork->branch : fork->own, id);
    }
    return true;
}

void cp_fork_clear(CpFork *fork)
{
    g_clear_pointer(&fork->own, g_array_unref);
    g_clear_pointer(&fork->branch, g_array_unref);
}

bool cp_fork_find(CpStore *source, CpStore *dest, CpFork *fork, Error **errp)
{
    g_autofree Search *s = g_new0(Search, 1);

    *fork = (CpFork) {
        .own = g_array_new(false, false, sizeof(int64_t)),
        .branch = g_array_new(false, false, sizeof(int64_t)),
    };
    s->source = source;
    s->fork = fork;
    s->first = CP_ID_LIMIT;
    if (cp_catalog_scan(dest, true, compare_slot, s, errp) < 0) {
        return false;
    }
    if (s->err) {
        error_propagate_prepend(errp, s->err, "Cannot tell what store '%s' has "
                                "of its own: ", dest->path);
        return false;
    }
    if (s->has_history && !fork->first) {
        error_setg(errp, "Store '%s' has no checkpoint in common with '%s'; "
                   "copy to a new folder", dest->path, source->path);
        return false;
    }
    return true;
}

bool cp_fork_undo(CpStore *dest, const CpFork *fork, CpStore *aside,
                  Error **errp)
{
    CpCopy copy = { .source = dest, .dest = aside };

    if (cp_store_same(dest, aside)) {
        error_setg(errp, "Store '%s' cannot set checkpoints aside in itself; "
                   "name a new folder", dest->path);
        return false;
    }
    if (fork->own->len && !cp_store_copy(&copy, (int64_t *)fork->own->data,
                                         fork->own->len, errp)) {
        return false;
    }
    return fork->first == fork->end ||
           cp_catalog_clear(dest, fork->first, fork->end, errp);
}
