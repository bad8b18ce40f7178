/*
 * Loading disks
 *
 * Each writable drive is moved to a new temporary overlay above a checkpoint
 * image.  The user's images are never written to again, any number of VMs can
 * start from one store, and undoing the load is moving the drive back.  The
 * overlay is qcow2 so that savevm and block jobs go on working.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block-io.h"
#include "block/block_int.h"
#include "checkpoint/disks.h"
#include "checkpoint/load.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-block-core.h"
#include "qemu/error-report.h"
#include "qobject/qdict.h"

typedef struct Move {
    const CpDisk *disk;
    BlockDriverState *to;
    bool applied;
} Move;

typedef struct DiskLoad {
    GPtrArray *disks;
    GArray *moves;
} DiskLoad;

/* The names of the -blockdev nodes that would be writable without -load-cp */
static GSList *shared_nodes;

/*
 * Stock commands open a job's target or a snapshot with the flags of the
 * drive's node, so BDRV_O_TEMPORARY there would delete the user's new file,
 * and BDRV_O_NO_FLUSH would leave it unsynced.
 */
static BlockDriverState *open_overlay(BlockDriverState *image,
                                      BlockDriverState *like, Error **errp)
{
    ERRP_GUARD();
    g_autofree char *path = create_tmp_file(errp);
    /* With subclusters, small writes need not copy from below. */
    char create_options[] = "extended_l2=on";
    int flags = BDRV_O_RDWR | (like->open_flags & BDRV_O_UNMAP);
    BlockDriverState *bs = NULL;

    if (path) {
        bdrv_img_create(path, "qcow2", NULL, NULL, create_options,
                        image->total_sectors * BDRV_SECTOR_SIZE,
                        BDRV_O_NO_FLUSH, true, errp);
    }
    if (!*errp) {
        QDict *options = qdict_new();

        qdict_put_str(options, "driver", "qcow2");
        qdict_put_str(options, "file.driver", "file");
        qdict_put_str(options, "file.filename", path);
        qdict_put_str(options, "file." BDRV_OPT_CACHE_NO_FLUSH, "on");
        qdict_put_str(options, "backing", bdrv_get_node_name(image));
        bs = bdrv_open(NULL, NULL, options, flags, errp);
    }
    if (path) {
        unlink(path);
    }
    if (!bs) {
        error_prepend(errp, "cannot make a temporary overlay (TMPDIR says "
                      "where): ");
        return NULL;
    }
    bs->detect_zeroes = like->detect_zeroes;
    return bs;
}

static bool move_parents(BlockDriverState *from, BlockDriverState *to,
                         Error **errp)
{
    BdrvChild *parent;
    int ret;

    if (bdrv_try_change_aio_context(to, bdrv_get_aio_context(from), NULL,
                                    errp) < 0) {
        return false;
    }
    bdrv_graph_wrlock();
    ret = bdrv_replace_node(from, to, errp);
    bdrv_graph_wrunlock();

    /* Some devices keep the capacity, and do not save it. */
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

/* Make commands that name @from, or delete it, mean @to from now on. */
static void hand_over_name(BlockDriverState *from, BlockDriverState *to)
{
    char name[sizeof(from->node_name)];

    memcpy(name, from->node_name, sizeof(name));
    memcpy(from->node_name, to->node_name, sizeof(name));
    memcpy(to->node_name, name, sizeof(name));
    if (QTAILQ_IN_USE(from, monitor_list)) {
        bdrv_ref(to);
        bdrv_set_monitor_owned(to);
    }
}

void cp_blockdev_share(BlockdevOptions *options)
{
    if (options->node_name && !options->read_only) {
        options->has_read_only = options->read_only = true;
        options->has_force_share = options->force_share = true;
        shared_nodes = g_slist_prepend(shared_nodes,
                                       g_strdup(options->node_name));
    }
}

static void stop_sharing(BlockDriverState *bs)
{
    bs->force_share = false;
    /* A reopen would refuse the option. */
    qdict_del(bs->options, BDRV_OPT_FORCE_SHARE);
    qdict_del(bs->explicit_options, BDRV_OPT_FORCE_SHARE);
}

/* The overlay goes below any filters, so that a throttle stays in force. */
static bool cover(BlockDriverState *bs, Error **errp)
{
    BlockDriverState *below, *overlay;
    bool moved;

    bdrv_graph_rdlock_main_loop();
    below = bdrv_filter_bs(bs);
    bdrv_graph_rdunlock_main_loop();
    if (below) {
        stop_sharing(bs);
        return cover(below, errp) &&
               bdrv_reopen_set_read_only(bs, false, errp) == 0;
    }

    overlay = open_overlay(bs, bs, errp);
    if (!overlay) {
        return false;
    }
    /* As with -snapshot, this one is no part of a drive's base. */
    overlay->open_flags |= BDRV_O_TEMPORARY;
    bdrv_drain_all_begin();
    moved = move_parents(bs, overlay, errp);
    bdrv_drain_all_end();
    hand_over_name(bs, overlay);
    bdrv_unref(overlay);
    return moved;
}

bool cp_blockdevs_cover(Error **errp)
{
    for (GSList *l = shared_nodes; l; l = l->next) {
        BlockDriverState *bs = bdrv_find_node(l->data);

        if (QLIST_EMPTY(&bs->parents) && !cover(bs, errp)) {
            return false;
        }
    }
    g_slist_free_full(g_steal_pointer(&shared_nodes), g_free);
    return true;
}

/* -load-cp opens images unlocked, but a base must not change under us. */
static void GRAPH_RDLOCK lock_again(BlockDriverState *bs)
{
    BdrvChild *child;

    stop_sharing(bs);
    QLIST_FOREACH(child, &bs->children, next) {
        lock_again(child->bs);
    }
}

static BlockDriverState *open_writable(CpLoad *load, const CpDisk *disk,
                                       BlockDriverState *base, Error **errp)
{
    const CpMapRoot *root = cp_manifest_map(load->manifest, disk->map_name,
                                            errp);
    BlockDriverState *image, *overlay;

    if (!root) {
        return NULL;
    }
    if (root->size % BDRV_SECTOR_SIZE || root->size > BDRV_MAX_LENGTH) {
        error_setg(errp, "drive '%s' has an impossible size", disk->name);
        return NULL;
    }
    if (base) {
        GRAPH_RDLOCK_GUARD_MAINLOOP();
        lock_again(base);
    }
    image = cp_image_open(load->store, *root, base, errp);
    overlay = image ? open_overlay(image, disk->top, errp) : NULL;
    bdrv_unref(image);
    return overlay;
}

static bool check_drive(const CpDrive *drive, const CpDisk *disk, Error **errp)
{
    bool empty = !drive->writable && !drive->backing;

    if (!disk) {
        error_setg(errp, "the checkpoint has a drive '%s' that this VM lacks; "
                   "start with the same drives and ids", drive->name);
    } else if (empty && disk->top) {
        error_setg(errp, "drive '%s' is empty in the checkpoint; eject its "
                   "medium", drive->name);
    } else if (!empty && !disk->top) {
        error_setg(errp, "drive '%s' is empty, and held %s in the checkpoint; "
                   "put it back", drive->name,
                   drive->backing ? drive->backing->name : "a disk");
    } else if (drive->writable != (disk->layers->len > 0)) {
        error_setg(errp, "drive '%s' is %s in the checkpoint; start with "
                   "readonly=%s", drive->name,
                   drive->writable ? "writable" : "read-only",
                   drive->writable ? "off" : "on");
    } else {
        return true;
    }
    return false;
}

static bool plan_move(CpLoad *load, DiskLoad *dl, const CpDrive *drive,
                      Error **errp)
{
    Move move = { .disk = cp_disks_find(dl->disks, drive->name) };
    BlockDriverState *base = NULL;

    if (!check_drive(drive, move.disk, errp)) {
        return false;
    }
    if (drive->backing) {
        base = cp_backing_find(drive->backing, move.disk, load->backing_dir,
                               errp);
        if (!base) {
            return false;
        }
    }
    if (!drive->writable && base == move.disk->base) {
        bdrv_unref(base);
        return true;
    }
    if (move.disk->in_job || !bdrv_op_blocker_is_empty(move.disk->top)) {
        error_setg(errp, "a block job is using drive '%s'; wait for it, or "
                   "cancel it", drive->name);
        bdrv_unref(base);
        return false;
    }

    if (drive->writable) {
        move.to = open_writable(load, move.disk, base, errp);
        bdrv_unref(base);
    } else {
        move.to = base;
    }
    if (move.to) {
        g_array_append_val(dl->moves, move);
    }
    return move.to;
}

static void report_move(const CpDisk *disk)
{
    GPtrArray *layers = disk->layers;

    if (layers->len && !cp_is_image(layers->pdata[layers->len - 1])) {
        info_report("Drive '%s' now runs on the checkpoint: its image is left "
                    "as it is, and writes last only through further "
                    "checkpoints", disk->name);
    }
}

/* List the nodes of @disk's layers that blockdev-add made, which stay open. */
static void list_leftovers(const CpDisk *disk, GPtrArray *names)
{
    GRAPH_RDLOCK_GUARD_MAINLOOP();
    for (unsigned i = 0; i < disk->layers->len; i++) {
        for (BlockDriverState *bs = disk->layers->pdata[i]; bs;
             bs = bdrv_primary_bs(bs)) {
            if (QTAILQ_IN_USE(bs, monitor_list)) {
                g_ptr_array_add(names, g_strdup(bs->node_name));
            }
        }
    }
}

/* savevm writes to every writable node that has no parent. */
static void make_read_only(void *name, void *unused)
{
    BlockDriverState *bs = bdrv_find_node(name);

    if (bs && !bdrv_is_read_only(bs)) {
        bdrv_reopen_set_read_only(bs, true, NULL);
    }
}

/* This refuses a node that is in use, or that the monitor does not own. */
static void delete_node(void *name, void *unused)
{
    qmp_blockdev_del(name, NULL);
}

static void disks_end(void *opaque, bool loaded)
{
    g_autoptr(GPtrArray) replaced = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(GPtrArray) leftovers = g_ptr_array_new_with_free_func(g_free);
    DiskLoad *dl = opaque;

    for (unsigned i = 0; i < dl->moves->len; i++) {
        Move *move = &g_array_index(dl->moves, Move, i);

        if (loaded && move->disk->layers->len) {
            report_move(move->disk);
            hand_over_name(move->disk->top, move->to);
            g_ptr_array_add(replaced, g_strdup(move->disk->top->node_name));
            list_leftovers(move->disk, leftovers);
        }
        bdrv_unref(move->to);
    }
    g_array_unref(dl->moves);
    g_ptr_array_unref(dl->disks);
    g_free(dl);
    g_ptr_array_foreach(replaced, delete_node, NULL);
    g_ptr_array_foreach(leftovers, make_read_only, NULL);
}

static bool has_drive(const CpMachine *machine, const char *name)
{
    for (CpDriveList *l = machine->drives; l; l = l->next) {
        if (g_str_equal(l->value->name, name)) {
            return true;
        }
    }
    return false;
}

static bool plan_moves(CpLoad *load, DiskLoad *dl, Error **errp)
{
    for (CpDriveList *l = load->machine->drives; l; l = l->next) {
        if (!plan_move(load, dl, l->value, errp)) {
            return false;
        }
    }
    for (unsigned i = 0; i < dl->disks->len; i++) {
        CpDisk *disk = dl->disks->pdata[i];

        if (!has_drive(load->machine, disk->name)) {
            error_setg(errp, "this VM has a drive '%s' that the checkpoint "
                       "lacks; start without it", disk->name);
            return false;
        }
    }
    return true;
}

static void *disks_check(CpLoad *load, Error **errp)
{
    GPtrArray *disks = cp_disks(errp);
    DiskLoad *dl;

    if (!disks) {
        return NULL;
    }
    dl = g_new(DiskLoad, 1);
    *dl = (DiskLoad) { disks, g_array_new(false, false, sizeof(Move)) };
    if (!plan_moves(load, dl, errp)) {
        disks_end(dl, false);
        return NULL;
    }
    return dl;
}

static bool disks_apply(void *opaque, Error **errp)
{
    DiskLoad *dl = opaque;

    for (unsigned i = 0; i < dl->moves->len; i++) {
        Move *move = &g_array_index(dl->moves, Move, i);

        move->applied = move_parents(move->disk->top, move->to, errp);
        if (!move->applied) {
            return false;
        }
    }
    return true;
}

static void disks_revert(void *opaque)
{
    DiskLoad *dl = opaque;

    for (int i = dl->moves->len - 1; i >= 0; i--) {
        Move *move = &g_array_index(dl->moves, Move, i);

        /* This fails only if another process has locked the image since. */
        if (move->applied) {
            move_parents(move->to, move->disk->top, &error_warn);
        }
    }
}

const CpLoadOps cp_load_disks = {
    .check = disks_check,
    .apply = disks_apply,
    .revert = disks_revert,
    .end = disks_end,
};
