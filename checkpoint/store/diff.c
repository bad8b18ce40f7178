/*
 * Comparing two maps, skipping the subtrees that they share
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "internal.h"

#define READ_BATCH 256

typedef struct Diff {
    CpStore *store;
    uint64_t blocks;
    CpDiffFunc *fn;
    void *opaque;
    uint64_t calls; /* of @fn */
    /*
     * Pairs of subtrees that have turned out equal.  A crafted map can lead to
     * the same few nodes by more paths than could ever be walked.
     */
    GHashTable *equal;
} Diff;

typedef struct Changes {
    CpStore *store;
    CpSkipFunc *skip; /* or NULL */
    CpChangeFunc *fn;
    void *opaque;

    /* Changed blocks that are yet to be read */
    size_t count;
    uint64_t blocks[READ_BATCH];
    CpRef refs[READ_BATCH];
    uint8_t data[READ_BATCH][CP_BLOCK_SIZE];
} Changes;

static bool walk(Diff *diff, CpRef a, CpRef b, int height, uint64_t block,
                 Error **errp)
{
    CpRef in_a[CP_MAP_FANOUT], in_b[CP_MAP_FANOUT];
    const uint64_t pair[] = { a, b, height };
    g_autoptr(GBytes) key = NULL;
    uint64_t calls = diff->calls;

    if (a == b || block >= diff->blocks) {
        return true;
    }
    if (!height || (!cp_ref_is_chunk(a) && !cp_ref_is_chunk(b))) {
        diff->calls++;
        return diff->fn(diff->opaque, block,
                        MIN(cp_map_span(height), diff->blocks - block), a, b,
                        errp);
    }
    key = g_bytes_new(pair, sizeof(pair));
    if (g_hash_table_contains(diff->equal, key)) {
        return true;
    }
    if (!cp_node_read(diff->store, a, in_a, errp) ||
        !cp_node_read(diff->store, b, in_b, errp)) {
        return false;
    }
    for (int i = 0; i < CP_MAP_FANOUT; i++) {
        /* Most are equal, and a call has a large frame to clear. */
        if (in_a[i] != in_b[i] &&
            !walk(diff, in_a[i], in_b[i], height - 1,
                  block + i * cp_map_span(height - 1), errp)) {
            return false;
        }
    }
    /* If the map's end cut this pair short, no later call will look it up. */
    if (diff->calls == calls) {
        g_hash_table_add(diff->equal, g_steal_pointer(&key));
    }
    return true;
}

/* Make @root's reference that of its first subtree of @height. */
static bool descend(CpStore *store, CpMapRoot *root, int height, Error **errp)
{
    CpRef refs[CP_MAP_FANOUT];

    for (int h = cp_map_height(root->size); h > height; h--) {
        if (!cp_node_read(store, root->ref, refs, errp)) {
            return false;
        }
        root->ref = refs[0];
    }
    return true;
}

bool cp_map_diff(CpStore *store, CpMapRoot a, CpMapRoot b, CpDiffFunc *fn,
                 void *opaque, Error **errp)
{
    uint64_t size = MIN(a.size, b.size);
    g_autoptr(GHashTable) equal = g_hash_table_new_full(
        g_bytes_hash, g_bytes_equal, (GDestroyNotify)g_bytes_unref, NULL);
    Diff diff = {
        store, DIV_ROUND_UP(size, CP_BLOCK_SIZE), fn, opaque, .equal = equal,
    };
    int height = cp_map_height(size);

    return descend(store, &a, height, errp) &&
           descend(store, &b, height, errp) &&
           walk(&diff, a.ref, b.ref, height, 0, errp);
}

static bool flush_changes(Changes *c, Error **errp)
{
    size_t count = c->count;

    c->count = 0;
    if (!cp_store_read_blocks(c->store, c->refs, count, c->data, errp)) {
        return false;
    }
    for (size_t i = 0; i < count; i++) {
        if (!c->fn(c->opaque, c->blocks[i], 1, c->refs[i], c->data[i], errp)) {
            return false;
        }
    }
    return true;
}

static bool add_change(void *opaque, uint64_t block, uint64_t count, CpRef from,
                       CpRef to, Error **errp)
{
    Changes *c = opaque;

    if (!cp_ref_is_chunk(to)) {
        return flush_changes(c, errp) &&
               c->fn(c->opaque, block, count, to, NULL, errp);
    }
    if (c->skip && c->skip(c->opaque, block, to)) {
        return true;
    }
    c->blocks[c->count] = block;
    c->refs[c->count++] = to;
    return c->count < READ_BATCH || flush_changes(c, errp);
}

bool cp_map_read_some_changes(CpStore *store, CpMapRoot from, CpMapRoot to,
                              CpSkipFunc *skip, CpChangeFunc *fn, void *opaque,
                              Error **errp)
{
    g_autofree Changes *c = g_new(Changes, 1);

    c->store = store;
    c->skip = skip;
    c->fn = fn;
    c->opaque = opaque;
    c->count = 0;
    return cp_map_diff(store, from, to, add_change, c, errp) &&
           flush_changes(c, errp);
}

bool cp_map_read_changes(CpStore *store, CpMapRoot from, CpMapRoot to,
                         CpChangeFunc *fn, void *opaque, Error **errp)
{
    return cp_map_read_some_changes(store, from, to, NULL, fn, opaque, errp);
}
