/*
 * Copying checkpoints to another store
 *
 * Each goes through a writer, as the difference from the nearest checkpoint
 * that both stores have.  So the source is read only where it is new, and the
 * destination deduplicates as it does for a VM.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "internal.h"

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

static const CpMapRoot *root_like(const CpManifest *manifest, const char *name,
                                  const CpMapRoot *like)
{
    const CpMapRoot *root = manifest ? cp_manifest_map(manifest, name, NULL)
                                     : NULL;

    return root && root->size == like->size ? root : NULL;
}

static bool copy_map(CpCopy *copy, CpWriter *writer, const char *name,
                     const CpManifest *manifest, const Pair *base, Error **errp)
{
    const CpMapRoot *root = cp_manifest_map(manifest, name, NULL);
    const CpMapRoot *from = root_like(base->source, name, root);
    const CpMapRoot *onto = root_like(base->dest, name, root);
    CpMapRoot zeros = { root->size, CP_REF_ZERO };
    CpCopyTarget target = { writer, .doing = "Copying a whole memory or disk",
                            .blocks = root->size / CP_BLOCK_SIZE };

    if (copy->write_map && !manifest->standalone) {
        int done = copy->write_map(copy, writer, name, manifest, base->source,
                                   base->dest, errp);

        if (done) {
            return done > 0;
        }
    }
    if (!from || !onto) {
        from = onto = &zeros;
        /* This one may take longer than all the others. */
        target.progress = copy->progress;
    }
    target.map = cp_writer_map(writer, name, *onto);
    return cp_map_read_changes(copy->source, *from, *root, cp_copy_change,
                               &target, errp);
}

/* A VM with "keep" drops checkpoints while the copy goes on. */
static bool may_pass_over(CpCopy *copy, int64_t id)
{
    return copy->whole_store && cp_store_was_pruned(copy->source, id);
}

static bool copy_checkpoint(CpCopy *copy, CpWriter *writer, int64_t id,
                            const Pair *base, Error **errp)
{
    ERRP_GUARD();
    g_autoptr(CpManifest) manifest = cp_store_get(copy->source, id, errp);
    g_autoptr(GList) names = manifest ? cp_manifest_names(manifest) : NULL;

    if (!manifest && may_pass_over(copy, id)) {
        g_clear_pointer(errp, error_free);
        return true;
    }
    for (GList *name = names; name && !*errp; name = name->next) {
        copy_map(copy, writer, name->data, manifest, base, errp);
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

/* As far as the catalogs tell; a dropped slot still does. */
static bool same_parent(CpCopy *copy, int64_t id)
{
    CpSlot slot, ours, theirs;

    return !cp_catalog_get(copy->source, id, &slot, NULL) ||
           slot.parent == CP_NO_ID ||
           !cp_catalog_get(copy->source, slot.parent, &ours, NULL) ||
           !cp_catalog_get(copy->dest, slot.parent, &theirs, NULL) ||
           !ours.uid || !theirs.uid || ours.uid == theirs.uid;
}

static bool check_id(CpCopy *copy, GArray *source, int64_t id, Error **errp)
{
    const CpListed *listed = cp_listed_find(source, id);
    CpSlot slot;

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
    if (!cp_catalog_get(copy->dest, id, &slot, errp)) {
        return false;
    }
    if (slot.type == CP_SLOT_TAKEN || (slot.uid && slot.uid != listed->uid)) {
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

static bool copy_all(CpCopy *copy, CpWriter *writer, GArray *source,
                     GArray *dest, const int64_t *ids, size_t count,
                     Error **errp)
{
    /* For each of @source, the nearest in its line that the other has too. */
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
            if (!copy_checkpoint(copy, writer, all[i].id, &base, errp)) {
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
    size_t left = 0;
    CpWriter *writer;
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
    writer = cp_writer_new(copy->dest);
    ok = copy_all(copy, writer, source, dest, still_there, left, errp);
    cp_writer_free(writer);
    /* What is there already may be from a copy that failed at its last sync. */
    return ok && cp_catalog_sync(copy->dest, errp);
}
