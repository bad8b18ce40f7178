/*
 * Putting one node in the place of another
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block_int.h"
#include "disks.h"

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
    if (QTAILQ_IN_USE(from, monitor_list) && !QTAILQ_IN_USE(to, monitor_list)) {
        bdrv_ref(to);
        bdrv_set_monitor_owned(to);
    }
}
