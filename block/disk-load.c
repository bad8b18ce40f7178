/*
 * Loading disks
 *
 * Each writable drive is moved to a new temporary overlay above a checkpoint
 * image.  The user's images are never written to again, any number of VMs can
 * start from one store, and undoing the load is moving the drive back.  The
 * overlay is qcow2 so that savevm and block jobs go on working.  A read-only
 * medium that the store holds, as a standalone copy does, needs no overlay.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block-io.h"
#include "block/block_int.h"
#include "checkpoint/disks.h"
#include "checkpoint/limits.h"
#include "checkpoint/load.h"
#include "checkpoint/machine.h"
#include "migration/misc.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-block-core.h"
#include "qemu/error-report.h"

typedef struct Move {
    const CpDisk *disk;
    BlockDriverState *to;
    bool applied;
} Move;

typedef struct DiskLoad {
    GPtrArray *disks;
    GArray *moves;
} DiskLoad;

static BlockDriverState *open_map(CpLoad *load, const CpDisk *disk,
                                  BlockDriverState *base, Error **errp)
{
    const CpMapRoot *root = cp_manifest_map(load->manifest, disk->map_name,
                                            errp);
    BlockDriverState *image, *overlay;

    if (!root) {
        return NULL;
    }
    if (root->size % BDRV_SECTOR_SIZE || root->size > CP_DISK_LIMIT) {
        error_setg(errp, "drive '%s' has an impossible size", disk->name);
        return NULL;
    }
    if (base) {
        GRAPH_RDLOCK_GUARD_MAINLOOP();
        cp_share_end(base);
    }
    image = cp_image_open(load->store, *root, load->manifest->pin, base, errp);
    if (!image || !cp_disk_is_writable(disk)) {
        return image;
    }
    overlay = cp_overlay_open(image, disk->top, errp);
    bdrv_unref(image);
    return overlay;
}

static bool check_drive(const CpDrive *drive, bool stored, const CpDisk *disk,
                        Error **errp)
{
    bool empty = !stored && !drive->backing;

    if (!disk) {
        error_setg(errp, "the checkpoint has a drive '%s' that this VM lacks; "
                   "start with the same drives and ids", drive->name);
    } else if (empty && disk->top) {
        error_setg(errp, "drive '%s' is empty in the checkpoint; eject its "
                   "medium", drive->name);
    } else if (stored && !disk->top) {
        error_setg(errp, "drive '%s' is empty, and held %s in the checkpoint; "
                   "put any medium in it", drive->name,
                   drive->backing ? drive->backing->name : "a disk");
    } else if (!empty && !disk->top) {
        error_setg(errp, "drive '%s' is empty, and held %s in the checkpoint; "
                   "put it back", drive->name, drive->backing->name);
    } else if (drive->writable != cp_disk_is_writable(disk)) {
        error_setg(errp, "drive '%s' is %s in the checkpoint; start with "
                   "readonly=%s", drive->name,
                   drive->writable ? "writable" : "read-only",
                   drive->writable ? "off" : "on");
    } else {
        return true;
    }
    return false;
}

/* Does the drive show the checkpoint already, under an untouched overlay? */
static bool is_in_place(CpLoad *load, const CpDisk *disk,
                        BlockDriverState *base)
{
    const CpMapRoot *root = cp_manifest_map(load->manifest, disk->map_name,
                                            NULL);
    const CpMapRoot *shown = disk->layers->len == 2
        ? cp_image_root(disk->layers->pdata[1], load->store) : NULL;

    return load->base && root && shown && root->ref == shown->ref &&
           root->size == disk->size && base == disk->base &&
           !qatomic_read(&disk->top->write_gen);
}

static bool plan_move(CpLoad *load, DiskLoad *dl, const CpDrive *drive,
                      Error **errp)
{
    Move move = { .disk = cp_disks_find(dl->disks, drive->name) };
    const CpBacking *backing = cp_drive_backing(load->manifest, drive);
    bool stored = drive->writable || backing != drive->backing ||
                  cp_drive_map(load->manifest, drive);
    BlockDriverState *base = NULL;

    if (!check_drive(drive, stored, move.disk, errp)) {
        return false;
    }
    if (backing) {
        base = cp_backing_find(backing, move.disk, load->backing_dir, errp);
        if (!base) {
            return false;
        }
    }
    if (stored ? is_in_place(load, move.disk, base) : base == move.disk->base) {
        bdrv_unref(base);
        return true;
    }
    if (move.disk->in_job || !bdrv_op_blocker_is_empty(move.disk->top)) {
        error_setg(errp, "a block job is using drive '%s'; wait for it, or "
                   "cancel it", drive->name);
        bdrv_unref(base);
        return false;
    }

    if (stored) {
        move.to = open_map(load, move.disk, base, errp);
        bdrv_unref(base);
    } else {
        move.to = base;
    }
    if (move.to) {
        g_array_append_val(dl->moves, move);
    }
    return move.to;
}

static int warn_of_migration(NotifierWithReturn *notifier, MigrationEvent *e,
                             Error **errp)
{
    if (e->type == MIG_EVENT_PRECOPY_SETUP) {
        warn_report("This VM's disks come from a checkpoint, not from its "
                    "images; mirror them to the destination");
    }
    return 0;
}

static void report_move(const CpDisk *disk)
{
    static NotifierWithReturn migration_notifier;
    GPtrArray *layers = disk->layers;

    if (!migration_notifier.notify) {
        migration_add_notifier(&migration_notifier, warn_of_migration);
    }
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

        if (loaded && cp_disk_is_writable(move->disk)) {
            report_move(move->disk);
            cp_hand_over_name(move->disk->top, move->to);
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

        move->applied = cp_move_parents(move->disk->top, move->to, errp);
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
            cp_move_parents(move->to, move->disk->top, &error_warn);
        }
    }
}

const CpLoadOps cp_load_disks = {
    .check = disks_check,
    .apply = disks_apply,
    .revert = disks_revert,
    .end = disks_end,
};
