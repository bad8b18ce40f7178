/*
 * Making written transactions durable, in their order
 *
 * A writer queues each, and may go on with the next at once.  Whichever thread
 * runs the queue syncs the chunks of all that wait, and then their slots.
 *
 * A transaction may refer to the chunks of those before it.  So once one has
 * failed, all fail until the writer has taken them back.  They keep their locks
 * until then, since it must not cut segments that a prune is rewriting.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/lockable.h"
#include "internal.h"

struct CpCommitter {
    CpStore *store;

    /* Held by the thread that runs the queue, and so the owner of these */
    QemuMutex running;
    int64_t slots; /* the catalog has at least so many */
    Error *err;
    GQueue failed;

    /* Under @lock */
    QemuMutex lock;
    GQueue waiting;

    unsigned unsettled; /* atomic: waiting, being run, or failed */
};

static void commit_clear(void *opaque)
{
    CpCommit *commit = opaque;

    cp_manifest_unref(commit->manifest);
    error_free(commit->err);
}

void cp_commit_unref(CpCommit *commit)
{
    g_atomic_rc_box_release_full(commit, commit_clear);
}

bool cp_commit_pending(CpCommit *commit)
{
    return !qatomic_load_acquire(&commit->done);
}

bool cp_commit_check(CpCommit *commit, Error **errp)
{
    assert(!cp_commit_pending(commit));
    if (commit->err) {
        error_propagate(errp, error_copy(commit->err));
    }
    return !commit->err;
}

CpCommitter *cp_committer_new(CpStore *store)
{
    CpCommitter *c = g_new0(CpCommitter, 1);

    c->store = store;
    qemu_mutex_init(&c->running);
    qemu_mutex_init(&c->lock);
    return c;
}

void cp_committer_free(CpCommitter *c)
{
    assert(cp_committer_idle(c));
    qemu_mutex_destroy(&c->lock);
    qemu_mutex_destroy(&c->running);
    g_free(c);
}

bool cp_committer_idle(CpCommitter *c)
{
    return !qatomic_load_acquire(&c->unsettled);
}

CpCommit *cp_committer_add(CpCommitter *c, const CpCommit *fields)
{
    CpCommit *commit = g_atomic_rc_box_new(CpCommit);

    *commit = *fields;
    cp_manifest_ref(commit->manifest);
    qatomic_inc(&c->unsettled);
    QEMU_LOCK_GUARD(&c->lock);
    g_queue_push_tail(&c->waiting, g_atomic_rc_box_acquire(commit));
    return commit;
}

static void settle(CpCommitter *c, CpCommit *commit)
{
    g_clear_pointer(&commit->chunks, cp_appended_free);
    g_clear_pointer(&commit->lock, cp_file_close);
    qatomic_dec(&c->unsettled);
    qatomic_store_release(&commit->done, true);
    cp_commit_unref(commit);
}

static bool in_one_sector(const CpCommit *a, const CpCommit *b)
{
    return a->manifest && b->manifest &&
           a->manifest->id / CP_SECTOR_SLOTS ==
           b->manifest->id / CP_SECTOR_SLOTS;
}

/*
 * Move to @group those that can share their syncs.  The disk writes a sector
 * whole, so a power cut cannot keep a later one's slot and lose its parent's.
 */
static size_t take_group(CpCommitter *c, CpCommit **group)
{
    size_t count = 0;

    QEMU_LOCK_GUARD(&c->lock);
    while (c->waiting.head && count < CP_SECTOR_SLOTS &&
           (!count || in_one_sector(group[0], c->waiting.head->data))) {
        group[count++] = g_queue_pop_head(&c->waiting);
    }
    return count;
}

/* All that a checkpoint refers to is durable before the catalog names it. */
static bool make_durable(CpCommitter *c, CpCommit **group, size_t count,
                         Error **errp)
{
    for (size_t i = 0; i < count; i++) {
        if (!cp_appended_sync(group[i]->chunks, errp)) {
            return false;
        }
    }
    if (group[0]->manifest) {
        for (size_t i = 0; i < count && !group[i]->copy; i++) {
            group[i]->manifest->write_us = g_get_monotonic_time() -
                                           group[i]->since;
        }
        if (!cp_catalog_commit(c->store, group, count, errp)) {
            return false;
        }
        c->slots = MAX(c->slots, group[count - 1]->manifest->id + 1);
    }
    return true;
}

bool cp_committer_step(CpCommitter *c)
{
    CpCommit *group[CP_SECTOR_SLOTS];
    size_t count;

    QEMU_LOCK_GUARD(&c->running);
    count = take_group(c, group);
    if (count && !c->err) {
        make_durable(c, group, count, &c->err);
    }
    for (size_t i = 0; i < count; i++) {
        if (c->err) {
            g_queue_push_tail(&c->failed, group[i]);
            group[i]->err = error_copy(c->err);
            qatomic_store_release(&group[i]->done, true);
        } else {
            cp_appended_publish(group[i]->chunks, c->slots);
            settle(c, group[i]);
        }
    }
    return count;
}

bool cp_committer_finish(CpCommitter *c, Error **errp)
{
    while (cp_committer_step(c)) {
        /* until none waits */
    }
    QEMU_LOCK_GUARD(&c->running);
    if (c->err) {
        error_propagate(errp, error_copy(c->err));
    }
    return !c->err;
}

void cp_committer_take_back(CpCommitter *c, CpAppender *app)
{
    QEMU_LOCK_GUARD(&c->running);
    for (GList *l = c->failed.tail; l; l = l->prev) {
        cp_appender_take_back(app, ((CpCommit *)l->data)->chunks);
    }
}

void cp_committer_reset(CpCommitter *c)
{
    QEMU_LOCK_GUARD(&c->running);
    while (c->failed.head) {
        settle(c, g_queue_pop_head(&c->failed));
    }
    g_clear_pointer(&c->err, error_free);
}
