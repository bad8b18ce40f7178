/*
 * Copying checkpoints to another store
 *
 * Each goes through a writer, as the difference from the nearest checkpoint
 * that both stores have.  So the source is read only where it is new, and the
 * destination deduplicates as it does for a VM.
 *
 * Over HTTP nothing can be pinned, and a VM with "keep" may prune a checkpoint
 * sooner than it can be fetched.  Most of its blocks are in the next ones too,
 * so those that have arrived are remembered, and each try gets further.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "internal.h"

/* Give up on the newest checkpoint after this many tries without progress. */
#define FUTILE_TRIES_MAX 20

typedef struct Job {
    CpCopy *copy;
    CpWriter *writer;
    CpCopyTarget target; /* the map being copied */
    /* The source's reference -> the destination's; NULL if it can be pinned */
    GHashTable *fetched;
    uint64_t reached; /* how many blocks this try has put */
    bool pruned; /* the last checkpoint tried was pruned before it was copied */
} Job;

/* One checkpoint, as each store has it. */
typedef struct Pair {
    CpManifest *source;
    CpManifest *dest;
} Pair;

static void pair_clear(Pair *pair)
{
    g_clear_pointer(&pair->source, cp_manifest_unref);
    g_clear_pointer(&pair->dest, cp_manifest_unref);
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Pair, pair_clear)

bool cp_copy_change(void *opaque, uint64_t block, uint64_t count, CpRef ref,
                    const void *data, Error **errp)
{
    CpCopyTarget *target = opaque;

    if (data) {
        cp_writer_put(target->writer, target->map, block, data);
    } else {
        cp_writer_fill(target->writer, target->map, block, count, ref);
    }
    if (target->progress) {
        target->progress(target->doing, block, target->blocks);
    }
    return cp_writer_check(target->writer, errp);
}

static bool put_fetched(void *opaque, uint64_t block, CpRef ref)
{
    Job *job = opaque;
    void *known = g_hash_table_lookup(job->fetched, GSIZE_TO_POINTER(ref));
    bool done = known && cp_writer_put_again(job->writer, job->target.map,
                                             block, GPOINTER_TO_SIZE(known));

    job->reached += done;
    return done;
}

static bool put_change(void *opaque, uint64_t block, uint64_t count, CpRef ref,
                       const void *data, Error **errp)
{
    Job *job = opaque;
    CpRef stored;
    uint64_t run;

    if (!cp_copy_change(&job->target, block, count, ref, data, errp)) {
        return false;
    }
    if (data && job->fetched &&
        cp_map_lookup(job->target.map, block, &stored, &run, NULL)) {
        g_hash_table_insert(job->fetched, GSIZE_TO_POINTER(ref),
                            GSIZE_TO_POINTER(stored));
        job->reached++;
    }
    return true;
}

static const CpMapRoot *root_like(const CpManifest *manifest, const char *name,
                                  const CpMapRoot *like)
{
    const CpMapRoot *root = manifest ? cp_manifest_map(manifest, name, NULL)
                                     : NULL;

    return root && root->size == like->size ? root : NULL;
}

static bool copy_map(Job *job, const char *name, const CpManifest *manifest,
                     const Pair *base, Error **errp)
{
    CpCopy *copy = job->copy;
    CpWriter *writer = job->writer;
    const CpMapRoot *root = cp_manifest_map(manifest, name, NULL);
    const CpMapRoot *from = root_like(base->source, name, root);
    const CpMapRoot *onto = root_like(base->dest, name, root);
    CpMapRoot zeros = { root->size, CP_REF_ZERO };

    if (copy->write_map && !manifest->standalone) {
        int done = copy->write_map(copy, writer, name, manifest, base->source,
                                   base->dest, errp);

        if (done) {
            return done > 0;
        }
    }
    job->target = (CpCopyTarget) {
        .writer = writer,
        .doing = "Copying a whole memory or disk",
        .blocks = root->size / CP_BLOCK_SIZE,
    };
    if (!from || !onto) {
        from = onto = &zeros;
        /* A whole map may take longer than all the differences together. */
        job->target.progress = copy->progress;
    }
    job->target.map = cp_writer_map(writer, name, *onto);
    return cp_map_read_some_changes(copy->source, *from, *root,
                                    job->fetched ? put_fetched : NULL,
                                    put_change, job, errp);
}

static bool copy_maps(Job *job, const CpManifest *manifest, const Pair *base,
                      Error **errp)
{
    g_autoptr(GList) names = cp_manifest_names(manifest);

    job->reached = 0;
    for (GList *name = names; name; name = name->next) {
        if (!copy_map(job, name->data, manifest, base, errp)) {
            cp_writer_start_over(job->writer);
            return false;
        }
    }
    return true;
}

/* A VM with "keep" drops checkpoints while the copy goes on. */
static bool may_pass_over(CpCopy *copy, int64_t id)
{
    return copy->whole_store && cp_store_was_pruned(copy->source, id);
}

static bool copy_checkpoint(Job *job, int64_t id, const Pair *base,
                            Error **errp)
{
    ERRP_GUARD();
    CpCopy *copy = job->copy;
    CpWriter *writer = job->writer;
    g_autoptr(CpManifest) manifest = cp_store_get(copy->source, id, errp);

    if (manifest && !copy_maps(job, manifest, base, errp) && base->source &&
        !cp_writer_failed(writer) &&
        cp_store_was_pruned(copy->source, base->source->id)) {
        g_clear_pointer(errp, error_free);
        copy_maps(job, manifest, &(Pair) {}, errp);
    }
    job->pruned = *errp && !cp_writer_failed(writer) && may_pass_over(copy, id);
    if (job->pruned) {
        g_clear_pointer(errp, error_free);
        return true;
    }
    if (!*errp) {
        manifest->standalone |= !!copy->write_map;
        manifest->uid |= 1;
        cp_writer_commit(writer, manifest, 0, errp);
    }
    if (*errp) {
        error_prepend(errp, "Cannot copy checkpoint %" PRId64 ": ", id);
        return false;
    }
    copy->copied++;
    copy->stored_bytes += manifest->stored_bytes;
    return true;
}

/* Without a base the copy only takes longer, so damage to one is no error. */
static void get_base(CpCopy *copy, int64_t id, Pair *base)
{
    if (id == CP_NO_ID) {
        return;
    }
    base->source = cp_store_get(copy->source, id, NULL);
    base->dest = cp_store_get(copy->dest, id, NULL);
    if (!base->source || !base->dest || !base->dest->pin ||
        base->source->uid != base->dest->uid ||
        base->dest->standalone != (base->source->standalone ||
                                   copy->write_map)) {
        pair_clear(base);
    }
}

static bool has_copy(GArray *dest, const CpListed *listed)
{
    const CpListed *there = cp_listed_find(dest, listed->id);

    return there && !there->damaged && there->uid == listed->uid;
}

/* False only if the two catalogs have different uids for @id's parent. */
static bool same_parent(CpCopy *copy, int64_t id)
{
    CpSlot slot, ours, theirs;

    return !cp_catalog_get(copy->source, id, &slot, NULL) ||
           slot.parent == CP_NO_ID ||
           !cp_catalog_get(copy->source, slot.parent, &ours, NULL) ||
           !cp_catalog_get(copy->dest, slot.parent, &theirs, NULL) ||
           !ours.uid || !theirs.uid || ours.uid == theirs.uid;
}

static bool check_dest(CpCopy *copy, int64_t id, uint32_t uid, Error **errp)
{
    CpSlot slot;

    if (!cp_catalog_get(copy->dest, id, &slot, errp)) {
        return false;
    }
    if (slot.type == CP_SLOT_TAKEN || (slot.uid && slot.uid != uid)) {
        error_setg(errp, "Store '%s' has given id %" PRId64 " to another "
                   "checkpoint; copy to a new folder", copy->dest->path, id);
        return false;
    }
    if (!same_parent(copy, id)) {
        error_setg(errp, "Store '%s' is of another run than checkpoint %" PRId64
                   "; copy to a new folder", copy->dest->path, id);
        return false;
    }
    if (slot.type == CP_SLOT_COMMITTED && copy->write_map &&
        !(slot.flags & CP_SLOT_STANDALONE)) {
        error_setg(errp, "Store '%s' has checkpoint %" PRId64 " already, but "
                   "without its backing images; copy to a new folder",
                   copy->dest->path, id);
        return false;
    }
    return true;
}

static bool check_id(CpCopy *copy, GArray *source, int64_t id, Error **errp)
{
    const CpListed *listed = cp_listed_find(source, id);

    if (!listed && may_pass_over(copy, id)) {
        return true;
    }
    if (!listed || listed->damaged) {
        g_autoptr(CpManifest) late = cp_store_get(copy->source, id, errp);

        if (late) {
            error_setg(errp, "Checkpoint %" PRId64 " was still being written; "
                       "try again", id);
        }
        return false;
    }
    return check_dest(copy, id, listed->uid, errp);
}

static bool note_newest(void *newest, const CpSlot *slot)
{
    if (slot->type == CP_SLOT_COMMITTED) {
        *(CpSlot *)newest = *slot;
    }
    return slot->type != CP_SLOT_COMMITTED;
}

/* The last checkpoint that was asked for is gone, so a later one stands in. */
static bool copy_newest(Job *job, Error **errp)
{
    CpCopy *copy = job->copy;
    uint64_t furthest = 0;

    for (int futile = 0; futile < FUTILE_TRIES_MAX; futile++) {
        CpSlot newest = {}, there;

        if (cp_catalog_scan(copy->source, true, note_newest, &newest,
                            errp) < 0 ||
            !cp_catalog_get(copy->dest, newest.id, &there, errp)) {
            return false;
        }
        if (!newest.type ||
            (there.type == CP_SLOT_COMMITTED && there.uid == newest.uid)) {
            return true;
        }
        if (!check_dest(copy, newest.id, newest.uid, errp) ||
            !copy_checkpoint(job, newest.id, &(Pair) {}, errp)) {
            return false;
        }
        if (!job->pruned) {
            return true;
        }
        if (job->reached > furthest) {
            furthest = job->reached;
            futile = 0;
        }
    }
    error_setg(errp, "Store '%s' is pruned faster than its changes can be "
               "read; give its VM a larger keep, or take a checkpoint with a "
               "label, which stays", copy->source->path);
    return false;
}

static bool copy_all(Job *job, GArray *source, GArray *dest, const int64_t *ids,
                     size_t count, Error **errp)
{
    CpCopy *copy = job->copy;
    /* For each of @source: itself or its nearest ancestor that @dest has. */
    g_autofree int64_t *common = g_new(int64_t, source->len);
    const CpListed *all = (CpListed *)source->data;
    int64_t last_common = CP_NO_ID;
    size_t next = 0;

    for (unsigned i = 0; i < source->len && next < count; i++) {
        const CpListed *ancestor = cp_listed_find(source, all[i].ancestor);
        bool wanted = all[i].id == ids[next];
        bool there = has_copy(dest, &all[i]);
        uint64_t copied = copy->copied;
        g_auto(Pair) base = {};

        common[i] = ancestor ? common[ancestor - all] : CP_NO_ID;
        if (wanted && !there) {
            get_base(copy, common[i] == CP_NO_ID ? last_common : common[i],
                     &base);
            if (!copy_checkpoint(job, all[i].id, &base, errp)) {
                return false;
            }
        }
        if (there || copy->copied > copied) {
            common[i] = last_common = all[i].id;
        }
        copy->skipped += wanted && there;
        next += wanted;
        if (copy->progress) {
            copy->progress("Copying", next, count);
        }
    }
    return true;
}

bool cp_store_copy(CpCopy *copy, const int64_t *ids, size_t count, Error **errp)
{
    g_autoptr(GArray) source = cp_store_list(copy->source, errp);
    g_autoptr(GArray) dest = source ? cp_store_list(copy->dest, errp) : NULL;
    g_autofree int64_t *still_there = g_new(int64_t, count);
    g_autoptr(GHashTable) fetched = copy->source->fs->ops->lock
                                    ? NULL : g_hash_table_new(NULL, NULL);
    Job job = { copy, .fetched = fetched };
    size_t left = 0;
    bool ok;

    if (!dest) {
        return false;
    }
    for (size_t i = 0; i < count; i++) {
        assert(i == 0 || ids[i - 1] < ids[i]);
        if (cp_listed_find(source, ids[i])) {
            still_there[left++] = ids[i];
        }
        if (!check_id(copy, source, ids[i], errp)) {
            return false;
        }
    }
    job.writer = cp_writer_new(copy->dest);
    cp_writer_compare_bytes(job.writer);
    ok = copy_all(&job, source, dest, still_there, left, errp);
    if (ok && count && copy->whole_store &&
        (job.pruned || !cp_listed_find(source, ids[count - 1]))) {
        ok = copy_newest(&job, errp);
    }
    cp_writer_free(job.writer);
    /* Sync even if nothing was copied: an earlier copy may have failed to. */
    return ok && cp_catalog_sync(copy->dest, errp);
}
