/*
 * Keeping only the newest checkpoints of a run
 *
 * Dropping one is a single write.  Giving its space back means reading the maps
 * of all that stay, so that waits until the store has grown by half.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/store/maintenance.h"
#include "qapi/error.h"
#include "qemu/units.h"
#include "internal.h"

#define LEAST_GROWTH (8 * MiB)
#define SLACK_PERCENT 25

typedef struct Kept {
    int64_t id;
    char *label; /* NULL once it has moved */
    bool recent;
} Kept;

struct CpKeep {
    CpStore *store;
    int64_t count;
    GQueue recent; /* of Kept, oldest first */
    GHashTable *labelled; /* label -> Kept */
    GArray *to_drop; /* ids; not empty for long unless dropping fails */
    bool dropped; /* ever */
    uint64_t growth; /* since the last collection began */

    CpWorker *collector;
    bool collecting; /* atomic */
    uint64_t live_bytes; /* the collector's, while @collecting */
    bool warned; /* atomic */
};

static void kept_free(void *opaque)
{
    Kept *kept = opaque;

    g_free(kept->label);
    g_free(kept);
}

CpKeep *cp_keep_new(CpStore *store, int64_t count)
{
    CpKeep *keep = g_new0(CpKeep, 1);

    keep->store = cp_store_ref(store);
    keep->count = count;
    keep->labelled = g_hash_table_new(g_str_hash, g_str_equal);
    keep->to_drop = g_array_new(false, false, sizeof(int64_t));
    keep->collector = cp_worker_new();
    return keep;
}

/* The checkpoints themselves are fine, so this is no CP_FAILED. */
static void warn(CpKeep *keep, Error *err)
{
    if (err && !qatomic_xchg(&keep->warned, true)) {
        warn_reportf_err(err, "Old checkpoints still take space: ");
    } else {
        error_free(err);
    }
}

static void drop_job(void *opaque)
{
    CpKeep *keep = opaque;
    Error *err = NULL;

    if (cp_store_drop(keep->store, (int64_t *)keep->to_drop->data,
                      keep->to_drop->len, &err)) {
        g_array_set_size(keep->to_drop, 0);
    }
    warn(keep, err);
}

static void collect_job(void *opaque)
{
    CpKeep *keep = opaque;
    CpCollection collection = { .slack_percent = SLACK_PERCENT };
    Error *err = NULL;

    cp_store_collect(keep->store, &collection, &err);
    warn(keep, err);
    keep->live_bytes = collection.live_bytes ?: keep->live_bytes;
    qatomic_store_release(&keep->collecting, false);
}

static bool may_collect(CpKeep *keep)
{
    return keep->dropped && !qatomic_load_acquire(&keep->collecting);
}

static void start_collecting(CpKeep *keep)
{
    keep->growth = 0;
    qatomic_set(&keep->collecting, true);
    cp_worker_submit(keep->collector, collect_job, keep, 0);
}

static void drop_unless_wanted(CpKeep *keep, Kept *kept)
{
    if (!kept->recent && !kept->label) {
        g_array_append_val(keep->to_drop, kept->id);
        keep->dropped = true;
        kept_free(kept);
    }
}

void coroutine_fn cp_keep_add(CpKeep *keep, const CpManifest *manifest,
                              bool counts, CpWorker *worker)
{
    Kept *kept = g_new(Kept, 1);
    Kept *old = manifest->label
                ? g_hash_table_lookup(keep->labelled, manifest->label) : NULL;

    *kept = (Kept) { manifest->id, g_strdup(manifest->label), counts };
    if (kept->label) {
        g_hash_table_replace(keep->labelled, kept->label, kept);
    }
    if (old) {
        g_clear_pointer(&old->label, g_free);
        drop_unless_wanted(keep, old);
    }
    if (counts) {
        g_queue_push_tail(&keep->recent, kept);
    }
    if (keep->recent.length > keep->count) {
        old = g_queue_pop_head(&keep->recent);
        old->recent = false;
        drop_unless_wanted(keep, old);
    }
    if (keep->to_drop->len) {
        cp_worker_co_run(worker, drop_job, keep);
    }

    keep->growth += manifest->stored_bytes;
    if (may_collect(keep) &&
        keep->growth > MAX(LEAST_GROWTH, keep->live_bytes / 2)) {
        start_collecting(keep);
    }
}

void cp_keep_make_room(CpKeep *keep)
{
    if (may_collect(keep) && keep->growth) {
        start_collecting(keep);
    }
}

static void free_unless_recent(void *label, void *kept, void *unused)
{
    if (!((Kept *)kept)->recent) {
        kept_free(kept);
    }
}

void coroutine_fn cp_keep_end(CpKeep *keep)
{
    cp_worker_co_wait(keep->collector);
    if (keep->dropped) {
        cp_worker_co_run(keep->collector, collect_job, keep);
    }
    cp_worker_free(keep->collector);
    g_hash_table_foreach(keep->labelled, free_unless_recent, NULL);
    g_hash_table_unref(keep->labelled);
    g_queue_clear_full(&keep->recent, kept_free);
    g_array_unref(keep->to_drop);
    cp_store_unref(keep->store);
    g_free(keep);
}
