/*
 * Dirty bitmaps on the images that the guest writes to
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block_int.h"
#include "block/dirty-bitmap.h"
#include "disks.h"

static void untrack(Notifier *notifier, void *unused)
{
    CpTracker *tracker = container_of(notifier, CpTracker, untrack);

    notifier_remove(&tracker->untrack);
    g_clear_pointer(&tracker->bitmap, bdrv_release_dirty_bitmap);
    tracker->top = NULL;
}

static void tracker_free(void *opaque)
{
    CpTracker *tracker = opaque;

    if (tracker->bitmap) {
        untrack(&tracker->untrack, NULL);
    }
    g_free(tracker->backing_stamp);
    g_free(tracker);
}

/* A drive's name -> CpTracker */
static GHashTable *trackers(void)
{
    return cp_session_get("trackers") ?:
           cp_session_set("trackers",
                          g_hash_table_new_full(g_str_hash, g_str_equal, g_free,
                                                tracker_free),
                          (GDestroyNotify)g_hash_table_unref);
}

CpTracker *cp_tracker_get(const CpDisk *disk, const char *backing_stamp,
                          Error **errp)
{
    CpTracker *tracker = g_hash_table_lookup(trackers(), disk->name);
    BdrvDirtyBitmap *bitmap;

    if (tracker && tracker->top == disk->top &&
        !g_strcmp0(tracker->backing_stamp, backing_stamp)) {
        return tracker;
    }

    bitmap = bdrv_create_dirty_bitmap(disk->top, CP_BLOCK_SIZE, NULL, errp);
    if (!bitmap) {
        return NULL;
    }
    tracker = g_new(CpTracker, 1);
    *tracker = (CpTracker) {
        .bitmap = bitmap,
        .top = disk->top,
        .backing_stamp = g_strdup(backing_stamp),
        .untrack.notify = untrack,
    };
    notifier_list_add(&disk->top->untrack_notifiers, &tracker->untrack);
    g_hash_table_insert(trackers(), g_strdup(disk->name), tracker);
    return tracker;
}

CpTracker *cp_tracker_find(const CpDisk *disk)
{
    CpTracker *tracker = cp_session()
                         ? g_hash_table_lookup(trackers(), disk->name) : NULL;
    g_autoptr(CpBacking) backing = NULL;
    const char *stamp;

    if (!tracker || tracker->top != disk->top || !tracker->has_baseline) {
        return NULL;
    }
    backing = cp_backing_describe(disk->backing);
    stamp = backing ? backing->stamp : NULL;
    return g_strcmp0(tracker->backing_stamp, stamp) ? NULL : tracker;
}

static gboolean is_gone(void *name, void *tracker, void *disks)
{
    CpDisk *disk = cp_disks_find(disks, name);

    return !disk || !disk->layers->len;
}

void cp_trackers_drop_unused(GPtrArray *disks)
{
    g_hash_table_foreach_remove(trackers(), is_gone, disks);
}
