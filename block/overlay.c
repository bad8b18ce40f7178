/*
 * Temporary overlays, and putting one node in the place of another
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block-io.h"
#include "block/block_int.h"
#include "checkpoint/disks.h"
#include "qapi/error.h"
#include "qobject/qdict.h"

/*
 * Stock commands open a job's target or a snapshot with the flags of the
 * drive's node, so BDRV_O_TEMPORARY there would delete the user's new file,
 * and BDRV_O_NO_FLUSH would leave it unsynced.
 */
BlockDriverState *cp_overlay_open(BlockDriverState *image,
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

bool cp_move_parents(BlockDriverState *from, BlockDriverState *to, Error **errp)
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

void cp_hand_over_name(BlockDriverState *from, BlockDriverState *to)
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
