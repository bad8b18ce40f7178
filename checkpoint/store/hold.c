/*
 * Holds: overlay files that retain the checkpoint below them
 *
 * A pin ends with its process.  An overlay outlives its VM, and is of no use
 * without the checkpoint below it, so its name alone keeps that one's chunks.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/cutils.h"
#include "internal.h"

GHashTable *cp_holds_find(CpStore *store, Error **errp)
{
    g_autoptr(GHashTable) holds = g_hash_table_new(NULL, NULL);
    Error *err = NULL;
    g_autoptr(GPtrArray) names = cp_dir_list(store, CP_OVERLAY_DIR, &err);

    if (err && errno != ENOENT) {
        error_propagate(errp, err);
        return NULL;
    }
    error_free(err);
    for (unsigned i = 0; names && i < names->len; i++) {
        const char *name = names->pdata[i], *rest;
        uint64_t id;

        if (g_ascii_isdigit(*name) && !qemu_strtou64(name, &rest, 10, &id) &&
            *rest == '-' && id < CP_ID_LIMIT &&
            !g_str_has_suffix(rest, CP_NEW_SUFFIX)) {
            g_hash_table_add(holds, GSIZE_TO_POINTER(id));
        }
    }
    return g_steal_pointer(&holds);
}

bool cp_is_held(CpStore *store, const CpSlot *slot)
{
    g_autoptr(GHashTable) holds = NULL;
    CpLive live = {};
    bool held;

    if (slot->type != CP_SLOT_DROPPED || !cp_ref_is_chunk(slot->manifest)) {
        return false;
    }
    /* A web server lists no folder, so only reading can tell. */
    if (!store->fs->ops->list_dir) {
        return true;
    }
    holds = cp_holds_find(store, NULL);
    if (!holds || cp_live_update(store, &live, NULL) < 0) {
        return false;
    }
    /* An overlay that was named after a collection has not saved the chunks. */
    held = g_hash_table_contains(holds, GSIZE_TO_POINTER(slot->id)) &&
           (live.damaged || cp_live_has(&live, slot->manifest));
    cp_chunk_set_free(live.chunks);
    return held;
}
