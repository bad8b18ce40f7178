/*
 * Reading everything, to find damage before it matters
 *
 * The verdict on a node covers all below it and is cached, so each chunk is
 * read once however many checkpoints share it.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "internal.h"

/* Report at most this many of the checkpoints that a cut catalog has lost. */
#define LOST_NAMED_MAX 10000

typedef struct Verify {
    CpStore *store;
    CpDamageFunc *damage;
    void *opaque;
    CpVerified *verified;

    CpChunkSet *good; /* blocks, nodes and manifests, to count each once */
    CpChunkSet *good_blocks;
    CpChunkSet *good_nodes;
    GHashTable *bad_nodes; /* reference -> why */
    uint8_t blocks[CP_MAP_FANOUT][CP_BLOCK_SIZE];
} Verify;

static void report(Verify *v, int64_t id, Error *err)
{
    v->damage(v->opaque, id, error_get_pretty(err));
    error_free(err);
}

static void approve(Verify *v, CpChunkSet *set, CpRef ref)
{
    cp_chunk_set_add(set, ref);
    v->verified->chunks += cp_chunk_set_add(v->good, ref);
}

static bool check_blocks(Verify *v, CpRef *refs, Error **errp)
{
    size_t count = 0;

    for (int i = 0; i < CP_MAP_FANOUT; i++) {
        if (cp_ref_is_chunk(refs[i]) &&
            !cp_chunk_set_has(v->good_blocks, refs[i])) {
            refs[count++] = refs[i];
        }
    }
    if (!cp_store_read_blocks(v->store, refs, count, v->blocks, errp)) {
        return false;
    }
    for (size_t i = 0; i < count; i++) {
        approve(v, v->good_blocks, refs[i]);
    }
    return true;
}

static bool check_tree(Verify *v, CpRef ref, int height, Error **errp)
{
    ERRP_GUARD();
    CpRef refs[CP_MAP_FANOUT];
    const char *why;
    bool ok;

    if (!cp_ref_is_chunk(ref) || cp_chunk_set_has(v->good_nodes, ref)) {
        return true;
    }
    why = g_hash_table_lookup(v->bad_nodes, GSIZE_TO_POINTER(ref));
    if (why) {
        error_setg(errp, "%s", why);
        return false;
    }

    ok = cp_node_read(v->store, ref, refs, errp) &&
         (height > 1 || check_blocks(v, refs, errp));
    for (int i = 0; ok && height > 1 && i < CP_MAP_FANOUT; i++) {
        ok = check_tree(v, refs[i], height - 1, errp);
    }
    if (ok) {
        approve(v, v->good_nodes, ref);
    } else {
        g_hash_table_insert(v->bad_nodes, GSIZE_TO_POINTER(ref),
                            g_strdup(error_get_pretty(*errp)));
    }
    return ok;
}

static bool check_checkpoint(Verify *v, const CpListed *listed, Error **errp)
{
    ERRP_GUARD();
    g_autoptr(CpManifest) manifest = cp_store_get_listed(v->store, listed,
                                                         errp);
    g_autoptr(GList) names = manifest ? cp_manifest_names(manifest) : NULL;

    for (GList *name = names; name; name = name->next) {
        const CpMapRoot *root = cp_manifest_map(manifest, name->data, NULL);

        if (!check_tree(v, root->ref, cp_map_height(root->size), errp)) {
            error_prepend(errp, "%s: ", (char *)name->data);
            return false;
        }
    }
    v->verified->chunks += manifest && cp_chunk_set_add(v->good,
                                                        listed->manifest);
    return manifest;
}

/* An overlay is only as good as the checkpoint that it lies on. */
static void check_held(Verify *v)
{
    Error *err = NULL;
    g_autoptr(GHashTable) holds = cp_holds_find(v->store, &err);
    GHashTableIter iter;
    void *id;

    if (!holds) {
        report(v, CP_NO_ID, err);
        return;
    }
    g_hash_table_iter_init(&iter, holds);
    while (g_hash_table_iter_next(&iter, &id, NULL)) {
        CpListed listed = { .id = GPOINTER_TO_SIZE(id) };
        CpSlot slot;

        if (!cp_catalog_get(v->store, listed.id, &slot, NULL) ||
            slot.type != CP_SLOT_DROPPED) {
            continue;
        }
        listed.manifest = slot.manifest;
        if (check_checkpoint(v, &listed, &err)) {
            v->verified->held++;
        } else {
            error_prepend(&err, "A file in " CP_OVERLAY_DIR "/ lies on the "
                          "pruned checkpoint %" PRId64 ", which cannot be "
                          "read: ", listed.id);
            report(v, CP_NO_ID, g_steal_pointer(&err));
        }
    }
}

static bool has_bad_header(CpStore *store, uint32_t number)
{
    g_autoptr(CpSegment) segment = NULL;

    cp_segments_close(store);
    segment = cp_segment_get(store, number, NULL);
    return segment && !cp_segment_header(segment);
}

static void check_segments(Verify *v)
{
    Error *err = NULL;
    g_autoptr(GArray) numbers = cp_segments_list(v->store, &err);

    if (!numbers) {
        report(v, CP_NO_ID, err);
        return;
    }
    for (unsigned i = 0; i < numbers->len; i++) {
        uint32_t number = g_array_index(numbers, uint32_t, i);
        /* Skip unused ones: a new segment may not have its header yet. */
        bool bad = cp_chunk_set_bits(v->good, number, false);

        /* Look twice, since a writer may be changing the header. */
        for (int look = 0; bad && look < 2; look++) {
            bad = has_bad_header(v->store, number);
        }
        if (bad) {
            cp_store_damaged(v->store, &err, "the header of segment %08x fails "
                             "its checksum", number);
            report(v, CP_NO_ID, g_steal_pointer(&err));
        }
    }
}

static void check_small_files(Verify *v)
{
    CpLive live = {};
    Error *err = NULL;

    if (v->store->header_damaged) {
        cp_store_damaged(v->store, &err, "one of the two copies of its header "
                         "fails its checksum");
        report(v, CP_NO_ID, g_steal_pointer(&err));
    }
    /* Only writers need that list, so a web server may well not have it. */
    if (v->store->fs->ops->write && cp_live_update(v->store, &live, &err) > 0 &&
        live.damaged && !live.voided) {
        cp_store_damaged(v->store, &err, "its list of live chunks is missing "
                         "or fails its checksum; a prune writes it anew");
    }
    if (err) {
        report(v, CP_NO_ID, err);
    }
    cp_chunk_set_free(live.chunks);
}

static void check_catalog_length(Verify *v)
{
    g_autoptr(Error) err = NULL;
    int64_t first, end;

    if (cp_catalog_check_length(v->store, &first, &end, &err)) {
        return;
    }
    for (int64_t id = MAX(first, end - LOST_NAMED_MAX); id < end; id++) {
        v->damage(v->opaque, id, error_get_pretty(err));
    }
}

bool cp_store_verify(CpStore *store, CpDamageFunc *damage, void *opaque,
                     CpProgressFunc *progress, CpVerified *verified,
                     Error **errp)
{
    g_autoptr(GArray) list = cp_store_list(store, errp);
    g_autoptr(CpChunkSet) good = cp_chunk_set_new();
    g_autoptr(CpChunkSet) good_blocks = cp_chunk_set_new();
    g_autoptr(CpChunkSet) good_nodes = cp_chunk_set_new();
    g_autoptr(GHashTable) bad_nodes = g_hash_table_new_full(NULL, NULL, NULL,
                                                            g_free);
    g_autofree Verify *v = g_new(Verify, 1);

    if (!list) {
        return false;
    }
    *v = (Verify) { store, damage, opaque, verified, good, good_blocks,
                    good_nodes, bad_nodes };
    *verified = (CpVerified) {};

    /* What is on the disk now counts, not what was read earlier. */
    if (store->fs->ops->bypass_cache) {
        store->fs->ops->bypass_cache(store->fs);
    }
    cp_segments_close(store);
    for (unsigned i = 0; i < list->len; i++) {
        const CpListed *listed = &g_array_index(list, CpListed, i);
        Error *err = NULL;

        if (check_checkpoint(v, listed, &err)) {
            verified->checkpoints++;
        } else if (cp_store_was_pruned(store, listed->id)) {
            error_free(err);
        } else {
            verified->checkpoints++;
            report(v, listed->id, err);
        }
        if (progress) {
            progress("Verifying", i + 1, list->len);
        }
    }
    if (store->fs->ops->list_dir) {
        check_held(v);
        check_catalog_length(v);
        check_segments(v);
    }
    check_small_files(v);
    return true;
}
