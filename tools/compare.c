/*
 * Comparing contents, and reading them only where references cannot tell
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/cutils.h"
#include "guest.h"
#include "output.h"

#define BATCH 256

typedef struct Comparison {
    const Disk *a, *b;
    uint64_t size; /* of the smaller */
    GArray *extents;

    /* Only if their backing images are not the same */
    CpMap *map; /* of @a */
    uint64_t done; /* blocks */

    /* What @b has from block @first on, for comparing @a's blocks with it */
    uint64_t first;
    uint8_t *b_data; /* NULL for zeros */
} Comparison;

static void add_bytes(Comparison *c, uint64_t start, uint64_t end)
{
    Extent *last = c->extents->len
                   ? &g_array_index(c->extents, Extent, c->extents->len - 1)
                   : NULL;
    Extent extent = { start, end - start };

    if (last && last->offset + last->length == start) {
        last->length += extent.length;
    } else if (extent.length) {
        g_array_append_val(c->extents, extent);
    }
}

static void add_block(Comparison *c, uint64_t block)
{
    add_bytes(c, block * CP_BLOCK_SIZE,
              MIN((block + 1) * CP_BLOCK_SIZE, c->size));
}

static bool save_b(void *opaque, uint64_t block, uint64_t count, CpRef ref,
                   const void *data, Error **errp)
{
    Comparison *c = opaque;

    if (data) {
        c->b_data = c->b_data ?: g_malloc0(BATCH * CP_BLOCK_SIZE);
        memcpy(c->b_data + (block - c->first) * CP_BLOCK_SIZE, data,
               CP_BLOCK_SIZE);
    }
    return true;
}

static bool compare_with_b(void *opaque, uint64_t block, uint64_t count,
                           CpRef ref, const void *data, Error **errp)
{
    Comparison *c = opaque;

    for (uint64_t i = block; (data || c->b_data) && i < block + count; i++) {
        size_t size = MIN(CP_BLOCK_SIZE, c->size - i * CP_BLOCK_SIZE);
        size_t offset = (i - c->first) * CP_BLOCK_SIZE;
        const void *other = c->b_data ? c->b_data + offset : NULL;

        if (data && other ? memcmp(data, other, size)
                          : !buffer_is_zero(data ?: other, size)) {
            add_block(c, i);
        }
    }
    show_progress("Comparing", block * CP_BLOCK_SIZE, c->size);
    return true;
}

/* Give @fn what @ref means in @disk. */
static bool read_ref(Comparison *c, const Disk *disk, uint64_t block,
                     uint64_t count, CpRef ref, CpChangeFunc *fn, Error **errp)
{
    uint8_t data[CP_BLOCK_SIZE];

    if (ref == CP_REF_BACKING) {
        return disk_read_backing(disk, block, count, fn, c, errp);
    }
    if (ref == CP_REF_ZERO) {
        return fn(c, block, count, ref, NULL, errp);
    }
    return cp_store_read_blocks(disk->guest->store, &ref, 1, data, errp) &&
           fn(c, block, 1, ref, data, errp);
}

static bool compare_contents(Comparison *c, uint64_t block, uint64_t count,
                             CpRef a, CpRef b, Error **errp)
{
    uint64_t batch = b == CP_REF_ZERO ? count : BATCH;
    bool ok = true;

    for (c->first = block; ok && c->first < block + count; c->first += batch) {
        uint64_t n = MIN(batch, block + count - c->first);

        ok = read_ref(c, c->b, c->first, n, b, save_b, errp) &&
             read_ref(c, c->a, c->first, n, a, compare_with_b, errp);
        g_clear_pointer(&c->b_data, g_free);
    }
    return ok;
}

/* Up to block @end the references are equal, but may mean different images. */
static bool catch_up(Comparison *c, uint64_t end, Error **errp)
{
    while (c->map && c->done < end) {
        uint64_t run;
        CpRef ref;

        if (!cp_map_lookup(c->map, c->done, &ref, &run, errp)) {
            return false;
        }
        run = MIN(run, end - c->done);
        if (ref == CP_REF_BACKING &&
            !compare_contents(c, c->done, run, ref, ref, errp)) {
            return false;
        }
        c->done += run;
    }
    return true;
}

static bool compare_refs(void *opaque, uint64_t block, uint64_t count, CpRef a,
                         CpRef b, Error **errp)
{
    Comparison *c = opaque;
    bool equal;

    if (!catch_up(c, block, errp)) {
        return false;
    }
    c->done = block + count;
    /* The smaller disk's last chunk is padded, so only its start counts. */
    if (a == CP_REF_BACKING || b == CP_REF_BACKING ||
        c->done * CP_BLOCK_SIZE > c->size) {
        return compare_contents(c, block, count, a, b, errp);
    }
    if (!cp_store_blocks_equal(c->a->guest->store, a, b, &equal, errp)) {
        return false;
    }
    if (!equal) {
        add_block(c, block);
    }
    show_progress("Comparing", block * CP_BLOCK_SIZE, c->size);
    return true;
}

GArray *compare_disks(const Disk *a, const Disk *b, Error **errp)
{
    CpStore *store = a->guest->store;
    g_autoptr(GArray) extents = g_array_new(false, false, sizeof(Extent));
    g_autoptr(CpMap) map = disk_same_backing(a, b)
                           ? NULL : cp_map_open(store, a->root);
    Comparison c = { a, b, MIN(a->root.size, b->root.size), extents, map };

    if (!cp_map_diff(store, a->root, b->root, compare_refs, &c, errp) ||
        !catch_up(&c, DIV_ROUND_UP(c.size, CP_BLOCK_SIZE), errp)) {
        return NULL;
    }
    add_bytes(&c, c.size, MAX(a->root.size, b->root.size));
    return g_steal_pointer(&extents);
}
