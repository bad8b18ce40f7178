/*
 * Giving space back, beside readers and writers
 *
 * This is mark and sweep.  Both run beside the writers.  Between them, writers
 * are locked out briefly, to mark what they have committed meanwhile and to
 * write the list of live chunks.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "internal.h"

/* Sets *@listed unless there was no room to list the live chunks. */
static bool list_live(CpMarks *marks, bool *listed, Error **errp)
{
    CpStore *store = marks->store;

    for (int attempt = 0; attempt < 2; attempt++) {
        Error *err = NULL;

        *listed = cp_live_write(store, marks->segments, marks->live, &err);
        if (*listed || !cp_errno_is_full(errno)) {
            error_propagate(errp, err);
            return *listed;
        }
        error_free(err);
        cp_store_set_reserve(store, false);
    }
    return cp_live_void(store, errp);
}

static bool decide(CpMarks *marks, bool *listed, Error **errp)
{
    CpStore *store = marks->store;
    g_autoptr(CpFile) lock = cp_lock_transactions(store, F_WRLCK, errp);

    if (!lock || !cp_mark(marks, NULL, errp)) {
        return false;
    }
    if (marks->unknown_pins) {
        cp_store_damaged(store, errp, "its catalog has lost a checkpoint that "
                         "is in use; end that VM first");
        return false;
    }
    /*
     * The drops must be durable before their chunks go.  They are written
     * again, since a failed sync may have discarded the earlier write.
     */
    if (!cp_store_drop(store, (int64_t *)marks->dropped->data,
                       marks->dropped->len, errp) ||
        !cp_catalog_sync(store, errp) || !list_live(marks, listed, errp)) {
        return false;
    }
    if (*listed) {
        cp_settled_note_collection(marks);
    }
    return true;
}

static bool collect(CpMarks *marks, CpCollection *collection, Error **errp)
{
    g_autoptr(CpFile) lock = NULL;
    bool listed = false;

    if (cp_live_update(marks->store, &marks->earlier, errp) < 0 ||
        !cp_mark(marks, collection->progress, errp) ||
        !decide(marks, &listed, errp) ||
        !cp_dir_sync(marks->store, ".", errp) ||
        !cp_sweep(marks, collection, errp)) {
        return false;
    }
    /* There may be room now, and the marks still hold for their segments. */
    lock = listed ? NULL : cp_lock_transactions(marks->store, F_WRLCK, NULL);
    if (lock) {
        cp_live_write(marks->store, marks->segments, marks->live, NULL);
    }
    collection->pinned = marks->pinned;
    collection->held = marks->held;
    collection->catalog_bytes = marks->slots_read * sizeof(CpSlot);
    return true;
}

bool cp_store_collect(CpStore *store, CpCollection *collection, Error **errp)
{
    g_autoptr(GArray) dropped = g_array_new(false, false, sizeof(int64_t));
    g_autoptr(GArray) open = g_array_new(false, false, sizeof(int64_t));
    g_autoptr(CpChunkSet) live = cp_chunk_set_new();
    g_autoptr(CpChunkSet) followed = cp_chunk_set_new();
    g_autoptr(CpChunkSet) walked = cp_chunk_set_new();
    g_autoptr(CpFile) lock = NULL;
    CpMarks marks = {
        .store = store,
        .spared = collection->spared,
        .live = live,
        .followed = followed,
        .walked = walked,
        .dropped = dropped,
        .open = open,
    };
    Error *err = NULL;
    bool ok;

    collection->live_bytes = collection->stuck_segments = 0;
    collection->pinned = collection->held = collection->catalog_bytes = 0;
    if (!cp_store_check_writable(store, errp) ||
        !cp_store_check_present(store, NULL, errp)) {
        return false;
    }
    lock = cp_lock(store, F_WRLCK, CP_LOCK_COLLECT, collection->wait, &err);
    if (!lock && errno == EAGAIN) {
        error_free(err);
        return true;
    }
    if (!lock) {
        error_propagate(errp, err);
        return false;
    }
    ok = collect(&marks, collection, errp);
    cp_store_set_reserve(store, true);
    g_clear_pointer(&marks.segments, g_array_unref);
    cp_chunk_set_free(marks.earlier.chunks);
    return ok;
}

/* A file that has just been removed takes nothing. */
static int64_t usage_of(CpStore *store, const char *name)
{
    g_autoptr(CpFile) file = cp_file_open(store, name, O_RDONLY, NULL);

    return file ? MAX(file->ops->disk_usage(file->handle), 0) : 0;
}

static int64_t usage_of_overlays(CpStore *store)
{
    g_autoptr(GPtrArray) names = cp_dir_list(store, CP_OVERLAY_DIR, NULL);
    int64_t bytes = 0;

    for (unsigned i = 0; names && i < names->len; i++) {
        const char *name = names->pdata[i];
        g_autofree char *path = g_build_filename(CP_OVERLAY_DIR, name, NULL);

        bytes += *name == '.' ? 0 : usage_of(store, path);
    }
    return bytes;
}

int64_t cp_store_disk_usage(CpStore *store, Error **errp)
{
    g_autoptr(GArray) segments = store->fs->ops->list_dir ||
                                 cp_store_check_writable(store, errp)
                                 ? cp_segments_list(store, errp) : NULL;
    int64_t bytes;

    if (!segments) {
        return -1;
    }
    bytes = usage_of(store, CP_HEADER_FILE) + usage_of(store, CP_CATALOG_FILE) +
            usage_of(store, CP_LIVE_FILE) + usage_of(store, CP_RESERVE_FILE) +
            usage_of(store, CP_LEDGER_FILE) + usage_of_overlays(store);
    for (unsigned i = 0; i < segments->len; i++) {
        g_autofree char *name = cp_segment_name(g_array_index(segments,
                                                              uint32_t, i));

        bytes += usage_of(store, name);
    }
    return bytes;
}
