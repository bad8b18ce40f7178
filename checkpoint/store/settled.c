/*
 * Sparing a collection the slots that earlier ones have dealt with
 *
 * The catalog has a slot for every id ever taken, and in a long run nearly all
 * of them are dropped and collected.  So a collection notes which are not, and
 * the next in this process reads only those and the new ones.
 *
 * A copy can bring a collected checkpoint back, and must not be missed.  It has
 * to store the manifest anew, and after a collection every writer starts a new
 * segment.  So the note holds for as long as all new segments are our own.  Our
 * own copies are added to it.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/util/array.h"
#include "qemu/lockable.h"
#include "internal.h"

struct CpSettled {
    int64_t slots; /* all below this are settled, except for @open */
    GArray *open; /* of int64_t, ascending */
    uint64_t limit; /* as in CpLive */
    GHashTable *own_segments; /* that this CpStore has created since */
};

static void replace(CpStore *store, CpSettled *settled)
{
    g_autofree CpSettled *old = store->settled;

    if (old) {
        g_array_unref(old->open);
        g_hash_table_unref(old->own_segments);
    }
    store->settled = settled;
}

void cp_settled_forget(CpStore *store)
{
    QEMU_LOCK_GUARD(&store->lock);
    replace(store, NULL);
}

void cp_settled_note_collection(const CpMarks *marks)
{
    GArray *segments = marks->segments;
    CpSettled *settled = g_new(CpSettled, 1);

    *settled = (CpSettled) {
        .slots = marks->slots,
        .open = g_array_copy(marks->open),
        .limit = segments->len
                 ? g_array_index(segments, uint32_t, segments->len - 1) + 1ULL
                 : 1,
        .own_segments = g_hash_table_new(NULL, NULL),
    };
    QEMU_LOCK_GUARD(&marks->store->lock);
    replace(marks->store, settled);
}

void cp_settled_note_segment(CpStore *store, uint32_t number)
{
    QEMU_LOCK_GUARD(&store->lock);
    if (store->settled) {
        g_hash_table_add(store->settled->own_segments,
                         GUINT_TO_POINTER(number));
    }
}

void cp_settled_note_commit(CpStore *store, int64_t id)
{
    g_autoptr(GArray) old = NULL;
    unsigned at = 0;

    QEMU_LOCK_GUARD(&store->lock);
    if (!store->settled || id >= store->settled->slots) {
        return;
    }
    /* A collection in another thread may be reading the old array. */
    old = store->settled->open;
    store->settled->open = g_array_copy(old);
    while (at < old->len && g_array_index(old, int64_t, at) < id) {
        at++;
    }
    if (at == old->len || g_array_index(old, int64_t, at) != id) {
        g_array_insert_val(store->settled->open, at, id);
    }
}

/* A reference to the open ids below *@slots, or NULL if the note is no use. */
static GArray *recall(CpStore *store, const CpLive *live, GArray *segments,
                      int64_t *slots)
{
    const CpSettled *settled;

    QEMU_LOCK_GUARD(&store->lock);
    settled = store->settled;
    if (!settled || live->limit != settled->limit) {
        return NULL;
    }
    FOR_EACH_ELEMENT(const uint32_t, number, segments) {
        if (*number >= settled->limit &&
            !g_hash_table_contains(settled->own_segments,
                                   GUINT_TO_POINTER(*number))) {
            return NULL;
        }
    }
    *slots = settled->slots;
    return g_array_ref(settled->open);
}

int64_t cp_scan_unsettled(CpStore *store, const CpLive *live, CpSlotFunc *fn,
                          void *opaque, Error **errp)
{
    g_autoptr(GArray) segments = cp_segments_list(store, errp);
    int64_t first = 0;
    g_autoptr(GArray) open = segments ? recall(store, live, segments, &first)
                                      : NULL;

    return segments ? cp_catalog_scan_some(store, open, first, fn, opaque, errp)
                    : -1;
}
