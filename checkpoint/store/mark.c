/*
 * Finding the chunks that checkpoints need
 *
 * A node is read once however many checkpoints share it, and a block not at
 * all.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/util/array.h"
#include "qapi/error.h"
#include "qemu/bswap.h"
#include "internal.h"

#define SEGMENT_BYTES (CP_SEGMENT_CHUNKS / 8)

typedef struct Root {
    int64_t id;
    int64_t parent;
    CpRef manifest;
    CpSlotType type;
} Root;

static bool add_root(void *roots, const CpSlot *slot)
{
    Root root = { slot->id, slot->parent, slot->manifest, slot->type };

    if (slot->type != CP_SLOT_TAKEN) {
        g_array_append_val(roots, root);
    }
    return true;
}

/* Only segments that exist have bits, so a wild reference takes no memory. */
static void mark_chunk(CpMarks *marks, CpRef ref)
{
    if (cp_chunk_set_bits(marks->live, cp_ref_segment(ref), false)) {
        cp_chunk_set_add(marks->live, ref);
    }
}

static bool mark_tree(CpMarks *marks, CpRef ref, int height, Error **errp)
{
    CpRef refs[CP_MAP_FANOUT];

    if (!cp_ref_is_chunk(ref) ||
        (height && cp_chunk_set_has(marks->walked, ref))) {
        return true;
    }
    mark_chunk(marks, ref);
    if (!height) {
        return true;
    }
    if (!cp_node_read(marks->store, ref, refs, errp)) {
        return false;
    }
    cp_chunk_set_add(marks->walked, ref);
    for (int i = 0; i < CP_MAP_FANOUT; i++) {
        if (!mark_tree(marks, refs[i], height - 1, errp)) {
            return false;
        }
    }
    return true;
}

static bool mark_checkpoint(CpMarks *marks, const Root *root, Error **errp)
{
    CpListed listed = {
        .id = root->id,
        .damaged = root->type == CP_SLOT_DAMAGED,
        .manifest = root->manifest,
    };
    g_autoptr(CpManifest) manifest = NULL;
    GHashTableIter iter;
    void *value;

    if (!listed.damaged && cp_chunk_set_has(marks->walked, root->manifest)) {
        return true;
    }
    manifest = cp_store_get_listed(marks->store, &listed, errp);
    if (!manifest) {
        return false;
    }
    g_hash_table_iter_init(&iter, manifest->maps);
    while (g_hash_table_iter_next(&iter, NULL, &value)) {
        const CpMapRoot *map = &((CpMapEntry *)value)->root;

        if (!mark_tree(marks, map->ref, cp_map_height(map->size), errp)) {
            return false;
        }
    }
    cp_chunk_set_add(marks->walked, root->manifest);
    mark_chunk(marks, root->manifest);
    return true;
}

static bool mark_sources(CpMarks *marks, uint32_t number, CpChunkEntry *entries,
                         Error **errp)
{
    g_autoptr(CpSegment) segment = NULL;
    uint32_t length;

    if (!memcmp(cp_chunk_set_bits(marks->live, number, true),
                cp_chunk_set_bits(marks->followed, number, true),
                SEGMENT_BYTES)) {
        return true;
    }
    length = cp_chunk_set_end(marks->live, number);
    segment = cp_segment_get(marks->store, number, errp);
    if (!segment || !cp_segment_entries(segment, 0, length, entries, errp)) {
        return false;
    }
    /* Backwards, since a source in the same segment comes before its delta. */
    for (uint32_t i = length; i-- > 0;) {
        CpRef ref = cp_ref(number, i);

        if (cp_chunk_set_has(marks->live, ref) &&
            cp_chunk_set_add(marks->followed, ref) && entries[i].source) {
            mark_chunk(marks, le64_to_cpu(entries[i].source));
        }
    }
    return true;
}

static bool mark_all_sources(CpMarks *marks, Error **errp)
{
    g_autofree CpChunkEntry *entries = g_new(CpChunkEntry, CP_SEGMENT_CHUNKS);

    for (int depth = 0; depth < CP_DEPTH_MAX; depth++) {
        for (unsigned i = marks->segments->len; i-- > 0;) {
            uint32_t number = g_array_index(marks->segments, uint32_t, i);

            if (!mark_sources(marks, number, entries, errp)) {
                return false;
            }
        }
    }
    return true;
}

/* Has an earlier collection removed it?  Then no pin or overlay can save it. */
static bool was_collected(CpMarks *marks, const Root *root)
{
    return root->type == CP_SLOT_DROPPED && !marks->earlier.damaged &&
           root->manifest && !cp_live_has(&marks->earlier, root->manifest);
}

/*
 * In memory, collected slots go too.  First the others are made to lead past
 * them, so that whoever reads the oldest first finds the ancestry whole.
 */
static void erase_collected(CpMarks *marks, GArray *roots)
{
    g_autoptr(GHashTable) collected = g_hash_table_new(g_int64_hash,
                                                       g_int64_equal);

    FOR_EACH_ELEMENT(Root, root, roots) {
        const Root *parent = g_hash_table_lookup(collected, &root->parent);

        root->parent = parent ? parent->parent : root->parent;
        if (was_collected(marks, root)) {
            g_hash_table_insert(collected, &root->id, root);
        } else if (parent && !cp_catalog_set_parent(marks->store, root->id,
                                                    root->parent)) {
            return;
        }
    }
    FOR_EACH_ELEMENT(const Root, root, roots) {
        if (was_collected(marks, root)) {
            cp_catalog_erase(marks->store, root->id);
        }
    }
}

static void mark_spared(CpMarks *marks)
{
    FOR_EACH_ELEMENT(const CpRef, ref, marks->spared) {
        /* Another collection may have come first, and removed it. */
        if (cp_live_has(&marks->earlier, *ref)) {
            mark_chunk(marks, *ref);
        }
    }
}

static gboolean is_late_pin(void *id, void *unused, void *store)
{
    return cp_store_was_pruned(store, GPOINTER_TO_SIZE(id));
}

bool cp_mark(CpMarks *marks, CpProgressFunc *progress, Error **errp)
{
    ERRP_GUARD();
    g_autoptr(GArray) roots = g_array_new(false, false, sizeof(Root));
    g_autoptr(GHashTable) pins = NULL;
    g_autoptr(GHashTable) holds = NULL;

    /*
     * Read the catalog, pins, overlays and segments in this order, to miss
     * none: a valid pin was taken before the drop, an overlay was named before
     * its VM's pin ended, and a segment was created before the commit.
     */
    marks->slots = cp_scan_unsettled(marks->store, &marks->earlier, add_root,
                                     roots, errp);
    if (marks->slots < 0) {
        return false;
    }
    marks->slots_read = roots->len;
    pins = cp_pins_find(marks->store, errp);
    holds = pins ? cp_holds_find(marks->store, errp) : NULL;
    g_clear_pointer(&marks->segments, g_array_unref);
    marks->segments = holds ? cp_segments_list(marks->store, errp) : NULL;
    if (!marks->segments) {
        return false;
    }
    for (unsigned i = 0; i < marks->segments->len; i++) {
        cp_chunk_set_bits(marks->live,
                          g_array_index(marks->segments, uint32_t, i), true);
    }

    cp_segments_close(marks->store);
    g_array_set_size(marks->dropped, 0);
    g_array_set_size(marks->open, 0);
    marks->pinned = marks->held = 0;
    for (unsigned i = 0; i < roots->len; i++) {
        const Root *root = &g_array_index(roots, Root, i);
        bool pinned = g_hash_table_remove(pins, GSIZE_TO_POINTER(root->id));

        if (was_collected(marks, root)) {
            continue;
        }
        g_array_append_val(marks->open, root->id);
        if (root->type == CP_SLOT_DROPPED) {
            g_array_append_val(marks->dropped, root->id);
            if (pinned) {
                marks->pinned++;
            } else if (root->manifest &&
                       g_hash_table_contains(holds,
                                             GSIZE_TO_POINTER(root->id))) {
                marks->held++;
            } else {
                continue;
            }
        }
        if (!mark_checkpoint(marks, root, errp)) {
            error_prepend(errp, "No space can be given back while checkpoint %"
                          PRId64 " is kept and cannot be read: ", root->id);
            return false;
        }
        if (progress) {
            progress("Reading maps", i + 1, roots->len);
        }
    }
    if (marks->spared) {
        mark_spared(marks);
    }
    if (marks->store->fs->in_memory) {
        erase_collected(marks, roots);
    }
    g_hash_table_foreach_remove(pins, is_late_pin, marks->store);
    marks->unknown_pins = g_hash_table_size(pins) > 0;
    return mark_all_sources(marks, errp);
}
