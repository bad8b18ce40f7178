/*
 * Opening the images of a -load-cp command line read-only and unlocked
 *
 * Unless it has disks=image, the load replaces every writable image. So there
 * is no need to lock it, and the VM that is being checkpointed may well be
 * writing to it.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block_int.h"
#include "checkpoint/exports.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-block-core.h"
#include "qemu/config-file.h"
#include "qemu/option.h"
#include "system/blockdev.h"
#include "disks.h"

/* The names of the -blockdev nodes that would be writable without -load-cp */
static GSList *shared_nodes;
/* The QemuOpts of each -drive that we have not changed */
static GSList *untouched_drives;
/* The names of the -blockdev nodes that have a temporary overlay */
static GSList *overlaid_nodes;
static bool sharing;

void cp_share_blockdev(BlockdevOptions *options)
{
    if (options->node_name && !options->read_only) {
        options->has_read_only = options->read_only = true;
        options->has_force_share = options->force_share = true;
        shared_nodes = g_slist_prepend(shared_nodes,
                                       g_strdup(options->node_name));
    }
}

/* The overlay goes below any filters, so that a throttle stays in force. */
static bool add_overlay(BlockDriverState *bs, Error **errp)
{
    g_autoptr(BlockDriverState) overlay = NULL;
    BlockDriverState *below;
    bool moved;

    bdrv_graph_rdlock_main_loop();
    below = bdrv_filter_bs(bs);
    bdrv_graph_rdunlock_main_loop();
    if (below) {
        cp_node_set_force_share(bs, false);
        return add_overlay(below, errp) &&
               bdrv_reopen_set_read_only(bs, false, errp) == 0;
    }

    overlay = cp_overlay_open_temporary(bs, errp);
    if (!overlay) {
        return false;
    }
    /* As with -snapshot, the flag keeps it from counting as a backing image. */
    overlay->open_flags |= BDRV_O_TEMPORARY;
    bdrv_drain_all_begin();
    moved = cp_move_parents(bs, overlay, errp);
    bdrv_drain_all_end();
    cp_hand_over_name(bs, overlay);
    return moved;
}

static int share_drive(void *opaque, QemuOpts *opts, Error **errp)
{
    static const char *const flags[] = {
        "readonly", BDRV_OPT_READ_ONLY, "snapshot",
    };
    const char *file = qemu_opt_get(opts, "file");
    bool has_image = (file && file[0]) || qemu_opt_get(opts, "file.filename");
    bool read_only = !g_strcmp0(qemu_opt_get(opts, "media"), "cdrom");

    /* -drive has no schema yet, so its values are still text. */
    for (int i = 0; i < ARRAY_SIZE(flags); i++) {
        bool on = false;

        qapi_bool_parse(flags[i], qemu_opt_get(opts, flags[i]) ?: "off", &on,
                        NULL);
        read_only |= on;
    }
    if (!has_image || read_only) {
        untouched_drives = g_slist_prepend(untouched_drives, opts);
    } else {
        qemu_opt_set(opts, "snapshot", "on", &error_abort);
        qemu_opt_set(opts, BDRV_OPT_FORCE_SHARE, "on", &error_abort);
    }
    return 0;
}

bool cp_share_drives(Error **errp)
{
    sharing = true;
    qemu_opts_foreach(qemu_find_opts("drive"), share_drive, NULL, NULL);
    for (GSList *l = shared_nodes; l; l = l->next) {
        BlockDriverState *bs = bdrv_find_node(l->data);

        if (!QLIST_EMPTY(&bs->parents)) {
            continue;
        }
        overlaid_nodes = g_slist_prepend(overlaid_nodes, g_strdup(l->data));
        if (!add_overlay(bs, errp)) {
            return false;
        }
    }
    g_slist_free_full(g_steal_pointer(&shared_nodes), g_free);
    return true;
}

bool cp_share_added_overlay(BlockBackend *blk)
{
    DriveInfo *drive = blk_legacy_dinfo(blk);

    return sharing && !(drive && g_slist_find(untouched_drives, drive->opts));
}

static void share_again(BlockDriverState *bs)
{
    GRAPH_RDLOCK_GUARD_MAINLOOP();
    for (; bs; bs = bdrv_primary_bs(bs)) {
        cp_node_set_force_share(bs, true);
    }
}

/* Nodes that -blockdev made one by one do not inherit from their parents. */
static bool make_writable(BlockDriverState *bs, Error **errp)
{
    BlockDriverState *below;

    bdrv_graph_rdlock_main_loop();
    below = bdrv_primary_bs(bs);
    cp_share_end(bs);
    bdrv_graph_rdunlock_main_loop();
    return (!below || below->inherits_from == bs ||
            make_writable(below, errp)) &&
           bdrv_reopen_set_read_only(bs, false, errp) == 0;
}

/*
 * Take our overlay off an image that the load has left in place.  The user does
 * not know of that overlay, and what is written to it would be lost.
 */
static void remove_overlay(BlockDriverState *root)
{
    BlockDriverState *overlay, *image;
    g_autofree char *name = NULL;
    Error *err = NULL;

    bdrv_graph_rdlock_main_loop();
    overlay = bdrv_skip_filters(root);
    image = bdrv_cow_bs(overlay);
    bdrv_graph_rdunlock_main_loop();
    if (!image || !(overlay->open_flags & BDRV_O_TEMPORARY)) {
        return;
    }
    if (!make_writable(image, &err)) {
        warn_reportf_err(err, "'%s' stays read-only: ", image->filename);
        share_again(image);
    }
    bdrv_ref(overlay);
    bdrv_drain_all_begin();
    cp_move_parents(overlay, image, &error_fatal);
    bdrv_drain_all_end();
    cp_hand_over_name(overlay, image);
    name = g_strdup(overlay->node_name);
    bdrv_unref(overlay);
    /* It is gone already, unless the monitor owns it. */
    qmp_blockdev_del(name, NULL);
}

void cp_share_done(void)
{
    for (BlockBackend *blk = blk_next(NULL); blk; blk = blk_next(blk)) {
        if (blk_legacy_dinfo(blk) && cp_share_added_overlay(blk) &&
            blk_bs(blk)) {
            remove_overlay(blk_bs(blk));
        }
    }
    for (GSList *l = overlaid_nodes; l; l = l->next) {
        BlockDriverState *bs = bdrv_find_node(l->data);

        if (bs) {
            remove_overlay(bs);
        }
    }
    sharing = false;
    g_clear_pointer(&untouched_drives, g_slist_free);
    g_slist_free_full(g_steal_pointer(&overlaid_nodes), g_free);
}

void cp_share_end(BlockDriverState *bs)
{
    BdrvChild *child;

    cp_node_set_force_share(bs, false);
    QLIST_FOREACH(child, &bs->children, next) {
        cp_share_end(child->bs);
    }
}
