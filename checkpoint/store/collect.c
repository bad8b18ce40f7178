/*
 * Giving space back, beside readers and writers
 *
 * Writers are held off only while the marks catch up with what they committed
 * meanwhile and the result is written down.  The long steps, the first marking
 * and the sweep, run beside them.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "internal.h"

/* Sets *@listed unless there was no room to list the live chunks. */
static bool decide(CpMarks *marks, bool *listed, Error **errp)
{
    ERRP_GUARD();
    CpStore *store = marks->store;
    g_autoptr(CpFile) lock = cp_lock_transactions(store, F_WRLCK, errp);

    /* The drops must be durable before their chunks go. */
    if (!lock || !cp_mark(marks, NULL, errp) || !cp_catalog_sync(store, errp)) {
        return false;
    }
    *listed = cp_live_write(store, marks->segments, marks->live, errp);
    if (!*listed && cp_errno_is_full(errno)) {
        g_clear_pointer(errp, error_free);
        cp_store_keep_reserve(store, false);
        *listed = cp_live_write(store, marks->segments, marks->live, errp);
    }
    if (!*listed && cp_errno_is_full(errno)) {
        g_clear_pointer(errp, error_free);
        return cp_live_void(store, errp);
    }
    return *listed;
}

/* The marks are still right for the segments that they cover. */
static void list_after_all(CpMarks *marks)
{
    g_autoptr(CpFile) lock = cp_lock_transactions(marks->store, F_WRLCK, NULL);

    if (lock) {
        cp_live_write(marks->store, marks->segments, marks->live, NULL);
    }
}

static bool collect(CpMarks *marks, CpCollection *collection, Error **errp)
{
    bool listed;

    if (!cp_mark(marks, collection->progress, errp) ||
        !decide(marks, &listed, errp) ||
        !cp_dir_sync(marks->store, ".", errp) ||
        !cp_sweep(marks, collection, errp)) {
        return false;
    }
    if (!listed) {
        list_after_all(marks);
    }
    collection->pinned = marks->pinned;
    return true;
}

bool cp_store_collect(CpStore *store, CpCollection *collection, Error **errp)
{
    ERRP_GUARD();
    g_autoptr(CpChunkSet) live = cp_chunk_set_new();
    g_autoptr(CpChunkSet) expanded = cp_chunk_set_new();
    g_autoptr(CpChunkSet) walked = cp_chunk_set_new();
    g_autoptr(CpFile) lock = NULL;
    CpMarks marks = {
        .store = store,
        .live = live,
        .expanded = expanded,
        .walked = walked,
    };
    bool ok;

    if (!cp_store_check_writable(store, errp)) {
        return false;
    }
    lock = cp_lock(store, F_WRLCK, CP_LOCK_COLLECT, collection->wait, errp);
    if (!lock) {
        if (errno == EAGAIN) {
            g_clear_pointer(errp, error_free);
        }
        return !*errp;
    }
    ok = collect(&marks, collection, errp);
    cp_store_keep_reserve(store, true);
    g_clear_pointer(&marks.segments, g_array_unref);
    return ok;
}

/* A file that has just been removed takes nothing. */
static int64_t usage_of(CpStore *store, const char *name)
{
    g_autoptr(CpFile) file = cp_file_open(store, name, O_RDONLY, NULL);

    return file ? MAX(file->ops->disk_usage(file->handle), 0) : 0;
}

int64_t cp_store_disk_usage(CpStore *store, Error **errp)
{
    g_autoptr(GArray) segments = cp_store_check_writable(store, errp)
                                 ? cp_segments_list(store, errp) : NULL;
    int64_t bytes;

    if (!segments) {
        return -1;
    }
    bytes = usage_of(store, CP_HEADER_FILE) + usage_of(store, CP_CATALOG_FILE) +
            usage_of(store, CP_LIVE_FILE) + usage_of(store, CP_RESERVE_FILE);
    for (unsigned i = 0; i < segments->len; i++) {
        g_autofree char *name = cp_segment_name(g_array_index(segments,
                                                              uint32_t, i));

        bytes += usage_of(store, name);
    }
    return bytes;
}
