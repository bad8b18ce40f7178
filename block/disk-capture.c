/*
 * Capturing disks
 *
 * Passes read the dirty blocks while the guest runs, and the pause reads the
 * rest.  A block's bit is cleared before it is read; a write sets it when it
 * completes, so one that overlaps the read makes us read the block again.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block_int.h"
#include "block/dirty-bitmap.h"
#include "checkpoint/capture.h"
#include "checkpoint/disks.h"
#include "checkpoint/limits.h"
#include "checkpoint/loop.h"
#include "qapi/error.h"
#include "qemu/hbitmap.h"
#include "qemu/memalign.h"
#include "qemu/units.h"
#include "system/block-backend.h"

#define READ_SIZE (1 * MiB)
/* What may wait for the worker before we do. */
#define BACKLOG (16 * MiB)
/* Smaller extents are read without asking whether they are zero. */
#define ASK_SIZE (256 * KiB)
#define BLOCK_US 20

typedef struct Disk {
    const CpDisk *disk;
    CpDrive *drive; /* its part of the description */
    BlockBackend *base_reader; /* if the digest is yet to be made */
    bool base_changed;

    /* If writable */
    BlockBackend *reader;
    CpTracker *tracker;
    CpMap *map;
    unsigned unscanned; /* layers, from the top, that @map knows nothing of */
    HBitmap *done;
} Disk;

typedef struct DiskCapture {
    CpCapture *cap;
    GPtrArray *list;
    Disk *disks;
    bool frozen;
    Error *err; /* of the pass in the pause */
} DiskCapture;

typedef struct Extent {
    CpWriter *writer;
    CpMap *map;
    uint64_t block;
    uint64_t count;
    uint8_t *data; /* NULL for zeros */
} Extent;

#define FOR_EACH_DISK(d, dc) \
    for (Disk *d = (dc)->disks; d < (dc)->disks + (dc)->list->len; d++)

static bool disks_check(Error **errp)
{
    g_autoptr(GPtrArray) list = cp_disks(errp);

    if (list && list->len > CP_DRIVES_LIMIT) {
        error_setg(errp, "Checkpoints are limited to %d drives, and this VM "
                   "has %u", CP_DRIVES_LIMIT, list->len);
        return false;
    }
    for (unsigned i = 0; list && i < list->len; i++) {
        const CpDisk *disk = list->pdata[i];

        if (disk->size > CP_DISK_LIMIT) {
            error_setg(errp, "Checkpoints are limited to drives of %" PRId64
                       " TiB, and '%s' is larger", CP_DISK_LIMIT / TiB,
                       disk->name);
            return false;
        }
    }
    return list;
}

/* Start from the nearest map that the store has, and note what it lacks. */
static void open_map(CpCapture *cap, Disk *d)
{
    const CpDisk *disk = d->disk;
    const CpMapRoot *root = cp_capture_base(cap, disk->map_name, disk->size);
    CpMapRoot empty = { disk->size, disk->base ? CP_REF_BACKING : CP_REF_ZERO };

    if (!root || !d->tracker->has_baseline) {
        d->tracker->has_baseline = false;
        d->unscanned = disk->layers->len;
        root = cp_image_root(disk->layers->pdata[d->unscanned - 1], cap->store);
        if (root && root->size == disk->size) {
            d->unscanned--;
        } else {
            root = &empty;
        }
    }
    d->map = cp_writer_map(cap->writer, disk->map_name, *root);
}

static bool prepare_disk(CpCapture *cap, Disk *d, Error **errp)
{
    const CpDisk *disk = d->disk;
    CpBacking *backing = disk->base ? cp_backing_describe(disk->base) : NULL;

    d->drive->name = g_strdup(disk->name);
    d->drive->writable = disk->layers->len && !cp_is_image(disk->top);
    d->drive->backing = backing;
    if (backing && !backing->digest) {
        d->base_reader = cp_disk_reader(disk->base, errp);
        if (!d->base_reader) {
            return false;
        }
    }
    if (!disk->layers->len) {
        return true;
    }

    d->tracker = cp_tracker_get(disk, backing ? backing->stamp : NULL, errp);
    d->reader = d->tracker ? cp_disk_reader(disk->top, errp) : NULL;
    if (!d->reader) {
        return false;
    }
    d->done = hbitmap_alloc(disk->size, ctz32(CP_BLOCK_SIZE));
    open_map(cap, d);
    return true;
}

static void give_back(Disk *d)
{
    BdrvDirtyBitmap *bitmap = d->tracker->bitmap;
    int64_t size = MIN(d->disk->size, bdrv_dirty_bitmap_size(bitmap));
    int64_t offset = 0, bytes;

    while (hbitmap_next_dirty_area(d->done, offset, size, INT64_MAX, &offset,
                                   &bytes)) {
        bdrv_set_dirty_bitmap(bitmap, offset, bytes);
        offset += bytes;
    }
}

static void disks_end(void *opaque, bool committed)
{
    DiskCapture *dc = opaque;

    FOR_EACH_DISK(d, dc) {
        if (d->done && d->tracker->bitmap) {
            if (committed) {
                d->tracker->has_baseline = true;
            } else {
                give_back(d);
            }
        }
        g_clear_pointer(&d->done, hbitmap_free);
        blk_unref(d->reader);
        blk_unref(d->base_reader);
    }
    g_ptr_array_unref(dc->list);
    g_free(dc->disks);
    g_free(dc);
}

static void *disks_prepare(CpCapture *cap, Error **errp)
{
    CpDriveList **tail = &cap->machine->drives;
    GPtrArray *list = cp_disks(errp);
    DiskCapture *dc;

    if (!list) {
        return NULL;
    }
    cp_trackers_keep(list);
    dc = g_new0(DiskCapture, 1);
    dc->cap = cap;
    dc->list = list;
    dc->disks = g_new0(Disk, list->len);
    FOR_EACH_DISK(d, dc) {
        d->disk = list->pdata[d - dc->disks];
        d->drive = g_new0(CpDrive, 1);
        QAPI_LIST_APPEND(tail, d->drive);
        if (!prepare_disk(cap, d, errp)) {
            disks_end(dc, false);
            return NULL;
        }
    }
    return dc;
}

/* Other commands run whenever we yield, so ask again after each. */
static bool still_tracked(Disk *d)
{
    return d->tracker->bitmap &&
           bdrv_dirty_bitmap_size(d->tracker->bitmap) == d->disk->size;
}

static bool disks_outdated(void *opaque)
{
    DiskCapture *dc = opaque;

    FOR_EACH_DISK(d, dc) {
        if (d->tracker && (!still_tracked(d) || d->unscanned)) {
            return true;
        }
    }
    return cp_disks_changed(dc->list);
}

static int64_t disks_measure(void *opaque)
{
    DiskCapture *dc = opaque;
    int64_t us = 0;

    FOR_EACH_DISK(d, dc) {
        if (d->tracker && still_tracked(d)) {
            if (d->unscanned) {
                return CP_MUST_COPY_AHEAD;
            }
            us += bdrv_get_dirty_count(d->tracker->bitmap) / CP_BLOCK_SIZE *
                  BLOCK_US;
        }
    }
    return us;
}

static bool read_failed(Disk *d, int ret, Error **errp)
{
    error_setg(errp, "Cannot read drive '%s': %s; check its image and the "
               "storage under it", d->disk->name, strerror(-ret));
    return false;
}

/* Count as dirty what @layer has of its own, and what lies past its end. */
static bool coroutine_fn scan_layer(Disk *d, BlockDriverState *layer,
                                    Error **errp)
{
    int64_t size = d->disk->size;
    int64_t bytes;

    for (int64_t at = 0; at < size; at += bytes) {
        int ret;

        WITH_GRAPH_RDLOCK_GUARD() {
            ret = bdrv_co_is_allocated(layer, at, size - at, &bytes);
        }
        if (!still_tracked(d)) {
            return true;
        }
        if (ret < 0) {
            return read_failed(d, ret, errp);
        }
        if (ret || !bytes) {
            bytes = bytes ?: size - at;
            bdrv_set_dirty_bitmap(d->tracker->bitmap, at, bytes);
        }
    }
    return true;
}

static void put_job(void *opaque)
{
    Extent *e = opaque;

    if (!e->data) {
        cp_writer_fill(e->writer, e->map, e->block, e->count, CP_REF_ZERO);
    }
    for (uint64_t i = 0; e->data && i < e->count; i++) {
        cp_writer_put(e->writer, e->map, e->block + i,
                      e->data + i * CP_BLOCK_SIZE);
    }
    qemu_vfree(e->data);
    g_free(e);
}

/* Send the worker some of @bytes at @offset; returns how many, or -errno. */
static int64_t coroutine_fn copy_some(DiskCapture *dc, Disk *d, int64_t offset,
                                      int64_t bytes, int64_t *data_end)
{
    Extent e = { dc->cap->writer, d->map, offset / CP_BLOCK_SIZE };
    int64_t same;
    int ret;

    if (offset >= *data_end && bytes >= ASK_SIZE) {
        ret = blk_co_block_status_above(d->reader, NULL, offset, bytes, &same,
                                        NULL, NULL);
        if (ret < 0) {
            return ret;
        }
        if (ret & BDRV_BLOCK_ZERO) {
            e.count = same / CP_BLOCK_SIZE;
        }
        *data_end = e.count ? 0 : offset + same;
    }

    if (e.count) {
        bytes = e.count * CP_BLOCK_SIZE;
    } else {
        bytes = MIN(bytes, READ_SIZE);
        e.count = DIV_ROUND_UP(bytes, CP_BLOCK_SIZE);
        e.data = blk_blockalign(d->reader, e.count * CP_BLOCK_SIZE);
        memset(e.data + bytes, 0, e.count * CP_BLOCK_SIZE - bytes);
        ret = blk_co_pread(d->reader, offset, bytes, e.data, 0);
        if (ret < 0) {
            qemu_vfree(e.data);
            return ret;
        }
    }

    cp_worker_submit(dc->cap->worker, put_job, g_memdup2(&e, sizeof(e)),
                     e.data ? bytes : 0);
    if (dc->frozen) {
        cp_worker_wait(dc->cap->worker, BACKLOG);
    } else {
        cp_worker_co_wait(dc->cap->worker, BACKLOG);
    }
    return bytes;
}

static bool coroutine_fn copy_disk(DiskCapture *dc, Disk *d, Error **errp)
{
    int64_t offset = 0, data_end = 0, bytes;

    for (; d->unscanned && still_tracked(d); d->unscanned--) {
        if (!scan_layer(d, d->disk->layers->pdata[d->unscanned - 1], errp)) {
            return false;
        }
    }

    while (still_tracked(d) &&
           bdrv_dirty_bitmap_next_dirty_area(d->tracker->bitmap, offset,
                                             d->disk->size, INT64_MAX, &offset,
                                             &bytes)) {
        int64_t end = offset + bytes;

        hbitmap_set(d->done, offset, bytes);
        bdrv_reset_dirty_bitmap(d->tracker->bitmap, offset, bytes);
        for (; offset < end; offset += bytes) {
            bytes = copy_some(dc, d, offset, end - offset, &data_end);
            /* Either way this capture will not be committed. */
            if (!still_tracked(d) || cp_writer_failed(dc->cap->writer)) {
                return true;
            }
            if (bytes < 0) {
                return read_failed(d, bytes, errp);
            }
        }
    }
    return true;
}

static bool coroutine_fn disks_copy_ahead(void *opaque, Error **errp)
{
    DiskCapture *dc = opaque;

    FOR_EACH_DISK(d, dc) {
        if (d->tracker && !copy_disk(dc, d, errp)) {
            return false;
        }
    }
    return true;
}

static void coroutine_fn freeze_entry(void *opaque)
{
    DiskCapture *dc = opaque;

    disks_copy_ahead(dc, &dc->err);
}

static bool disks_freeze(void *opaque, Error **errp)
{
    DiskCapture *dc = opaque;

    dc->frozen = true;
    FOR_EACH_DISK(d, dc) {
        if (d->reader) {
            blk_set_disable_request_queuing(d->reader, true);
        }
    }
    cp_loop_run_co(freeze_entry, dc);
    error_propagate(errp, dc->err);
    return !dc->err;
}

static void check_base(void *opaque)
{
    Disk *d = opaque;
    g_autoptr(CpBacking) now = cp_backing_describe(d->disk->base);

    d->base_changed = !g_str_equal(now->stamp, d->drive->backing->stamp);
}

/* This is after the pause, so a commit may write to the base meanwhile. */
static bool coroutine_fn digest_base(Disk *d, Error **errp)
{
    if (!cp_backing_co_digest(d->drive->backing, d->base_reader, errp)) {
        return false;
    }
    cp_co_call(check_base, d);
    if (d->base_changed) {
        error_setg(errp, "Image '%s' of drive '%s' changed while it was being "
                   "read; wait until nothing writes to it",
                   d->drive->backing->name, d->disk->name);
    }
    return !d->base_changed;
}

static bool coroutine_fn disks_finish(void *opaque, Error **errp)
{
    DiskCapture *dc = opaque;

    FOR_EACH_DISK(d, dc) {
        if (d->done) {
            dc->cap->manifest->dirty_blocks += hbitmap_count(d->done) /
                                               CP_BLOCK_SIZE;
        }
        if (d->base_reader && !digest_base(d, errp)) {
            return false;
        }
    }
    return true;
}

static void disks_stop(void)
{
    cp_trackers_keep(NULL);
}

const CpCaptureOps cp_capture_disks = {
    .check = disks_check,
    .prepare = disks_prepare,
    .outdated = disks_outdated,
    .measure = disks_measure,
    .copy_ahead = disks_copy_ahead,
    .freeze = disks_freeze,
    .finish = disks_finish,
    .end = disks_end,
    .stop = disks_stop,
};
