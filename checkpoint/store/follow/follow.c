/*
 * The follower's loop: what to copy next, what to drop, and when to end
 *
 * The source's newest checkpoint always comes first, so a slow link skips
 * checkpoints and does not fall ever further behind.  The others are filled in
 * as time allows, the labelled ones in any case.
 *
 * Each round starts with a "look", which reads the source's catalog.  Once the
 * newest checkpoint of a look is here, the copy has all up to the time when
 * that look began.  The lag counts from then, so only our own clock is needed.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "internal.h"

/* Between looks at an idle source: a part of the time that it has been idle */
#define PAUSE_DIVISOR 4
#define PAUSE_LEAST_US 10000
#define PAUSE_MOST_US 250000
/* Before a checkpoint that could not be read is tried again */
#define RETRY_US (2 * G_USEC_PER_SEC)
/* After so many checkpoints in a row were pruned too soon, say so. */
#define OVERTAKEN_MAX 10

/* While there are new checkpoints, older ones get this part of the time, */
#define FILL_DIVISOR 4
/* and only if they have lasted this long. */
#define LASTING_US (5 * G_USEC_PER_SEC)
/* One turn at an older checkpoint may be cut short after this. */
#define TURN_US 500000
/* The space of dropped checkpoints is given back at least this often. */
#define COLLECT_US (60 * G_USEC_PER_SEC)

typedef struct Follower {
    CpFollow *follow;
    CpRoster *roster;
    CpMirror *mirror;
    CpFollowStatus status;
    bool stopped; /* by the caller */
    bool worked; /* this round; a copy that fails once more does not count */
    bool ending; /* unless one more look finds something to do */

    Error *trouble; /* with the newest checkpoint, or the source as a whole */
    Error *old_trouble; /* with an older one */
    unsigned overtaken;

    int64_t fill_us; /* the time that older checkpoints have been left */
    int64_t turn_began; /* at one of those, or CP_NEVER */
    int64_t turn_ends;

    bool dropped; /* since the last collection */
    int64_t collected_at;
} Follower;

static bool is_missing(const CpRostered *r)
{
    return !r->here && (r->type == CP_SLOT_COMMITTED ||
                        r->type == CP_SLOT_DAMAGED);
}

static void report(Follower *f)
{
    Error *trouble = f->trouble ?: f->old_trouble;

    f->status.trouble = trouble ? error_get_pretty(trouble) : NULL;
    f->stopped |= !f->follow->report(f->follow, &f->status);
}

static void set_trouble(Error **trouble, Error *err)
{
    error_free(*trouble);
    *trouble = err;
}

static bool go_on(void *opaque, uint64_t fetched_bytes, uint64_t blocks)
{
    Follower *f = opaque;
    int64_t now = g_get_monotonic_time();

    /*
     * A turn reads the maps before its first block.  Give the blocks at least
     * twice as long, or a slow link would do little but read maps.
     */
    if (blocks && f->turn_began != CP_NEVER && f->turn_ends == CP_NEVER) {
        f->turn_ends = now + MAX(TURN_US, 2 * (now - f->turn_began));
    }
    f->status.fetched_bytes = fetched_bytes;
    report(f);
    return !f->stopped && now < f->turn_ends;
}

static void note_newest(Follower *f, const CpManifest *copy)
{
    f->status.id = copy->id;
    f->status.time_us = copy->time_us;
    if (f->follow->arrived) {
        f->follow->arrived(f->follow, copy);
    }
}

/* Of a checkpoint that the destination has had before */
static bool read_newest(Follower *f, int64_t id, Error **errp)
{
    g_autoptr(CpManifest) copy = cp_store_get(f->follow->dest, id, errp);

    if (copy) {
        note_newest(f, copy);
    }
    return copy;
}

/* A checkpoint that is pruned too soon gives CP_MIRROR_UNREAD, but no error. */
static CpMirrored try_copy(Follower *f, CpRostered *r, Error **errp)
{
    ERRP_GUARD();
    CpStore *source = f->follow->source;
    g_autoptr(CpManifest) manifest = cp_store_get(source, r->id, errp);
    CpMirrored result = CP_MIRROR_UNREAD;

    /* If another store has taken the source's place, the next look says so. */
    if (manifest && manifest->uid == r->uid) {
        result = cp_mirror_copy(f->mirror, manifest, errp);
    }
    if (result == CP_MIRRORED) {
        cp_roster_note_copy(f->roster, manifest);
        f->status.copied++;
        f->status.missing--;
        if (r->id == f->status.source_id || r->id > f->status.id) {
            note_newest(f, manifest);
        }
    } else if (result == CP_MIRROR_UNREAD &&
               cp_store_was_pruned(source, r->id)) {
        g_clear_pointer(errp, error_free);
        r->type = CP_SLOT_DROPPED;
    } else if (*errp) {
        error_prepend(errp, "Cannot copy checkpoint %" PRId64 ": ", r->id);
    }
    f->worked |= !*errp || !r->failed_at;
    r->failed_at = *errp ? g_get_monotonic_time() : r->failed_at;
    return result;
}

static bool may_try(const CpRostered *r)
{
    return is_missing(r) &&
           (!r->failed_at || g_get_monotonic_time() > r->failed_at + RETRY_US);
}

static bool copy_newest(Follower *f, CpRostered *r, Error **errp)
{
    int64_t began = g_get_monotonic_time();
    Error *err = NULL;
    CpMirrored result;

    f->turn_began = f->turn_ends = CP_NEVER;
    result = try_copy(f, r, &err);
    if (result == CP_MIRROR_FAILED) {
        error_propagate(errp, err);
        return false;
    }
    f->overtaken = result == CP_MIRROR_UNREAD && !err ? f->overtaken + 1 : 0;
    if (f->overtaken >= OVERTAKEN_MAX) {
        error_setg(&err, "Store '%s' is pruned faster than its changes can be "
                   "read; give its VM a larger keep, or keep-within",
                   f->follow->source->path);
    }
    set_trouble(&f->trouble, err);
    f->fill_us = MIN(f->fill_us, 0) +
                 (g_get_monotonic_time() - began) / FILL_DIVISOR;
    return true;
}

/*
 * The newest with a label, or else the oldest that there is time for.  Those
 * that have failed come last, and take turns.
 */
static CpRostered *choose_older(Follower *f, bool busy)
{
    int64_t lasting = g_get_monotonic_time() - LASTING_US;
    CpRostered *chosen = NULL;

    FOR_EACH_ELEMENT(CpRostered, r, f->roster->open) {
        bool has_time = r->labelled || !busy ||
                        (f->fill_us > 0 && r->seen_at < lasting);

        if (may_try(r) && r->id != f->status.source_id && has_time &&
            (!chosen || r->failed_at < chosen->failed_at ||
             (r->failed_at == chosen->failed_at && r->labelled))) {
            chosen = r;
        }
    }
    return chosen;
}

static bool copy_older(Follower *f, CpRostered *r, Error **errp)
{
    Error *err = NULL;

    f->turn_began = g_get_monotonic_time();
    f->turn_ends = CP_NEVER;
    if (try_copy(f, r, &err) == CP_MIRROR_FAILED) {
        error_propagate(errp, err);
        return false;
    }
    if (err || r->failed_at) {
        set_trouble(&f->old_trouble, err);
    }
    f->fill_us -= g_get_monotonic_time() - f->turn_began;
    return true;
}

static bool give_back(Follower *f, Error **errp)
{
    int64_t now = g_get_monotonic_time();
    int count = cp_roster_thin(f->roster, f->follow, &f->status, errp);

    if (count < 0) {
        return false;
    }
    f->dropped |= count;
    if (!cp_mirror_has_grown(f->mirror) &&
        !(f->dropped && now > f->collected_at + COLLECT_US)) {
        return true;
    }
    f->dropped = false;
    f->collected_at = now;
    return cp_mirror_collect(f->mirror, false, errp);
}

/* Returns as cp_roster_update(). */
static int look(Follower *f, Error **errp)
{
    CpFollowStatus *status = &f->status;
    int ret = cp_roster_update(f->roster, f->ending, errp);
    const CpRostered *newest = cp_roster_newest(f->roster);
    bool failing = false;

    if (ret <= 0) {
        return ret;
    }
    if (status->id == CP_NO_ID && f->roster->dest_newest != CP_NO_ID &&
        !read_newest(f, f->roster->dest_newest, errp)) {
        return -1;
    }
    if (newest && newest->id != status->source_id) {
        status->news_at = g_get_monotonic_time();
    }
    status->source_id = newest ? newest->id : CP_NO_ID;
    status->missing = 0;
    FOR_EACH_ELEMENT(const CpRostered, r, f->roster->open) {
        status->missing += is_missing(r);
        failing |= is_missing(r) && r->failed_at;
    }
    if (!failing) {
        set_trouble(&f->old_trouble, NULL);
    }
    if (!newest || newest->here) {
        set_trouble(&f->trouble, NULL);
        f->overtaken = 0;
    }
    return !newest || !newest->here || newest->id == status->id ||
           read_newest(f, newest->id, errp) ? 1 : -1;
}

/* One look at the source, and the copying and dropping that it calls for */
static bool do_round(Follower *f, Error **errp)
{
    int64_t began = g_get_monotonic_time();
    Error *err = NULL;
    int ret = look(f, &err);
    CpRostered *newest = cp_roster_newest(f->roster), *older;

    f->worked = false;
    if (ret < 0) {
        error_propagate(errp, err);
        return false;
    }
    if (!ret) {
        set_trouble(&f->trouble, err);
        return true;
    }
    if (newest && may_try(newest) && !copy_newest(f, newest, errp)) {
        return false;
    }
    if (newest && newest->here) {
        f->status.current_at = began;
    }
    report(f);
    /* If a prune took the newest, try the next at once, but not for ever. */
    older = f->stopped || (f->overtaken && f->overtaken < OVERTAKEN_MAX)
            ? NULL : choose_older(f, f->worked);
    return (!older || copy_older(f, older, errp)) && give_back(f, errp);
}

/* How long to wait for a new checkpoint, as things are */
static int64_t patience_us(CpFollow *follow)
{
    CpStore *source = follow->source;
    const CpFsOps *ops = source->fs->ops;
    int vm = ops->local_locks && ops->local_locks(source->fs)
             ? -1 : cp_store_has_writer(source);

    if (vm > 0 || cp_lock_is_held(source, CP_LOCK_FOLLOWER) > 0) {
        return CP_NEVER;
    }
    if (follow->wait_us >= 0) {
        return follow->wait_us;
    }
    return vm < 0 ? CP_NEVER : 0;
}

static bool end(Follower *f, Error **errp)
{
    Error *trouble = f->trouble ?: f->old_trouble;

    if (trouble) {
        error_propagate(errp, error_copy(trouble));
        return false;
    }
    return cp_mirror_collect(f->mirror, true, errp) &&
           cp_mirror_save(f->mirror, errp);
}

static bool run(Follower *f, Error **errp)
{
    while (!f->stopped) {
        /* Asked before the look, which then sees the VM's last checkpoint. */
        int64_t patience = patience_us(f->follow);
        int64_t idle = g_get_monotonic_time() - f->status.news_at;
        bool done;

        if (!do_round(f, errp)) {
            return false;
        }
        report(f);
        /* A missing checkpoint has to arrive, or else give us its error. */
        done = !f->worked && idle >= patience &&
               (!f->status.missing || f->trouble || f->old_trouble);
        if (done && f->ending) {
            return end(f, errp);
        }
        f->ending = done;
        if (!f->worked && !f->ending) {
            g_usleep(MIN(MAX(idle / PAUSE_DIVISOR, PAUSE_LEAST_US),
                         PAUSE_MOST_US));
        }
    }
    return cp_mirror_save(f->mirror, errp);
}

bool cp_store_follow(CpFollow *follow, Error **errp)
{
    Follower f = {
        .follow = follow,
        .status = {
            .id = CP_NO_ID,
            .current_at = CP_NEVER,
            .source_id = CP_NO_ID,
            .news_at = g_get_monotonic_time(),
        },
    };
    bool ok;

    cp_store_stop_caching(follow->source);
    f.roster = cp_roster_new(follow->source, follow->dest);
    f.mirror = cp_mirror_new(follow->source, follow->dest, go_on, &f);
    ok = run(&f, errp);
    cp_mirror_free(f.mirror);
    cp_roster_free(f.roster);
    error_free(f.trouble);
    error_free(f.old_trouble);
    return ok;
}
