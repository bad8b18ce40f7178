/*
 * Opening the images of a -load-cp command line read-only and unlocked
 *
 * The load replaces every writable image, so there is no need to lock it, and
 * the VM that is being checkpointed may well be writing to it.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block-io.h"
#include "block/block_int.h"
#include "checkpoint/disks.h"
#include "qapi/error.h"
#include "qobject/qdict.h"

/* The names of the -blockdev nodes that would be writable without -load-cp */
static GSList *shared_nodes;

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

    overlay = cp_overlay_open(bs, bs, errp);
    if (!overlay) {
        return false;
    }
    /* As with -snapshot, this one is no part of a drive's base. */
    overlay->open_flags |= BDRV_O_TEMPORARY;
    bdrv_drain_all_begin();
    moved = cp_move_parents(bs, overlay, errp);
    bdrv_drain_all_end();
    cp_hand_over_name(bs, overlay);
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

void cp_share_end(BlockDriverState *bs)
{
    BdrvChild *child;

    stop_sharing(bs);
    QLIST_FOREACH(child, &bs->children, next) {
        cp_share_end(child->bs);
    }
}
