/*
 * Making an image of a kept overlay and the checkpoint that it lies on
 *
 * A snapshot cannot be changed once it is taken, and those of an overlay have
 * holes where the backing node shows.  So the new image is taken through the
 * state of each in turn, and a snapshot is made of it there.  Only what differs
 * from the last state is written, so that the snapshots share their clusters.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block-io.h"
#include "block/qcow2.h"
#include "block/snapshot.h"
#include "cp/block/disks.h"
#include "cp/block/overlay-file.h"
#include "export.h"
#include "image.h"
#include "output.h"

#define CLUSTER_SIZE (64 * KiB)
#define READ_SIZE (1 * MiB)
#define STATUS_MAX (1 * GiB)

/* It stays open, with VMs kept off, until the program ends. */
static BlockBackend *open_overlay(Call *call, CpOverlayOrigin **origin,
                                  Error **errp)
{
    g_autoptr(BlockDriverState) bs = NULL;

    image_init();
    bs = cp_overlay_file_open(call->overlay, call->store, call->key, false,
                              origin, errp);
    return bs ? blk_new_with_bs(bs, BLK_PERM_CONSISTENT_READ,
                                BLK_PERM_CONSISTENT_READ, errp) : NULL;
}

static bool check_idle(const char *path, Error **errp)
{
    int fd = qemu_open(path, O_RDONLY | O_NONBLOCK, errp);
    bool locked = fd >= 0 && qemu_lock_fd_test(fd, 0, 0, true) == -EAGAIN;

    if (fd >= 0) {
        qemu_close(fd);
    }
    if (locked) {
        error_setg(errp, "a VM is running on it; end that first, or take a "
                   "checkpoint and export that");
    }
    return fd >= 0 && !locked;
}

static CpManifest *find_origin(Call *call, const CpOverlayOrigin *origin,
                               Error **errp)
{
    const char *drive = g_array_index(call->exports, Export, 0).drive;
    g_autoptr(CpManifest) whole = NULL;

    if (origin->drive && !g_str_equal(origin->drive, drive)) {
        error_setg(errp, "it is of drive '%s', not '%s'", origin->drive, drive);
        return NULL;
    }
    whole = cp_store_get_held(call->store, origin->id, errp);
    if (whole && origin->drive && whole->uid != origin->uid) {
        error_setg(errp, "it lies on checkpoint %" PRId64 " of another store "
                   "than '%s'", origin->id, cp_store_path(call->store));
        return NULL;
    }
    return whole ? cp_member_view(whole, origin->member ?: call->member, errp)
                 : NULL;
}

CpManifest *overlay_open(Call *call, OverlayViews *views, Error **errp)
{
    ERRP_GUARD();
    g_autoptr(CpOverlayOrigin) origin = NULL;
    g_autoptr(CpOverlayOrigin) again = NULL;
    CpManifest *manifest;

    if (check_idle(call->overlay, errp)) {
        views->now = open_overlay(call, &origin, errp);
    }
    views->past = views->now ? open_overlay(call, &again, errp) : NULL;
    manifest = views->past ? find_origin(call, origin, errp) : NULL;
    if (!manifest) {
        error_prepend(errp, "Cannot export overlay '%s': ", call->overlay);
    }
    return manifest;
}

bool overlay_has_snapshots(const OverlayViews *views)
{
    g_autofree QEMUSnapshotInfo *snapshots = NULL;

    return bdrv_snapshot_list(blk_bs(views->now), &snapshots) != 0;
}

bool overlay_put_on(const OverlayViews *views, const Disk *disk, Error **errp)
{
    ERRP_GUARD();
    BlockBackend *backing = NULL;
    g_autoptr(BlockDriverState) image = NULL;
    bool ok;

    if (disk->backing) {
        backing = image_find(disk->backing, errp);
    }
    if (!*errp) {
        image = cp_image_open(disk->guest->store, disk->root, NULL,
                              backing ? blk_bs(backing) : NULL, errp);
    }
    /* After block-stream, only the overlay's older snapshots need @image. */
    ok = image &&
         (!*blk_bs(views->now)->backing_file ||
          bdrv_set_backing_hd(blk_bs(views->now), image, errp) == 0) &&
         bdrv_set_backing_hd(blk_bs(views->past), image, errp) == 0;
    if (!ok) {
        error_prepend(errp, "Drive '%s': ", disk->name);
    }
    return ok;
}

typedef struct Flatten {
    BlockBackend *to;
    /* The Extents in which @to may differ from the backing node. */
    GArray *stale;
    uint8_t *wanted, *present; /* each of READ_SIZE */
    const char *failed_to;
} Flatten;

/* Returns @ret, and notes for the message if reading is what has failed. */
static int reading(Flatten *f, int ret)
{
    f->failed_to = ret < 0 ? "read the overlay" : f->failed_to;
    return ret;
}

static int status_of(BlockBackend *blk, int64_t at, int64_t *bytes)
{
    return bdrv_block_status_above(blk_bs(blk), NULL, at, *bytes, bytes, NULL,
                                   NULL);
}

static int copy_differences(Flatten *f, BlockBackend *from, int64_t at,
                            int64_t bytes)
{
    int ret = reading(f, blk_pread(from, at, bytes, f->wanted, 0));

    ret = ret < 0 ? ret : blk_pread(f->to, at, bytes, f->present, 0);
    for (int64_t i = 0, n; ret >= 0 && i < bytes; i += n) {
        n = MIN(bytes - i, CLUSTER_SIZE - (at + i) % CLUSTER_SIZE);
        if (memcmp(f->wanted + i, f->present + i, n)) {
            ret = blk_pwrite(f->to, at + i, n, f->wanted + i, 0);
        }
    }
    return ret;
}

static int copy_extents(Flatten *f, BlockBackend *from, GArray *extents)
{
    int64_t size = blk_getlength(from);
    int ret = 0;

    FOR_EACH_ELEMENT(const Extent, e, extents) {
        int64_t end = MIN(e->offset + e->length, size);

        for (int64_t at = e->offset, bytes; ret >= 0 && at < end; at += bytes) {
            bytes = MIN(end - at, STATUS_MAX);
            ret = reading(f, status_of(from, at, &bytes));
            if (ret >= 0 && (ret & BDRV_BLOCK_ZERO)) {
                ret = status_of(f->to, at, &bytes);
            }
            if (ret >= 0 && !(ret & BDRV_BLOCK_ZERO)) {
                int64_t stop = at + bytes;

                for (int64_t p = at; ret >= 0 && p < stop; p += READ_SIZE) {
                    show_progress("Writing a disk", p, size);
                    ret = copy_differences(f, from, p,
                                           MIN(stop - p, READ_SIZE));
                }
            }
        }
    }
    return ret;
}

/* Add to @extents those in which @from hides its backing node. */
static int find_own_extents(BlockBackend *from, GArray *extents)
{
    int64_t size = blk_getlength(from);
    int ret = 0;

    for (int64_t at = 0, bytes; ret >= 0 && at < size; at += bytes) {
        ret = bdrv_is_allocated(blk_bs(from), at, size - at, &bytes);
        if (ret > 0) {
            g_array_append_val(extents, ((Extent) { at, bytes }));
        }
    }
    return ret;
}

static int copy_disk(Flatten *f, BlockBackend *from)
{
    int64_t before = blk_getlength(f->to), size = blk_getlength(from);
    int ret = 0;

    if (size != before) {
        ret = blk_truncate(f->to, size, true, PREALLOC_MODE_OFF, 0, NULL);
    }
    if (size > before) {
        g_array_append_val(f->stale, ((Extent) { before, size - before }));
    }
    ret = ret < 0 ? ret : copy_extents(f, from, f->stale);
    g_array_set_size(f->stale, 0);
    ret = ret < 0 ? ret : reading(f, find_own_extents(from, f->stale));
    return ret < 0 ? ret : copy_extents(f, from, f->stale);
}

static int copy_vm_state(Flatten *f, BlockBackend *from, uint64_t size)
{
    int ret = 0;

    for (uint64_t at = 0; ret >= 0 && at < size; at += READ_SIZE) {
        int bytes = MIN(size - at, READ_SIZE);

        show_progress("Copying a snapshot", at, size);
        ret = reading(f, blk_load_vmstate(from, f->wanted, at, bytes));
        ret = ret < 0 ? ret : blk_save_vmstate(f->to, f->wanted, at, bytes);
    }
    return ret;
}

/*
 * bdrv_snapshot_load_tmp() leaves the size as it is now, though the disk may
 * have been resized since, and the VM state begins where the disk ends.
 */
static int show_snapshot(BlockDriverState *bs, int index)
{
    BDRVQcow2State *s = bs->opaque;
    const QCowSnapshot *snapshot = &s->snapshots[index];

    if (snapshot->disk_size > BDRV_MAX_LENGTH) {
        return -EFBIG;
    }
    bs->total_sectors = snapshot->disk_size / BDRV_SECTOR_SIZE;
    s->l1_vm_state_index = size_to_l1(s, snapshot->disk_size);
    return bdrv_snapshot_load_tmp(bs, snapshot->id_str, NULL, NULL);
}

static int copy_snapshot(Flatten *f, BlockBackend *from, int index,
                         QEMUSnapshotInfo *info)
{
    int ret = reading(f, show_snapshot(blk_bs(from), index));

    ret = ret < 0 ? ret : copy_disk(f, from);
    ret = ret < 0 ? ret : copy_vm_state(f, from, info->vm_state_size);
    if (ret >= 0) {
        GRAPH_RDLOCK_GUARD_MAINLOOP();
        ret = bdrv_snapshot_create(blk_bs(f->to), info);
    }
    return ret;
}

bool flatten_overlay(const OverlayViews *views, OutFile *out, Error **errp)
{
    g_autoptr(GArray) stale = g_array_new(false, false, sizeof(Extent));
    g_autofree uint8_t *buffers = g_malloc(2 * READ_SIZE);
    g_autofree QEMUSnapshotInfo *snapshots = NULL;
    Flatten f = { out->image, stale, buffers, buffers + READ_SIZE, "write it" };
    int count = bdrv_snapshot_list(blk_bs(views->past), &snapshots);
    int ret = reading(&f, count);

    g_array_append_val(stale, ((Extent) { 0, blk_getlength(f.to) }));
    for (int i = 0; ret >= 0 && i < count; i++) {
        ret = copy_snapshot(&f, views->past, i, &snapshots[i]);
    }
    ret = ret < 0 ? ret : copy_disk(&f, views->now);
    if (ret < 0) {
        error_setg_errno(errp, -ret, "Cannot make '%s': failed to %s",
                         out->name, f.failed_to);
    }
    return ret >= 0;
}
