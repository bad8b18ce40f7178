/*
 * Capturing disks
 *
 * The pause only takes each drive's dirty bitmap.  The blocks are read after
 * it, or just before the guest overwrites them.  As that slows those writes, a
 * large set is first read in passes.  A write sets its bits when it completes,
 * so one that overlaps a pass makes us read its blocks again.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block_int.h"
#include "block/dirty-bitmap.h"
#include "cp/checkpoint/engine/worker.h"
#include "qapi/error.h"
#include "qemu/units.h"
#include "disk-copy.h"
#include "disks.h"

/* More dirty bytes than this are worth a pass. */
#define PASS_SIZE (64 * MiB)

typedef struct Disk {
    const CpDisk *disk;
    CpDrive *drive; /* its entry in the description */
    BlockBackend *backing_reader; /* if the digest is yet to be computed */
    bool backing_changed;

    /* If writable */
    BlockBackend *reader;
    CpTracker *tracker;
    CpMap *map;
    unsigned unscanned; /* how many layers, from the top, @map lacks */
    HBitmap *done; /* the blocks that we have taken from the tracker */
    CpDiskCopy *frozen;
} Disk;

typedef struct DiskCapture {
    CpCapture *cap;
    GPtrArray *list;
    Disk *disks;
    bool passes_made;
} DiskCapture;

#define FOR_EACH_DISK(d, dc) \
    for (Disk *d = (dc)->disks; d < (dc)->disks + (dc)->list->len; d++)

static bool GRAPH_RDLOCK writes_to_folder(BlockDriverState *bs)
{
    for (; bs; bs = bdrv_primary_bs(bs)) {
        if (!g_strcmp0(bdrv_get_format_name(bs), "vvfat")) {
            return !bdrv_is_read_only(bs);
        }
    }
    return false;
}

/* A checkpoint holds a drive's bytes, and some drives are more than that. */
static bool check_kind(const CpDisk *disk, Error **errp)
{
    GRAPH_RDLOCK_GUARD_MAINLOOP();
    if (disk->top->bl.zoned != BLK_Z_NONE) {
        error_setg(errp, "Drive '%s' is the zoned device '%s', whose write "
                   "pointers a checkpoint cannot hold; start without it",
                   disk->name, disk->top->filename);
        return false;
    }
    if (writes_to_folder(disk->top)) {
        error_setg(errp, "Drive '%s' writes to a folder of the host's, which "
                   "a checkpoint cannot hold; use fat: with snapshot=on in "
                   "place of fat:rw:", disk->name);
        return false;
    }
    return true;
}

static bool disks_check(Error **errp)
{
    g_autoptr(GPtrArray) list = cp_journal_check(errp) ? cp_disks(errp) : NULL;

    if (!list) {
        return false;
    }
    if (list->len > CP_DRIVES_LIMIT) {
        error_setg(errp, "Checkpoints are limited to %d drives, and this VM "
                   "has %u", CP_DRIVES_LIMIT, list->len);
        return false;
    }
    FOR_EACH_POINTER(const CpDisk, disk, list) {
        if (disk->size > CP_DISK_LIMIT) {
            error_setg(errp, "Checkpoints are limited to drives of %" PRId64
                       " TiB, and '%s' is larger", CP_DISK_LIMIT / TiB,
                       disk->name);
            return false;
        }
        if (disk->top && !check_kind(disk, errp)) {
            return false;
        }
    }
    return true;
}

/* Start from the nearest map that the store has, and note what it lacks. */
static void open_map(CpCapture *cap, Disk *d)
{
    const CpDisk *disk = d->disk;
    const CpMapRoot *root = cp_capture_base(cap, disk->map_name, disk->size);
    CpMapRoot empty = {
        .size = disk->size,
        .ref = disk->backing ? CP_REF_BACKING : CP_REF_ZERO,
    };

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
    CpBacking *backing = cp_backing_describe(disk->backing);

    d->drive->name = g_strdup(disk->name);
    d->drive->writable = cp_disk_is_writable(disk);
    d->drive->backing = backing;
    d->drive->image = cp_disk_identify(disk);
    if (backing && !backing->digest) {
        d->backing_reader = cp_disk_reader(disk->backing, errp);
        if (!d->backing_reader) {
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

static void mark_dirty_again(Disk *d)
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
                mark_dirty_again(d);
            }
        }
        g_clear_pointer(&d->done, hbitmap_free);
        blk_unref(d->reader);
        blk_unref(d->backing_reader);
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
    cp_trackers_drop_unused(list);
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

/* A command can end the tracking whenever we yield, so check after each. */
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

static int64_t dirty_bytes(Disk *d)
{
    return d->tracker && still_tracked(d)
           ? bdrv_get_dirty_count(d->tracker->bitmap) : 0;
}

static int64_t disks_measure(void *opaque)
{
    DiskCapture *dc = opaque;

    FOR_EACH_DISK(d, dc) {
        if (!dc->passes_made && (d->unscanned || dirty_bytes(d) > PASS_SIZE)) {
            return CP_MUST_COPY_AHEAD;
        }
    }
    return 0;
}

static bool read_failed(Disk *d, int ret, Error **errp)
{
    error_setg(errp, "Cannot read drive '%s': %s; check its image and the "
               "storage under it", d->disk->name, strerror(-ret));
    return false;
}

/* Mark as dirty what is allocated in @layer, and what lies past its end. */
static bool coroutine_fn scan_layer(Disk *d, BlockDriverState *layer,
                                    Error **errp)
{
    int64_t size = d->disk->size;
    /* The bottom layer's map starts as zeros, so its zeros need no copy. */
    bool bottom = !d->disk->backing && d->unscanned == d->disk->layers->len;
    int64_t bytes;

    for (int64_t at = 0; at < size; at += bytes) {
        int ret;

        WITH_GRAPH_RDLOCK_GUARD() {
            ret = bottom ? bdrv_co_block_status(layer, at, size - at, &bytes,
                                                NULL, NULL)
                         : bdrv_co_is_allocated(layer, at, size - at, &bytes);
        }
        if (!still_tracked(d)) {
            return true;
        }
        if (ret < 0) {
            return read_failed(d, ret, errp);
        }
        if (bottom ? !(ret & BDRV_BLOCK_ZERO) : ret || !bytes) {
            bdrv_set_dirty_bitmap(d->tracker->bitmap, at, bytes ?: size - at);
        }
        bytes = bytes ?: size - at;
    }
    return true;
}

static CpDiskCopy *take_dirty(DiskCapture *dc, Disk *d)
{
    HBitmap *blocks;

    bdrv_clear_dirty_bitmap(d->tracker->bitmap, &blocks);
    return cp_disk_copy_new(dc->cap, d->reader, d->map, blocks, d->done);
}

static bool coroutine_fn make_passes(DiskCapture *dc, Disk *d, Error **errp)
{
    for (; d->unscanned && still_tracked(d); d->unscanned--) {
        if (!scan_layer(d, d->disk->layers->pdata[d->unscanned - 1], errp)) {
            return false;
        }
    }
    for (int64_t last = INT64_MAX;
         dirty_bytes(d) > PASS_SIZE && dirty_bytes(d) < last / 2;) {
        int ret;

        last = dirty_bytes(d);
        ret = cp_disk_copy_run(take_dirty(dc, d));
        /* If the tracking has ended, the capture will start again anyway. */
        if (ret < 0 && still_tracked(d)) {
            return read_failed(d, ret, errp);
        }
    }
    return true;
}

static bool coroutine_fn disks_copy_ahead(void *opaque, Error **errp)
{
    DiskCapture *dc = opaque;

    FOR_EACH_DISK(d, dc) {
        if (!dc->passes_made && d->tracker && !make_passes(dc, d, errp)) {
            return false;
        }
    }
    dc->passes_made = true;
    return true;
}

static bool disks_freeze(void *opaque, Error **errp)
{
    DiskCapture *dc = opaque;

    FOR_EACH_DISK(d, dc) {
        if (dirty_bytes(d)) {
            d->frozen = take_dirty(dc, d);
            cp_disk_copy_freeze(d->frozen);
        }
    }
    return true;
}

static void disks_thaw(void *opaque)
{
    DiskCapture *dc = opaque;

    FOR_EACH_DISK(d, dc) {
        if (d->frozen) {
            cp_disk_copy_start(d->frozen);
        }
    }
}

static void coroutine_fn disks_abandon(void *opaque)
{
    DiskCapture *dc = opaque;

    FOR_EACH_DISK(d, dc) {
        if (d->frozen) {
            cp_disk_copy_finish(g_steal_pointer(&d->frozen), true);
        }
    }
}

static void check_backing(void *opaque)
{
    Disk *d = opaque;
    g_autoptr(CpBacking) now = cp_backing_describe(d->disk->backing);

    d->backing_changed = !g_str_equal(now->stamp, d->drive->backing->stamp);
}

/* The guest runs by now, so a block-commit may be changing the image. */
static bool coroutine_fn digest_backing(Disk *d, Error **errp)
{
    if (!cp_backing_digest(d->drive->backing, d->backing_reader, errp)) {
        return false;
    }
    cp_co_call(check_backing, d);
    if (d->backing_changed) {
        error_setg(errp, "Image '%s' of drive '%s' changed while it was being "
                   "read; wait until nothing writes to it",
                   d->drive->backing->name, d->disk->name);
    }
    return !d->backing_changed;
}

static bool coroutine_fn disks_finish(void *opaque, Error **errp)
{
    DiskCapture *dc = opaque;

    FOR_EACH_DISK(d, dc) {
        int ret = d->frozen
                  ? cp_disk_copy_finish(g_steal_pointer(&d->frozen), false) : 0;

        if (ret < 0) {
            return read_failed(d, ret, errp);
        }
        if (d->done) {
            dc->cap->manifest->dirty_blocks += hbitmap_count(d->done) /
                                               CP_BLOCK_SIZE;
        }
        if (d->backing_reader && !digest_backing(d, errp)) {
            return false;
        }
    }
    return true;
}

const CpCaptureOps cp_capture_disks = {
    .check = disks_check,
    .prepare = disks_prepare,
    .outdated = disks_outdated,
    .measure = disks_measure,
    .copy_ahead = disks_copy_ahead,
    .freeze = disks_freeze,
    .thaw = disks_thaw,
    .finish = disks_finish,
    .abandon = disks_abandon,
    .end = disks_end,
};
