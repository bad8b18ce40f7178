/*
 * Which of the user's images a drive's contents belong to
 *
 * A load must not overwrite an image with the contents of another, such as a
 * floppy that has been swapped or the disk of a second VM in the same store.
 * So a checkpoint names each drive's image.  A snapshot, a commit or a mirror
 * moves a disk to another file, and it is still the same disk; so a drive
 * answers to every name that it has had since its medium was put in.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block_int.h"
#include "cp/checkpoint/format/backing.h"
#include "qapi/clone-visitor.h"
#include "qapi/qapi-visit-checkpoint-machine.h"
#include "disks.h"

typedef struct Medium {
    BlockBackend *blk;
    GHashTable *names;
    Notifier removed;
} Medium;

/* BlockBackend -> Medium */
static GHashTable *media;

static void removed(Notifier *notifier, void *unused)
{
    Medium *medium = container_of(notifier, Medium, removed);

    notifier_remove(notifier);
    g_hash_table_remove(media, medium->blk);
    g_hash_table_unref(medium->names);
    g_free(medium);
}

static GHashTable *names_of(BlockBackend *blk)
{
    Medium *medium;

    media = media ?: g_hash_table_new(NULL, NULL);
    medium = g_hash_table_lookup(media, blk);
    if (!medium) {
        medium = g_new0(Medium, 1);
        medium->blk = blk;
        medium->names = g_hash_table_new_full(g_str_hash, g_str_equal, g_free,
                                              NULL);
        medium->removed.notify = removed;
        blk_add_remove_bs_notifier(blk, &medium->removed);
        g_hash_table_insert(media, blk, medium);
    }
    return medium->names;
}

static CpImageId *identify(BlockDriverState *bs)
{
    CpImageId *id = g_new0(CpImageId, 1);
    BlockDriverState *file = bs;
    g_autofree char *path = NULL;

    GRAPH_RDLOCK_GUARD_MAINLOOP();
    for (; bs; bs = bdrv_primary_bs(bs)) {
        id->encrypted |= bs->encrypted;
        file = bs;
    }
    path = g_canonicalize_filename(file->filename,
                                   path_has_protocol(file->filename) ? "/"
                                                                     : NULL);
    id->name = cp_digest_text(path);
    return id;
}

CpImageId *cp_disk_identify(const CpDisk *disk)
{
    CpImageId *id;

    if (!cp_disk_is_writable(disk)) {
        return NULL;
    }
    id = cp_disk_mode(disk) == CP_DISK_MODE_IMAGE
         ? identify(disk->top)
         : QAPI_CLONE(CpImageId, cp_overlay_image_id(disk->top));
    if (id) {
        g_hash_table_add(names_of(disk->blk), g_strdup(id->name));
    }
    return id;
}

bool cp_disk_is_known_as(const CpDisk *disk, const CpImageId *id)
{
    qapi_free_CpImageId(cp_disk_identify(disk));
    return id && g_hash_table_contains(names_of(disk->blk), id->name);
}
