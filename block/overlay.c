/*
 * The overlays that loaded drives write to, and how long their files last
 *
 * A scratch overlay is unlinked from the start.  The name of a kept one marks
 * it as unused until just before its first write, so a VM that is killed leaves
 * a file that counts only if it has writes.  When QEMU exits normally, the file
 * is removed if a durable checkpoint has all of its contents.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block_int.h"
#include "block/dirty-bitmap.h"
#include "block/snapshot.h"
#include "cp/checkpoint/format/backing.h"
#include "qapi/clone-visitor.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "qapi/qapi-visit-checkpoint-machine.h"
#include "qemu/lockable.h"
#include "qemu/memalign.h"
#include "qemu/units.h"
#include "disks.h"
#include "overlay-file.h"
#include "scratch.h"

#define COMPARE_SIZE (256 * KiB)

typedef struct Overlay {
    /* Constant */
    char *drive;
    char *path; /* NULL for scratch */
    char *store_path;
    CpImageId *image_id; /* or NULL */
    bool snapshot; /* see cp_disk_is_snapshot() */

    /* Under the BQL */
    BlockDriverState *top; /* NULL once it is closed */
    Notifier untrack;
    int64_t saved_gen; /* the write_gen that a checkpoint has, or -1 */
    char *saved_in; /* that checkpoint's store; NULL if it is the loaded one */

    /* Under @lock */
    BlockDriverState *file; /* until the first write */
    bool written;
} Overlay;

/* Changing the list takes both the BQL and @lock. */
static GSList *overlays;
static QemuMutex lock;

static Overlay *find(BlockDriverState *top)
{
    for (GSList *l = overlays; l; l = l->next) {
        if (((Overlay *)l->data)->top == top) {
            return l->data;
        }
    }
    return NULL;
}

static void forget(Overlay *overlay)
{
    WITH_QEMU_LOCK_GUARD(&lock) {
        overlays = g_slist_remove(overlays, overlay);
    }
    if (overlay->top) {
        notifier_remove(&overlay->untrack);
    }
    g_free(overlay->drive);
    g_free(overlay->path);
    g_free(overlay->store_path);
    g_free(overlay->saved_in);
    qapi_free_CpImageId(overlay->image_id);
    g_free(overlay);
}

CpDiskMode cp_disk_mode(const CpDisk *disk)
{
    Overlay *overlay = find(disk->top);

    if (overlay) {
        return overlay->path ? CP_DISK_MODE_OVERLAY : CP_DISK_MODE_SCRATCH;
    }
    return cp_disk_is_snapshot(disk) ? CP_DISK_MODE_SCRATCH
                                     : CP_DISK_MODE_IMAGE;
}

bool cp_disk_is_snapshot(const CpDisk *disk)
{
    Overlay *overlay = find(disk->top);

    return overlay ? overlay->snapshot
                   : (disk->top->open_flags & BDRV_O_TEMPORARY) &&
                     !cp_share_added_overlay(disk->blk);
}

CpImageId *cp_overlay_image_id(BlockDriverState *bs)
{
    Overlay *overlay = find(bs);

    return overlay ? overlay->image_id : NULL;
}

/* Creating */

static char *unused_path(const char *path)
{
    return g_strconcat(path, CP_OVERLAY_UNUSED, NULL);
}

/* Take CP_OVERLAY_UNUSED off the name of the file.  Needs @lock. */
static void mark_used(Overlay *overlay)
{
    g_autofree char *unused = unused_path(overlay->path);
    g_autofree char *folder = g_path_get_dirname(overlay->path);

    if (rename(unused, overlay->path) < 0 || !cp_sync_name(overlay->path) ||
        !cp_sync_name(folder)) {
        error_report("Cannot keep the writes to drive '%s' in '%s': %s",
                     overlay->drive, overlay->path, strerror(errno));
    }
    qatomic_set(&overlay->file->before_write, NULL);
    overlay->written = true;
    overlay->file = NULL;
}

/* This runs in the drive's thread, and delays the guest's first write. */
static void coroutine_fn before_first_write(BlockDriverState *file,
                                            int64_t offset, int64_t bytes)
{
    QEMU_LOCK_GUARD(&lock);
    for (GSList *l = overlays; l; l = l->next) {
        if (((Overlay *)l->data)->file == file) {
            mark_used(l->data);
        }
    }
}

/*
 * Called when the node is closed (it has no driver then), changes other than by
 * a write, as in loadvm, or becomes the backing file of a snapshot.
 */
static void untrack(Notifier *notifier, void *opaque)
{
    Overlay *overlay = container_of(notifier, Overlay, untrack);
    BlockDriverState *top = opaque;

    if (!top->drv && !overlay->path) {
        forget(overlay);
        return;
    }
    QEMU_LOCK_GUARD(&lock);
    overlay->saved_gen = -1;
    if (!top->drv) {
        notifier_remove(notifier);
        overlay->top = overlay->file = NULL;
    } else if (overlay->file) {
        mark_used(overlay);
    }
}

/*
 * Stock commands open a job's target or a snapshot with the flags of the
 * drive's node, so BDRV_O_TEMPORARY there would delete the user's new file,
 * and BDRV_O_NO_FLUSH would leave it unsynced.
 */
static int flags_like(BlockDriverState *bs)
{
    return bs->open_flags & BDRV_O_UNMAP;
}

BlockDriverState *cp_overlay_open_temporary(BlockDriverState *bs, Error **errp)
{
    BlockDriverState *overlay = cp_scratch_create(bs, flags_like(bs),
                                                  cp_has_encryption(bs), errp);

    if (overlay) {
        overlay->detect_zeroes = bs->detect_zeroes;
    }
    return overlay;
}

static void __attribute__((constructor)) init_overlays(void)
{
    qemu_mutex_init(&lock);
}

/*
 * Whoever may prune the store must see which checkpoints have overlays: its
 * owner, and its group if the folder is setgid.
 */
static char *folder_in_store(CpStore *store)
{
    g_autofree char *path = g_canonicalize_filename(cp_store_path(store), NULL);
    char *folder = g_build_filename(path, CP_OVERLAY_DIR, NULL);
    struct stat st;

    if (stat(path, &st) == 0 && mkdir(folder, 0700) == 0 &&
        (((st.st_mode & S_ISGID) && chmod(folder, st.st_mode & 03770) < 0) ||
         (geteuid() == 0 && chown(folder, st.st_uid, st.st_gid) < 0))) {
        warn_report("'%s' could not be given the store's permissions: %s",
                    folder, strerror(errno));
    }
    return folder;
}

static bool create_kept_in(Overlay *overlay, const char *folder,
                           BlockDriverState *image, BlockDriverState *like,
                           GBytes *key, const CpOverlayOrigin *origin,
                           Error **errp)
{
    g_autofree char *path = g_strdup_printf("%s/%" PRId64 "-XXXXXX.qcow2",
                                            folder, origin->id);
    int fd = g_mkstemp_full(path, O_RDWR | O_CLOEXEC, 0600);
    g_autofree char *unused = unused_path(path);

    if (fd < 0) {
        error_setg_errno(errp, errno, "'%s'", folder);
        return false;
    }
    close(fd);
    /* Rename it only once it is locked, or another QEMU might tidy it away. */
    overlay->top = cp_overlay_file_create(path, image, key, origin,
                                          flags_like(like), errp);
    if (overlay->top && rename(path, unused) < 0) {
        error_setg_errno(errp, errno, "'%s'", path);
        g_clear_pointer(&overlay->top, bdrv_unref);
    }
    if (!overlay->top) {
        unlink(path);
        return false;
    }
    cp_overlay_files_tidy(folder);
    overlay->path = g_steal_pointer(&path);

    GRAPH_RDLOCK_GUARD_MAINLOOP();
    for (BlockDriverState *bs = overlay->top; bs; bs = bdrv_primary_bs(bs)) {
        overlay->file = bs;
    }
    overlay->file->before_write = before_first_write;
    return true;
}

static void create_kept(Overlay *overlay, const CpLoad *load,
                        const CpDisk *disk, BlockDriverState *image,
                        Error **errp)
{
    ERRP_GUARD();
    const CpManifest *m = load->manifest;
    CpOverlayOrigin origin = { m->id, m->uid, m->member, disk->name };
    g_autoptr(GBytes) key = load->secret
        ? cp_overlay_key(load->store, load->secret, errp) : NULL;
    /* Without a pin, as behind a URL, an overlay cannot hold its checkpoint. */
    g_autofree char *in_store = m->pin ? folder_in_store(load->store) : NULL;
    g_autofree char *of_user = NULL;

    if (*errp || (in_store && create_kept_in(overlay, in_store, image,
                                             disk->top, key, &origin, NULL))) {
        return;
    }
    of_user = cp_user_state_path(CP_OVERLAY_DIR);
    g_mkdir_with_parents(of_user, 0700);
    if (!create_kept_in(overlay, of_user, image, disk->top, key, &origin,
                        errp)) {
        error_prepend(errp, "cannot make an overlay in the store, nor where "
                      "XDG_STATE_HOME says (disks=scratch needs none): ");
    }
}

BlockDriverState *cp_overlay_open(const CpLoad *load, const CpDisk *disk,
                                  CpDiskMode mode, BlockDriverState *image,
                                  const CpImageId *id, Error **errp)
{
    g_autofree Overlay *overlay = g_new0(Overlay, 1);

    GLOBAL_STATE_CODE();
    if (mode == CP_DISK_MODE_OVERLAY) {
        create_kept(overlay, load, disk, image, errp);
    } else {
        overlay->top = cp_scratch_create(image, flags_like(disk->top),
                                         load->secret || load->encrypted, errp);
    }
    if (!overlay->top) {
        return NULL;
    }
    overlay->top->detect_zeroes = disk->top->detect_zeroes;
    overlay->drive = g_strdup(disk->name);
    overlay->store_path = g_strdup(cp_store_path(load->store));
    overlay->image_id = QAPI_CLONE(CpImageId, id);
    overlay->snapshot = cp_disk_is_snapshot(disk);
    overlay->untrack.notify = untrack;
    notifier_list_add(&overlay->top->untrack_notifiers, &overlay->untrack);

    QEMU_LOCK_GUARD(&lock);
    overlays = g_slist_append(overlays, overlay);
    return ((Overlay *)g_steal_pointer(&overlay))->top;
}

/* Ending */

/* A checkpoint has become durable: note which overlays it has in full. */
static void note_saved(void *store)
{
    g_autoptr(GPtrArray) disks = cp_disks(NULL);

    for (unsigned i = 0; disks && i < disks->len; i++) {
        const CpDisk *disk = disks->pdata[i];
        Overlay *overlay = disk->top ? find(disk->top) : NULL;
        CpTracker *tracker = overlay ? cp_tracker_find(disk) : NULL;
        unsigned gen = tracker ? qatomic_load_acquire(&disk->top->write_gen)
                               : 0;

        /* A write is in flight until it has set its dirty bits. */
        if (tracker && !qatomic_load_acquire(&disk->top->in_flight) &&
            !bdrv_get_dirty_count(tracker->bitmap)) {
            overlay->saved_gen = gen;
            g_free(overlay->saved_in);
            overlay->saved_in = g_strdup(cp_store_path(store));
        }
    }
}

bool cp_overlay_has_snapshots(BlockDriverState *bs)
{
    g_autofree QEMUSnapshotInfo *list = NULL;

    return bdrv_snapshot_list(bs, &list) != 0;
}

/* The image that an external snapshot has put on top of @bs, or NULL. */
static BlockDriverState *image_above(BlockDriverState *bs)
{
    BdrvChild *parent;

    GRAPH_RDLOCK_GUARD_MAINLOOP();
    QLIST_FOREACH(parent, &bs->parents, next_parent) {
        if (parent->role & BDRV_CHILD_COW) {
            return parent->opaque;
        }
    }
    return NULL;
}

static bool is_saved(Overlay *overlay)
{
    return overlay->saved_gen == qatomic_read(&overlay->top->write_gen) &&
           (!overlay->saved_in || cp_store_exists(overlay->saved_in));
}

/* Some devices, such as flash, rewrite the same contents after a load. */
static bool reads_as_loaded(BlockDriverState *top)
{
    QEMU_AUTO_VFREE uint8_t *ours = qemu_blockalign(top, 2 * COMPARE_SIZE);
    uint8_t *theirs = ours + COMPARE_SIZE;
    int64_t size = bdrv_getlength(top), bytes;
    g_autoptr(BlockBackend) reader = cp_disk_reader(top, &error_abort);
    BdrvChild *below = top->backing;
    bool same = below && cp_is_image(below->bs) &&
                bdrv_getlength(below->bs) == size;

    for (int64_t at = 0; same && at < size; at += bytes) {
        if (bdrv_is_allocated(top, at, size - at, &bytes) || !bytes) {
            bytes = MIN(COMPARE_SIZE, size - at);
            same = blk_pread(reader, at, bytes, ours, 0) == 0 &&
                   bdrv_pread(below, at, bytes, theirs, 0) == 0 &&
                   !memcmp(ours, theirs, bytes);
        }
    }
    return same;
}

/*
 * Remove the file unless it is needed, and return whether it stays.  Internal
 * and external snapshots need it, since no checkpoint has them.
 */
static bool stays(Overlay *overlay, bool undone)
{
    BlockDriverState *top = overlay->top;
    g_autofree char *unused = unused_path(overlay->path);

    if (overlay->written &&
        (!top || image_above(top) || cp_overlay_has_snapshots(top) ||
         (!undone && !is_saved(overlay) && !reads_as_loaded(top)))) {
        /* In case mark_used() has failed. */
        rename(unused, overlay->path);
        return true;
    }
    unlink(overlay->written ? overlay->path : unused);
    return false;
}

void cp_overlay_leave(BlockDriverState *bs, bool undone)
{
    Overlay *overlay = find(bs);

    if (overlay && overlay->path && !stays(overlay, undone)) {
        forget(overlay);
    }
}

static bool report_kept(const Overlay *overlay)
{
    g_autofree char *store = g_shell_quote(overlay->store_path);
    g_autofree char *file = g_shell_quote(overlay->path);
    g_autofree char *drive = g_shell_quote(overlay->drive);
    BlockDriverState *above = overlay->top ? image_above(overlay->top) : NULL;

    if (!g_file_test(overlay->path, G_FILE_TEST_EXISTS)) {
        error_report("The writes to drive '%s' are lost: '%s' has been removed",
                     overlay->drive, overlay->path);
        return false;
    }
    info_report("The writes to drive '%s' are kept in an overlay. To make an "
                "image of it: qemu-cp export %s --overlay %s --disk %s OUT",
                overlay->drive, store, file, drive);
    if (above) {
        g_autofree char *name = g_shell_quote(above->filename);

        info_report("Later writes are in %s, which then needs: qemu-img rebase "
                    "-u -F qcow2 -b OUT %s", name, name);
    }
    return true;
}

/* Report the files that stay, and remove the others.  False if one is lost. */
static bool disks_exiting(void)
{
    bool ok = true;

    while (overlays) {
        Overlay *overlay = overlays->data;

        if (overlay->path && stays(overlay, false)) {
            ok &= report_kept(overlay);
        }
        forget(overlay);
    }
    return ok;
}

static void disks_status(CpStatus *status)
{
    CpOverlayInfoList **tail = &status->overlays;

    QEMU_LOCK_GUARD(&lock);
    for (GSList *l = overlays; l; l = l->next) {
        const Overlay *overlay = l->data;

        if (overlay->path && (overlay->top || overlay->written)) {
            CpOverlayInfo *info = g_new0(CpOverlayInfo, 1);

            info->drive = g_strdup(overlay->drive);
            info->file = g_strdup(overlay->path);
            info->written = overlay->written;
            QAPI_LIST_APPEND(tail, info);
        }
    }
    status->has_overlays = status->overlays;
}

static void coroutine_fn disks_taken(CpManifest *manifest)
{
    if (!cp_store_in_memory(cp_session()->store) && overlays &&
        !cp_overtaken()) {
        cp_co_call(note_saved, cp_session()->store);
    }
}

static void disks_replaced(void)
{
    cp_journal_forget(true);
}

const CpListener cp_disks_listener = {
    .taken = disks_taken,
    .replaced = disks_replaced,
    .status = disks_status,
    .exiting = disks_exiting,
};
