/*
 * Loading disks
 *
 * A writable drive either stays on its image, which is then brought to the
 * checkpoint once nothing else can fail.  Or it moves to a new overlay above a
 * checkpoint image, which leaves the image alone and is undone by moving it
 * back.  The overlay is qcow2 so that savevm and block jobs go on working.  A
 * read-only medium that the store holds, as a standalone copy does, needs none.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block-io.h"
#include "block/block_int.h"
#include "block/dirty-bitmap.h"
#include "checkpoint/hooks.h"
#include "migration/misc.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-block-core.h"
#include "qemu/error-report.h"
#include "disks.h"

typedef struct Move {
    const CpDisk *disk;
    BlockDriverState *to;
    bool applied;
} Move;

typedef struct DiskLoad {
    CpLoad *load;
    GPtrArray *disks;
    GArray *moves;
    GArray *rewinds; /* of CpRewind, each with a reference to its backing */
    CpJournal *journal; /* from apply on, if there are rewinds */
} DiskLoad;

static const CpMapRoot *find_map(CpLoad *load, const CpDisk *disk, Error **errp)
{
    const CpMapRoot *root = cp_manifest_map(load->manifest, disk->map_name,
                                            errp);

    if (root && (root->size % BDRV_SECTOR_SIZE || root->size > CP_DISK_LIMIT)) {
        error_setg(errp, "drive '%s' has an impossible size", disk->name);
        return NULL;
    }
    return root;
}

/* Does the load undo the writes in @disk's overlay, so that they can go? */
static bool is_undone(CpLoad *load, const CpDisk *disk)
{
    return (load->going_back && !cp_store_in_memory(load->store)) ||
           cp_image_is_of(disk->layers->pdata[disk->layers->len - 1],
                          load->store);
}

static bool check_image(CpLoad *load, const CpDisk *disk, const CpDrive *drive,
                        Error **errp)
{
    g_autoptr(CpImageId) id = cp_disk_identify(disk);

    if (cp_disk_mode(disk) == CP_DISK_MODE_IMAGE) {
        if (drive->image && drive->image->encrypted && !id->encrypted &&
            cp_store_is_encrypted(load->store)) {
            error_setg(errp, "drive '%s' was encrypted, and this image is not; "
                       "use an encrypted one, or qemu-cp export with --plain",
                       disk->name);
            return false;
        }
        return true;
    }
    if (cp_store_in_memory(load->store)) {
        error_setg(errp, "an earlier load took drive '%s' off its image; leave "
                   "out disks=image", disk->name);
    } else {
        error_setg(errp, "an earlier load took drive '%s' off its image; start "
                   "QEMU again, with -load-cp STORE,id=%" PRId64 ",disks=image",
                   disk->name, load->manifest->id);
    }
    return false;
}

static bool choose_mode(CpLoad *load, const CpDisk *disk, const CpDrive *drive,
                        CpDiskMode *mode, Error **errp)
{
    CpDiskMode now = cp_disk_mode(disk);
    bool in_memory = cp_store_in_memory(load->store);

    if (load->opts->has_disks) {
        *mode = load->opts->disks;
        if (*mode == CP_DISK_MODE_IMAGE && cp_disk_is_snapshot(disk)) {
            *mode = now;
        }
    } else if (now == CP_DISK_MODE_IMAGE) {
        *mode = load->going_back && cp_disk_is_known_as(disk, drive->image)
                ? CP_DISK_MODE_IMAGE : CP_DISK_MODE_OVERLAY;
    } else {
        *mode = now;
    }

    if (*mode == CP_DISK_MODE_IMAGE) {
        return check_image(load, disk, drive, errp);
    }
    if (*mode == CP_DISK_MODE_OVERLAY && now == CP_DISK_MODE_OVERLAY) {
        /*
         * A new overlay cannot be on a checkpoint in memory, and would lack the
         * internal snapshots.  Then roll this one back as if it were an image.
         */
        if (in_memory ||
            (is_undone(load, disk) && cp_overlay_has_snapshots(disk->top))) {
            *mode = CP_DISK_MODE_IMAGE;
        }
    } else if (*mode == CP_DISK_MODE_OVERLAY && in_memory) {
        if (load->opts->has_disks) {
            error_setg(errp, "an overlay needs its checkpoint, and those in "
                       "memory end with QEMU; use disks=image or scratch, or "
                       "give start-cp a folder");
        } else {
            error_setg(errp, "drive '%s' has another image than it had then; "
                       "put that back, or give disks=image to overwrite this "
                       "one", disk->name);
        }
        return false;
    }
    return true;
}

static BlockDriverState *open_map(CpLoad *load, const CpDisk *disk,
                                  const CpDrive *drive, CpMapRoot root,
                                  CpDiskMode mode, BlockDriverState *backing,
                                  Error **errp)
{
    g_autoptr(BlockDriverState) image = NULL;

    if (backing) {
        GRAPH_RDLOCK_GUARD_MAINLOOP();
        cp_share_end(backing);
    }
    image = cp_image_open(load->store, root, load->manifest->pin, backing,
                          errp);
    if (!image || !cp_disk_is_writable(disk)) {
        return g_steal_pointer(&image);
    }
    return cp_overlay_open(load, disk, mode, image, drive->image, errp);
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
    } else if (!empty && !disk->top) {
        error_setg(errp, "drive '%s' is empty, and held %s in the checkpoint; "
                   "%s", drive->name,
                   drive->backing ? drive->backing->name : "a disk",
                   stored ? "put any medium in it" : "put it back");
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
static bool is_in_place(CpLoad *load, const CpDisk *disk, CpMapRoot root,
                        CpDiskMode mode, BlockDriverState *backing)
{
    const CpMapRoot *shown = disk->layers->len == 2
        ? cp_image_root(disk->layers->pdata[1], load->store) : NULL;

    return load->base && shown && root.ref == shown->ref &&
           root.size == disk->size && backing == disk->backing &&
           mode == cp_disk_mode(disk) && !qatomic_read(&disk->top->write_gen);
}

static bool check_no_job(const CpDisk *disk, Error **errp)
{
    if (disk->in_job || !bdrv_op_blocker_is_empty(disk->top)) {
        error_setg(errp, "a block job is using drive '%s'; wait for it, or "
                   "cancel it", disk->name);
        return false;
    }
    return true;
}

/* This takes the reference to @to, which is NULL after an error. */
static bool add_move(DiskLoad *dl, const CpDisk *disk, BlockDriverState *to)
{
    if (to) {
        g_array_append_vals(dl->moves, &(Move) { disk, to }, 1);
    }
    return to;
}

static void add_rewind(DiskLoad *dl, const CpDisk *disk, CpMapRoot root,
                       BlockDriverState *backing)
{
    CpLoad *load = dl->load;
    CpRewind rewind = { disk, load->store, root, backing };
    CpTracker *tracker = load->base ? cp_tracker_find(disk) : NULL;
    const CpMapRoot *from = tracker
        ? cp_manifest_map(load->base, disk->map_name, NULL) : NULL;

    if (from && from->size == disk->size && root.size == disk->size &&
        backing == disk->backing) {
        rewind.from = from;
        rewind.written = tracker->bitmap;
    }
    if (backing) {
        bdrv_ref(backing);
    }
    g_array_append_val(dl->rewinds, rewind);
}

static bool plan_stored(DiskLoad *dl, const CpDisk *disk, const CpDrive *drive,
                        BlockDriverState *backing, Error **errp)
{
    CpLoad *load = dl->load;
    const CpMapRoot *root = find_map(load, disk, errp);
    CpDiskMode mode = CP_DISK_MODE_SCRATCH;

    if (!root ||
        (drive->writable && !choose_mode(load, disk, drive, &mode, errp))) {
        return false;
    }
    if (mode != CP_DISK_MODE_IMAGE &&
        is_in_place(load, disk, *root, mode, backing)) {
        return true;
    }
    if (!check_no_job(disk, errp)) {
        return false;
    }
    if (mode == CP_DISK_MODE_IMAGE) {
        add_rewind(dl, disk, *root, backing);
        return true;
    }
    return add_move(dl, disk,
                    open_map(load, disk, drive, *root, mode, backing, errp));
}

static bool plan_drive(DiskLoad *dl, const CpDrive *drive, Error **errp)
{
    CpLoad *load = dl->load;
    const CpDisk *disk = cp_disks_find(dl->disks, drive->name);
    const CpBacking *wanted = cp_drive_backing(load->manifest, drive);
    bool stored = drive->writable || wanted != drive->backing ||
                  cp_drive_map(load->manifest, drive);
    g_autoptr(BlockDriverState) backing = NULL;

    if (!check_drive(drive, stored, disk, errp)) {
        return false;
    }
    if (wanted) {
        backing = cp_backing_find(wanted, disk, load, errp);
        if (!backing) {
            return false;
        }
    }
    if (stored) {
        return plan_stored(dl, disk, drive, backing, errp);
    }
    return backing == disk->backing ||
           (check_no_job(disk, errp) &&
            add_move(dl, disk, g_steal_pointer(&backing)));
}

/* A migration counts on the destination's images holding the guest's disks. */
static int check_migration(NotifierWithReturn *notifier, MigrationEvent *e,
                           Error **errp)
{
    g_autoptr(GPtrArray) disks = NULL;

    if (e->type != MIG_EVENT_PRECOPY_SETUP) {
        return 0;
    }
    disks = cp_disks(NULL);
    for (unsigned i = 0; disks && i < disks->len; i++) {
        const CpDisk *disk = disks->pdata[i];

        if (!cp_disk_is_writable(disk) || disk->in_job ||
            !cp_is_loaded_image(disk->layers->pdata[disk->layers->len - 1])) {
            continue;
        }
        if (cp_disk_mode(disk) == CP_DISK_MODE_SCRATCH) {
            warn_report("Drive '%s' is on scratch, which does not migrate",
                        disk->name);
            continue;
        }
        error_setg(errp, "Drive '%s' runs on a checkpoint, not on its image; "
                   "mirror all of it (sync=full) to the destination first",
                   disk->name);
        return -1;
    }
    return cp_journal_check(errp) ? 0 : -1;
}

static void report_move(CpLoad *load, const CpDisk *disk)
{
    if (!load->opts->has_disks && cp_disk_mode(disk) == CP_DISK_MODE_IMAGE) {
        info_report("Drive '%s' now runs on the checkpoint: its image is left "
                    "as it is, and writes go to an overlay; see 'info cp'",
                    disk->name);
    }
}

/* List the nodes of @disk's layers that blockdev-add made, which stay open. */
static void list_leftovers(const CpDisk *disk, GPtrArray *names)
{
    GRAPH_RDLOCK_GUARD_MAINLOOP();
    FOR_EACH_POINTER(BlockDriverState, layer, disk->layers) {
        for (BlockDriverState *bs = layer; bs; bs = bdrv_primary_bs(bs)) {
            if (QTAILQ_IN_USE(bs, monitor_list)) {
                g_ptr_array_add(names, g_strdup(bs->node_name));
            }
        }
    }
}

/* The image now equals the checkpoint, so the next one starts from its map. */
static void restart_tracking(const CpRewind *rewind)
{
    CpTracker *tracker = cp_tracker_find(rewind->disk);

    if (tracker && rewind->backing != rewind->disk->backing) {
        tracker->has_baseline = false;
    } else if (tracker && bdrv_get_dirty_count(tracker->bitmap)) {
        bdrv_clear_dirty_bitmap(tracker->bitmap, NULL);
    }
}

static void disks_end(void *opaque, bool loaded)
{
    g_autoptr(GPtrArray) replaced = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(GPtrArray) leftovers = g_ptr_array_new_with_free_func(g_free);
    DiskLoad *dl = opaque;

    g_clear_pointer(&dl->journal, cp_journal_free);
    if (loaded) {
        cp_journal_forget(!dl->moves->len);
    }
    dl->load->needs_mending = !cp_journal_check(NULL);
    FOR_EACH_ELEMENT(CpRewind, rewind, dl->rewinds) {
        bdrv_unref(rewind->backing);
    }
    FOR_EACH_ELEMENT(Move, move, dl->moves) {
        if (loaded && cp_disk_is_writable(move->disk)) {
            report_move(dl->load, move->disk);
            cp_overlay_leave(move->disk->top, is_undone(dl->load, move->disk));
            cp_hand_over_name(move->disk->top, move->to);
            g_ptr_array_add(replaced, g_strdup(move->disk->top->node_name));
            list_leftovers(move->disk, leftovers);
        } else if (!loaded) {
            cp_overlay_leave(move->to, true);
        }
        bdrv_unref(move->to);
    }
    g_array_unref(dl->rewinds);
    g_array_unref(dl->moves);
    g_ptr_array_unref(dl->disks);
    g_free(dl);

    /* blockdev-del refuses a node that is in use, or is not the monitor's. */
    FOR_EACH_POINTER(const char, name, replaced) {
        qmp_blockdev_del(name, NULL);
    }
    /* savevm writes to every writable node that has no parent. */
    FOR_EACH_POINTER(const char, name, leftovers) {
        BlockDriverState *bs = bdrv_find_node(name);

        if (bs && !bdrv_is_read_only(bs)) {
            bdrv_reopen_set_read_only(bs, true, NULL);
        }
    }
}

static bool plan_drives(CpLoad *load, DiskLoad *dl, Error **errp)
{
    for (CpDriveList *l = load->machine->drives; l; l = l->next) {
        if (!plan_drive(dl, l->value, errp)) {
            return false;
        }
    }
    FOR_EACH_POINTER(CpDisk, disk, dl->disks) {
        if (!cp_machine_drive(load->machine, disk->name)) {
            error_setg(errp, "this VM has a drive '%s' that the checkpoint "
                       "lacks; start without it", disk->name);
            return false;
        }
    }
    return true;
}

static void *disks_check(CpLoad *load, Error **errp)
{
    static NotifierWithReturn migration_notifier;
    GPtrArray *disks = cp_disks(errp);
    DiskLoad *dl;

    if (!disks) {
        return NULL;
    }
    if (!migration_notifier.notify) {
        migration_add_notifier(&migration_notifier, check_migration);
    }
    dl = g_new0(DiskLoad, 1);
    dl->load = load;
    dl->disks = disks;
    dl->moves = g_array_new(false, false, sizeof(Move));
    dl->rewinds = g_array_new(false, false, sizeof(CpRewind));
    if (!plan_drives(load, dl, errp)) {
        disks_end(dl, false);
        return NULL;
    }
    return dl;
}

static bool write_journal(DiskLoad *dl, Error **errp)
{
    CpLoad *load = dl->load;

    dl->journal = cp_journal_new(cp_store_in_memory(load->store)
                                 ? NULL : cp_store_path(load->store));
    FOR_EACH_ELEMENT(CpRewind, rewind, dl->rewinds) {
        if (!cp_rewind_plan(rewind, dl->journal, errp)) {
            return false;
        }
    }
    return cp_journal_close(dl->journal, errp);
}

static bool disks_apply(void *opaque, Error **errp)
{
    DiskLoad *dl = opaque;

    if (dl->rewinds->len && !write_journal(dl, errp)) {
        return false;
    }
    FOR_EACH_ELEMENT(Move, move, dl->moves) {
        move->applied = cp_move_parents(move->disk->top, move->to, errp);
        if (!move->applied) {
            return false;
        }
    }
    return true;
}

static bool disks_commit(void *opaque, Error **errp)
{
    DiskLoad *dl = opaque;

    if (dl->journal && !cp_journal_apply(dl->journal, errp)) {
        return false;
    }
    FOR_EACH_ELEMENT(CpRewind, rewind, dl->rewinds) {
        /* Always flush: under the cache, an undone write may be on disk. */
        int ret = bdrv_flush(rewind->disk->top);

        if (ret < 0) {
            error_setg_errno(errp, -ret, "cannot flush drive '%s'",
                             rewind->disk->name);
            return false;
        }
        restart_tracking(rewind);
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

bool cp_may_resume(Error **errp)
{
    return cp_journal_check(errp);
}

bool cp_drive_attaches(BlockBackend *blk, Error **errp)
{
    BlockDriverState *bs = blk_bs(blk);

    /* An inactive image still belongs to a migration's source. */
    return !bs || cp_startup_load || blk_get_attached_dev(blk) ||
           (bs->open_flags & BDRV_O_INACTIVE) || bdrv_is_sg(bs) ||
           cp_journal_finish(blk, *blk_name(blk) ? blk_name(blk)
                                                 : bs->node_name, errp);
}

static bool all_digests_known(GPtrArray *disks)
{
    FOR_EACH_POINTER(const CpDisk, disk, disks) {
        g_autoptr(CpBacking) backing = cp_backing_describe(disk->backing);

        if (backing && !backing->digest) {
            return false;
        }
    }
    return true;
}

/* A reference to a backing image whose digest the load needs, or NULL. */
static BlockDriverState *find_unread(const CpLoad *load)
{
    g_autoptr(GPtrArray) disks = cp_disks(NULL);
    g_autoptr(CpMachine) machine = NULL;
    BlockDriverState *unread = NULL;

    /* Spare a rollback from reading the description here and again later. */
    if (!disks ||
        (load->base && !load->opts->backing_dir && all_digests_known(disks))) {
        return NULL;
    }
    machine = cp_machine_read(load->store, load->manifest, NULL);
    for (CpDriveList *l = machine ? machine->drives : NULL; l && !unread;
         l = l->next) {
        const CpBacking *backing = cp_drive_backing(load->manifest, l->value);
        const CpDisk *disk = cp_disks_find(disks, l->value->name);

        if (backing && disk) {
            unread = cp_backing_find_unread(backing, disk, load);
        }
    }
    return unread;
}

typedef struct Digest {
    BlockBackend *reader;
    CpBacking *backing;
} Digest;

static void *disks_find_slow_work(const CpLoad *load)
{
    g_autoptr(BlockDriverState) bs = find_unread(load);
    BlockBackend *reader = bs ? cp_disk_reader(bs, NULL) : NULL;
    Digest *digest = NULL;

    if (reader) {
        digest = g_new(Digest, 1);
        *digest = (Digest) { reader, cp_backing_describe(bs) };
    }
    return digest;
}

static void close_reader(void *reader)
{
    blk_unref(reader);
}

static bool coroutine_fn disks_do_slow_work(void *work)
{
    g_autofree Digest *digest = work;
    g_autoptr(CpBacking) backing = digest->backing;
    bool ok = cp_backing_digest(backing, digest->reader, NULL);

    cp_co_call(close_reader, digest->reader);
    return ok;
}

const CpLoadOps cp_load_disks = {
    .find_slow_work = disks_find_slow_work,
    .do_slow_work = disks_do_slow_work,
    .check = disks_check,
    .apply = disks_apply,
    .commit = disks_commit,
    .revert = disks_revert,
    .end = disks_end,
};
