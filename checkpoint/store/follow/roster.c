/*
 * The checkpoints of both stores, kept up to date with small reads
 *
 * A catalog has a slot for every id ever taken, so it is read whole only once.
 * After that each look takes its end, and a few older slots in turn, to find
 * what a prune has dropped there.
 *
 * Each of the source's checkpoints gets a slot in the destination as soon as it
 * is seen.  So ancestry leads past those that are never copied, and a VM that
 * goes on in the destination does not take their ids.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "internal.h"

/* A look at the end takes in so many slots that it has seen before. */
#define OVERLAP 16
#define READ_FIRST 256
#define READ_MOST 16384
#define PATROL 64
/* See sweep(). */
#define SWEEP 1024
#define SWEEP_US G_USEC_PER_SEC

CpRoster *cp_roster_new(CpStore *source, CpStore *dest)
{
    CpRoster *roster = g_new(CpRoster, 1);

    *roster = (CpRoster) {
        .source = source,
        .dest = dest,
        .open = g_array_new(false, false, sizeof(CpRostered)),
        .labels = g_hash_table_new(NULL, NULL),
        .dest_newest = CP_NO_ID,
    };
    return roster;
}

void cp_roster_free(CpRoster *roster)
{
    g_array_unref(roster->open);
    g_hash_table_unref(roster->labels);
    g_free(roster);
}

static CpRostered *at(CpRoster *roster, unsigned position)
{
    return position < roster->open->len
           ? &g_array_index(roster->open, CpRostered, position) : NULL;
}

/* Where the first id from @id on is, or would be. */
static unsigned position_of(CpRoster *roster, int64_t id)
{
    unsigned low = 0, high = roster->open->len;

    while (low < high) {
        unsigned middle = low + (high - low) / 2;

        if (at(roster, middle)->id < id) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

CpRostered *cp_roster_find(CpRoster *roster, int64_t id)
{
    CpRostered *r = at(roster, position_of(roster, id));

    return r && r->id == id ? r : NULL;
}

CpRostered *cp_roster_newest(CpRoster *roster)
{
    for (unsigned i = roster->open->len; i--;) {
        if (at(roster, i)->type == CP_SLOT_COMMITTED) {
            return at(roster, i);
        }
    }
    return NULL;
}

static int64_t label_owner(CpRoster *roster, uint64_t hash)
{
    return GPOINTER_TO_SIZE(g_hash_table_lookup(roster->labels,
                                                GSIZE_TO_POINTER(hash)));
}

static void note_label(CpRoster *roster, int64_t id, uint64_t hash)
{
    if (hash && id > label_owner(roster, hash)) {
        g_hash_table_insert(roster->labels, GSIZE_TO_POINTER(hash),
                            GSIZE_TO_POINTER(id));
    }
}

void cp_roster_note_copy(CpRoster *roster, const CpManifest *copy)
{
    CpRostered *r = cp_roster_find(roster, copy->id);

    r->here = r->followed = true;
    r->label_hash = cp_label_hash(roster->dest, copy->label);
    note_label(roster, r->id, r->label_hash);
}

static bool is_open(const CpRostered *r)
{
    return (r->type != CP_SLOT_DROPPED && r->type != CP_SLOT_UNUSED) ||
           (r->here && r->followed);
}

static void enter(CpRoster *roster, const CpSlot *theirs, const CpSlot *ours)
{
    CpRostered *old = cp_roster_find(roster, theirs->id);
    CpRostered r = old ? *old : (CpRostered) {
        .id = theirs->id,
        .seen_at = g_get_monotonic_time(),
    };

    r.type = theirs->type;
    r.uid = theirs->uid;
    r.labelled = theirs->label_hash;
    r.pruned = r.type == CP_SLOT_DROPPED && theirs->manifest != CP_NOT_COPIED;
    r.here = ours->type == CP_SLOT_COMMITTED;
    r.followed = ours->flags & CP_SLOT_FOLLOWED;
    r.label_hash = ours->label_hash;
    note_label(roster, r.id, r.label_hash);
    roster->source_has_gaps |= theirs->manifest == CP_NOT_COPIED;
    if (r.here) {
        roster->dest_newest = MAX(roster->dest_newest, r.id);
    }
    if (r.uid && r.id >= roster->top.id) {
        roster->top = *theirs;
    }
    if (old) {
        *old = r;
    } else if (is_open(&r)) {
        g_array_insert_val(roster->open, position_of(roster, r.id), r);
    }
}

static bool check_pair(CpRoster *roster, const CpSlot *theirs,
                       const CpSlot *ours, Error **errp)
{
    if (roster->top.uid && theirs->id == roster->top.id &&
        theirs->uid != roster->top.uid && theirs->type != CP_SLOT_DAMAGED) {
        error_setg(errp, "Store '%s' has been replaced, and no longer has "
                   "checkpoint %" PRIu64, roster->source->path, theirs->id);
        return false;
    }
    if (theirs->uid && ours->uid && theirs->uid != ours->uid) {
        error_setg(errp, "Stores '%s' and '%s' have given id %" PRIu64 " to "
                   "different checkpoints, so one has been replaced; copy to a "
                   "new folder", roster->source->path, roster->dest->path,
                   theirs->id);
        return false;
    }
    return true;
}

/* Returns as cp_roster_update().  Sets *@ended if there are no more slots. */
static int look(CpRoster *roster, int64_t first, size_t count, bool *ended,
                Error **errp)
{
    g_autofree CpSlot *theirs = g_new(CpSlot, count);
    g_autofree CpSlot *ours = g_new(CpSlot, count);
    g_autofree CpSlot *news = g_new(CpSlot, count);
    ssize_t there = cp_catalog_read(roster->source, first, count, theirs, errp);
    size_t new_count = 0;

    if (there < 0) {
        return 0;
    }
    if (cp_catalog_read(roster->dest, first, count, ours, errp) < 0) {
        return -1;
    }
    for (size_t i = 0; i < count; i++) {
        if (!check_pair(roster, &theirs[i], &ours[i], errp)) {
            return -1;
        }
        enter(roster, &theirs[i], &ours[i]);
        if (theirs[i].uid && ours[i].type == CP_SLOT_UNUSED) {
            news[new_count++] = theirs[i];
        }
    }
    *ended = there < count || first + count >= CP_ID_LIMIT;
    return !new_count ||
           cp_catalog_note_uncopied(roster->dest, news, new_count, errp) ? 1
                                                                         : -1;
}

static int64_t start_of_end(CpRoster *roster)
{
    return MAX((int64_t)roster->top.id - OVERLAP, 0);
}

static int look_from(CpRoster *roster, int64_t first, Error **errp)
{
    size_t count = READ_FIRST;
    bool ended = false;
    int ret = 1;

    while (ret > 0 && !ended) {
        ret = look(roster, first, count, &ended, errp);
        first += count;
        count = MIN(4 * count, READ_MOST);
    }
    return ret;
}

/* The first open slot from @id on that a look at the end leaves out */
static CpRostered *old_from(CpRoster *roster, int64_t id)
{
    CpRostered *r = at(roster, position_of(roster, id));

    return r && r->id < start_of_end(roster) ? r : NULL;
}

static int patrol(CpRoster *roster, bool all, Error **errp)
{
    CpRostered *r = all ? NULL : old_from(roster, roster->next_patrol);
    bool ended;
    int ret = 1;

    for (r = r ?: old_from(roster, 0); r && ret > 0;
         r = all ? old_from(roster, roster->next_patrol) : NULL) {
        roster->next_patrol = r->id + PATROL;
        ret = look(roster, r->id, PATROL, &ended, errp);
    }
    return ret;
}

/*
 * If the source is itself a follower's copy, a checkpoint may arrive there long
 * after its slot.  Such slots are too many to keep in memory, so the whole
 * catalog is read over and over, slowly.
 */
static int sweep(CpRoster *roster, bool all, Error **errp)
{
    int64_t now = g_get_monotonic_time();
    bool ended = false;
    int ret;

    if (all) {
        return look_from(roster, 0, errp);
    }
    if (now < roster->swept_at + SWEEP_US) {
        return 1;
    }
    ret = look(roster, roster->next_sweep, SWEEP, &ended, errp);
    if (ret > 0) {
        roster->next_sweep = ended ? 0 : roster->next_sweep + SWEEP;
        roster->swept_at = now;
    }
    return ret;
}

int cp_roster_update(CpRoster *roster, bool all, Error **errp)
{
    const CpFsOps *ops = roster->source->fs->ops;
    int ret = patrol(roster, all, errp);
    uint64_t top;

    if (ret > 0 && roster->source_has_gaps) {
        ret = sweep(roster, all, errp);
    }
    /* For a URL, check_pair() finds that out without another request. */
    if (ret > 0 && ops->list_dir &&
        !cp_store_check_present(roster->source, NULL, errp)) {
        return qatomic_read(&roster->source->gone) ? -1 : 0;
    }
    /* A dropped top slot may mean that a newer one came during the read. */
    do {
        top = roster->top.id;
        ret = ret > 0 ? look_from(roster, start_of_end(roster), errp) : ret;
    } while (roster->top.type == CP_SLOT_DROPPED && roster->top.id != top);
    return ret;
}

/* One that cannot be read counts as old. */
static int64_t time_of(CpRoster *roster, CpRostered *r)
{
    g_autoptr(CpManifest) copy =
        r->time_us ? NULL : cp_store_get(roster->dest, r->id, NULL);

    r->time_us = copy ? copy->time_us : r->time_us;
    return r->time_us;
}

/* @rank counts the copies from the one in @status, which is 1, back to @r. */
static bool stays(CpRoster *roster, CpRostered *r, uint64_t rank,
                  const CpFollow *follow, const CpFollowStatus *status)
{
    if (!r->pruned || r->id == status->id ||
        (r->label_hash && label_owner(roster, r->label_hash) == r->id)) {
        return true;
    }
    /* One above the source's newest has to go, or a load would choose it. */
    return r->id < status->id &&
           (rank <= follow->keep_last ||
            (follow->keep_within_us &&
             time_of(roster, r) > status->time_us - follow->keep_within_us));
}

int cp_roster_thin(CpRoster *roster, const CpFollow *follow,
                   const CpFollowStatus *status, Error **errp)
{
    g_autoptr(GArray) ids = g_array_new(false, false, sizeof(int64_t));
    /* Nothing goes until this run has caught up, or has copied something. */
    unsigned i = status->current_at == CP_NEVER && !status->copied
                 ? 0 : roster->open->len;
    unsigned left = 0;
    uint64_t rank = 0;

    while (i--) {
        CpRostered *r = at(roster, i);

        rank += r->here && r->id <= status->id;
        if (r->here && r->followed && !stays(roster, r, rank, follow, status)) {
            g_array_append_val(ids, r->id);
            r->here = false;
        }
    }
    FOR_EACH_ELEMENT(const CpRostered, r, roster->open) {
        if (is_open(r)) {
            *at(roster, left++) = *r;
        }
    }
    g_array_set_size(roster->open, left);
    if (ids->len &&
        !cp_store_drop(roster->dest, (int64_t *)ids->data, ids->len, errp)) {
        return -1;
    }
    return ids->len;
}
