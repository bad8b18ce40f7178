/*
 * The guest's drives: finding their nodes, and moving them to other nodes
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block_int.h"
#include "block/blockjob.h"
#include "checkpoint/exports.h"
#include "qapi/error.h"
#include "disks.h"

static void disk_free(void *opaque)
{
    CpDisk *disk = opaque;

    g_ptr_array_unref(disk->layers);
    bdrv_unref(disk->backing);
    bdrv_unref(disk->top);
    g_free(disk->name);
    g_free(disk->map_name);
    g_free(disk);
}

static BlockDriverState *node_ref(BlockDriverState *bs)
{
    if (bs) {
        bdrv_ref(bs);
    }
    return bs;
}

/* Some jobs are attached only to the filter that they put above the image. */
static bool GRAPH_RDLOCK in_job(BlockDriverState *root)
{
    JOB_LOCK_GUARD();
    for (BlockJob *job = block_job_next_locked(NULL); job;
         job = block_job_next_locked(job)) {
        for (BlockDriverState *bs = root; bs; bs = bdrv_filter_or_cow_bs(bs)) {
            if (job->job.status != JOB_STATUS_CONCLUDED &&
                block_job_has_bdrv(job, bs)) {
                return true;
            }
        }
    }
    return false;
}

/* A read-only medium from the store has a layer too, but no overlay. */
bool cp_disk_is_writable(const CpDisk *disk)
{
    return disk->layers->len && !cp_is_image(disk->top);
}

static CpDisk *disk_new(BlockBackend *blk)
{
    CpDisk *disk = g_new0(CpDisk, 1);
    uint64_t perm, shared;
    BlockDriverState *bs;
    bool writable;

    GRAPH_RDLOCK_GUARD_MAINLOOP();
    disk->name = *blk_name(blk) ? g_strdup(blk_name(blk))
                                : blk_get_attached_dev_id(blk);
    disk->map_name = g_strconcat(CP_DISK_PREFIX, disk->name, NULL);
    disk->blk = blk;
    disk->layers = g_ptr_array_new_with_free_func((GDestroyNotify)bdrv_unref);
    disk->top = node_ref(bdrv_skip_filters(blk_bs(blk)));
    if (!disk->top) {
        return disk;
    }
    disk->size = disk->top->total_sectors * BDRV_SECTOR_SIZE;
    disk->in_job = in_job(blk_bs(blk));
    blk_get_perm(blk, &perm, &shared);
    writable = perm & BLK_PERM_WRITE;

    /* The backing image is below the lowest node that does not outlast QEMU. */
    disk->backing = writable ? bdrv_backing_chain_next(disk->top) : disk->top;
    for (bs = disk->backing; bs; bs = bdrv_backing_chain_next(bs)) {
        if (cp_is_image(bs) || (bs->open_flags & BDRV_O_TEMPORARY)) {
            disk->backing = bdrv_backing_chain_next(bs);
        }
    }
    node_ref(disk->backing);
    for (bs = disk->top;
         (writable || cp_is_image(disk->top)) && bs != disk->backing;
         bs = bdrv_backing_chain_next(bs)) {
        g_ptr_array_add(disk->layers, node_ref(bs));
    }
    return disk;
}

static GPtrArray *list_disks(void)
{
    GPtrArray *disks = g_ptr_array_new_with_free_func(disk_free);

    GLOBAL_STATE_CODE();
    for (BlockBackend *blk = blk_all_next(NULL); blk; blk = blk_all_next(blk)) {
        if (blk_get_attached_dev(blk)) {
            g_ptr_array_add(disks, disk_new(blk));
        }
    }
    return disks;
}

CpDisk *cp_disks_find(GPtrArray *disks, const char *name)
{
    FOR_EACH_POINTER(CpDisk, disk, disks) {
        if (g_str_equal(disk->name, name)) {
            return disk;
        }
    }
    return NULL;
}

GPtrArray *cp_disks(Error **errp)
{
    g_autoptr(GPtrArray) disks = list_disks();

    FOR_EACH_POINTER(CpDisk, disk, disks) {
        if (cp_disks_find(disks, disk->name) != disk) {
            error_setg(errp, "Two drives are both known as '%s'; give them "
                       "different ids with -drive id=", disk->name);
            return NULL;
        }
        if (disk->top && (bdrv_is_sg(disk->top) || !disk->top->drv)) {
            error_setg(errp, "Drive '%s' is not a readable disk image, so it "
                       "cannot be checkpointed; start without it", disk->name);
            return NULL;
        }
        if (disk->top && (disk->top->open_flags & BDRV_O_INACTIVE)) {
            error_setg(errp, "Drive '%s' is inactive after a migration; use "
                       "cont to take it back", disk->name);
            return NULL;
        }
    }
    return g_steal_pointer(&disks);
}

bool cp_disks_changed(GPtrArray *disks)
{
    g_autoptr(GPtrArray) now = list_disks();

    for (unsigned i = 0; i < disks->len && disks->len == now->len; i++) {
        CpDisk *a = disks->pdata[i];
        CpDisk *b = now->pdata[i];

        if (a->top != b->top || a->backing != b->backing ||
            a->size != b->size || a->layers->len != b->layers->len ||
            strcmp(a->name, b->name)) {
            return true;
        }
    }
    return disks->len != now->len;
}

BlockBackend *cp_disk_reader(BlockDriverState *bs, Error **errp)
{
    BlockBackend *blk = blk_new_with_bs(bs, 0, BLK_PERM_ALL, errp);

    if (blk) {
        blk_set_allow_aio_context_change(blk, true);
    }
    return blk;
}

bool cp_move_parents(BlockDriverState *from, BlockDriverState *to, Error **errp)
{
    BdrvChild *parent;
    int ret;

    GLOBAL_STATE_CODE();
    if (bdrv_try_change_aio_context(to, bdrv_get_aio_context(from), NULL,
                                    errp) < 0) {
        return false;
    }
    bdrv_graph_wrlock();
    ret = bdrv_replace_node(from, to, errp);
    bdrv_graph_wrunlock();

    /* Some devices cache the capacity, and do not save it with their state. */
    if (ret == 0 && from->total_sectors != to->total_sectors) {
        QLIST_FOREACH(parent, &to->parents, next_parent) {
            if (parent->klass->resize) {
                parent->klass->resize(parent);
            }
            if (parent->klass->change_media) {
                parent->klass->change_media(parent, true);
            }
        }
    }
    return ret == 0;
}

void cp_hand_over_name(BlockDriverState *from, BlockDriverState *to)
{
    cp_node_swap_names(from, to);
    if (QTAILQ_IN_USE(from, monitor_list) && !QTAILQ_IN_USE(to, monitor_list)) {
        bdrv_ref(to);
        bdrv_set_monitor_owned(to);
    }
}
