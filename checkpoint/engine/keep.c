/*
 * Keeping only some checkpoints of a run: the labelled, and those of the rules
 *
 * Dropping one is a single write.  Giving its space back means reading the maps
 * of all that stay, so that waits until the store has grown by half.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/store/maintenance.h"
#include "cp/util/array.h"
#include "qapi/error.h"
#include "qemu/units.h"
#include "internal.h"

#define LEAST_GROWTH (8 * MiB)
#define SLACK_PERCENT 25
/* A checkpoint that adds this much may be worth waiting for a collection. */
#define LARGE_BYTES (256 * MiB)

typedef struct Labelled {
    int64_t id;
    char *label;
    bool by_rule; /* it stays even if its label moves */
} Labelled;

struct CpKeep {
    CpStore *store;
    CpRetention *retention;
    GHashTable *by_label; /* of Labelled */
    GHashTable *by_id; /* the same, and this one owns them */
    GArray *to_drop; /* ids; not empty for long unless dropping fails */
    bool dropped; /* ever */
    uint64_t growth; /* since the last collection began */

    CpWorker *collector;
    bool collecting; /* atomic */
    bool urgent; /* one large checkpoint has made this collection due */
    /* What the last one went through; the collector's while @collecting */
    uint64_t work_bytes;
    bool warned; /* atomic */
};

static void labelled_free(void *opaque)
{
    Labelled *labelled = opaque;

    g_free(labelled->label);
    g_free(labelled);
}

CpKeep *cp_keep_new(CpStore *store, const CpRules *rules)
{
    CpKeep *keep = g_new0(CpKeep, 1);

    keep->store = cp_store_ref(store);
    keep->retention = cp_retention_new(rules);
    keep->by_label = g_hash_table_new(g_str_hash, g_str_equal);
    keep->by_id = g_hash_table_new_full(g_int64_hash, g_int64_equal, NULL,
                                        labelled_free);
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
    if (collection.live_bytes) {
        keep->work_bytes = collection.live_bytes + collection.catalog_bytes;
    }
    qatomic_store_release(&keep->collecting, false);
}

static bool may_collect(CpKeep *keep)
{
    return keep->dropped && !qatomic_load_acquire(&keep->collecting);
}

static void start_collecting(CpKeep *keep, bool urgent)
{
    keep->growth = 0;
    keep->urgent = urgent;
    qatomic_set(&keep->collecting, true);
    cp_worker_submit(keep->collector, collect_job, keep, 0);
}

static void drop(CpKeep *keep, int64_t id)
{
    g_array_append_val(keep->to_drop, id);
    keep->dropped = true;
}

static void move_label(CpKeep *keep, const CpManifest *to, bool by_rule)
{
    Labelled *old = g_hash_table_lookup(keep->by_label, to->label);
    Labelled *new = g_new(Labelled, 1);

    *new = (Labelled) { to->id, g_strdup(to->label), by_rule };
    g_hash_table_replace(keep->by_label, new->label, new);
    if (old) {
        if (!old->by_rule) {
            drop(keep, old->id);
        }
        g_hash_table_remove(keep->by_id, &old->id);
    }
    g_hash_table_replace(keep->by_id, &new->id, new);
}

static void apply_rules(CpKeep *keep, const CpManifest *newest)
{
    g_autoptr(GArray) released = g_array_new(false, false, sizeof(int64_t));

    cp_retention_add(keep->retention, newest->id, newest->time_us,
                     newest->time_us, released);
    FOR_EACH_ELEMENT(const int64_t, id, released) {
        Labelled *labelled = g_hash_table_lookup(keep->by_id, id);

        if (labelled) {
            labelled->by_rule = false;
        } else {
            drop(keep, *id);
        }
    }
}

void coroutine_fn cp_keep_add(CpKeep *keep, const CpManifest *manifest,
                              bool counts, CpWorker *worker)
{
    if (manifest->label) {
        move_label(keep, manifest, counts);
    }
    if (counts) {
        apply_rules(keep, manifest);
    }
    if (keep->to_drop->len) {
        cp_worker_co_run(worker, drop_job, keep);
    }
    keep->growth += manifest->stored_bytes;
}

void cp_keep_collect(CpKeep *keep, const CpManifest *newest)
{
    if (may_collect(keep) &&
        keep->growth > MAX(LEAST_GROWTH, keep->work_bytes / 2)) {
        start_collecting(keep, newest->stored_bytes >
                               MAX(LARGE_BYTES, keep->work_bytes / 2));
    }
}

bool cp_keep_is_behind(CpKeep *keep)
{
    return keep->urgent && qatomic_read(&keep->collecting);
}

void cp_keep_make_room(CpKeep *keep)
{
    if (may_collect(keep) && keep->growth) {
        start_collecting(keep, false);
    }
}

void coroutine_fn cp_keep_end(CpKeep *keep)
{
    cp_worker_co_wait(keep->collector);
    if (keep->dropped) {
        cp_worker_co_run(keep->collector, collect_job, keep);
    }
    cp_worker_free(keep->collector);
    g_hash_table_unref(keep->by_label);
    g_hash_table_unref(keep->by_id);
    cp_retention_free(keep->retention);
    g_array_unref(keep->to_drop);
    cp_store_unref(keep->store);
    g_free(keep);
}
