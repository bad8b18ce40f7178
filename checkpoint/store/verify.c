/*
 * Reading everything, to find damage before it matters
 *
 * The verdict on a node covers all below it and is kept, so each chunk is read
 * once however many checkpoints share it.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/bswap.h"
#include "internal.h"

#define LOST_NAMED_MAX 10000

typedef struct Verify {
    CpStore *store;
    CpDamageFunc *damage;
    void *opaque;
    CpVerified *verified;

    CpChunkSet *good_blocks;
    CpChunkSet *good_nodes;
    GHashTable *bad_nodes; /* reference -> why */
    GArray *suspects; /* segments whose header did not read right */
    uint8_t blocks[CP_MAP_FANOUT][CP_BLOCK_SIZE];
} Verify;

static void report(Verify *v, int64_t id, Error *err)
{
    v->damage(v->opaque, id, error_get_pretty(err));
    error_free(err);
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
        v->verified->chunks += cp_chunk_set_add(v->good_blocks, refs[i]);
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
        v->verified->chunks += cp_chunk_set_add(v->good_nodes, ref);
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
    v->verified->chunks += !!manifest;
    return manifest;
}

/* Returns the number of slots that the segments have heard of. */
static int64_t check_segments(Verify *v)
{
    Error *err = NULL;
    g_autoptr(GArray) numbers = cp_segments_list(v->store, &err);
    uint64_t slots = 0;

    if (!numbers) {
        report(v, CP_NO_ID, err);
        return 0;
    }
    cp_segments_close(v->store);
    for (unsigned i = 0; i < numbers->len; i++) {
        uint32_t number = g_array_index(numbers, uint32_t, i);
        g_autoptr(CpSegment) segment = cp_segment_get(v->store, number, NULL);

        if (segment && cp_segment_header(segment)) {
            slots = MAX(slots, le64_to_cpu(cp_segment_header(segment)->slots));
        } else if (segment) {
            g_array_append_val(v->suspects, number);
        }
    }
    return MIN(slots, CP_ID_LIMIT);
}

/* A writer that is starting, or that crashed as it did, has left no header. */
static void check_suspects(Verify *v)
{
    cp_segments_close(v->store);
    for (unsigned i = 0; i < v->suspects->len; i++) {
        uint32_t number = g_array_index(v->suspects, uint32_t, i);
        g_autoptr(CpSegment) segment = cp_segment_get(v->store, number, NULL);
        Error *err = NULL;

        if (segment && !cp_segment_header(segment) &&
            (cp_chunk_set_bits(v->good_blocks, number, false) ||
             cp_chunk_set_bits(v->good_nodes, number, false))) {
            cp_store_damaged(v->store, &err, "the header of segment %08x fails "
                             "its checksum", number);
            report(v, CP_NO_ID, err);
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

static bool stop_at_once(void *opaque, const CpSlot *slot)
{
    return false;
}

static void check_catalog_length(Verify *v, int64_t expected)
{
    int64_t slots = cp_catalog_scan(v->store, true, stop_at_once, NULL, NULL);

    for (int64_t id = MAX(slots, expected - LOST_NAMED_MAX);
         slots >= 0 && id < expected; id++) {
        Error *err = NULL;

        cp_store_damaged(v->store, &err, "its catalog is cut short, and has "
                         "lost checkpoints %" PRId64 " to %" PRId64, slots,
                         expected - 1);
        report(v, id, err);
    }
}

bool cp_store_verify(CpStore *store, CpDamageFunc *damage, void *opaque,
                     CpProgressFunc *progress, CpVerified *verified,
                     Error **errp)
{
    g_autoptr(GArray) list = cp_store_list(store, errp);
    g_autoptr(CpChunkSet) good_blocks = cp_chunk_set_new();
    g_autoptr(CpChunkSet) good_nodes = cp_chunk_set_new();
    g_autoptr(GHashTable) bad_nodes = g_hash_table_new_full(NULL, NULL, NULL,
                                                            g_free);
    g_autoptr(GArray) suspects = g_array_new(false, false, sizeof(uint32_t));
    g_autofree Verify *v = g_new(Verify, 1);

    if (!list) {
        return false;
    }
    *v = (Verify) { store, damage, opaque, verified, good_blocks, good_nodes,
                    bad_nodes, suspects };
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
            /* A prune got there first. */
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
        check_catalog_length(v, check_segments(v));
        check_suspects(v);
    }
    check_small_files(v);
    return true;
}
