/*
 * Making an image of a kept overlay and the checkpoint that it lies on
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block_int.h"
#include "cp/block/disks.h"
#include "cp/block/overlay-file.h"
#include "system/block-backend.h"
#include "export.h"
#include "image.h"
#include "qemu-cp.h"

/* It stays open, with VMs kept off, until the program ends. */
static BlockBackend *open_overlay(Call *call, CpOverlayOrigin **origin,
                                  Error **errp)
{
    BlockDriverState *bs;
    BlockBackend *blk;

    image_init();
    bs = cp_overlay_file_open(call->overlay, call->store, call->key, false,
                              origin, errp);
    blk = bs ? blk_new_with_bs(bs, BLK_PERM_CONSISTENT_READ,
                               BLK_PERM_CONSISTENT_READ, errp) : NULL;
    bdrv_unref(bs);
    return blk;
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
    CpManifest *manifest = NULL;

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

bool overlay_put_on(const OverlayViews *views, const Disk *disk, Error **errp)
{
    ERRP_GUARD();
    BlockBackend *backing = NULL;
    BlockDriverState *image = NULL;
    bool ok;

    if (disk->backing) {
        backing = image_find(disk->backing, disk->guest->backing_dir, errp);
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
    bdrv_unref(image);
    if (!ok) {
        error_prepend(errp, "Drive '%s': ", disk->name);
    }
    return ok;
}
