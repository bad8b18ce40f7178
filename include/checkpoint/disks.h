/*
 * The guest's drives, as checkpoints see them
 *
 * A drive's contents are a base, which checkpoints only refer to, and the
 * layers above it, which they store.  The layers are the image that the guest
 * writes to and whatever else will not outlast the process:
 *
 *   overlay.qcow2 | base.qcow2                      as started
 *   temporary qcow2, checkpoint image | base.qcow2  after a load
 *
 * Functions need the BQL.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_DISKS_H
#define CHECKPOINT_DISKS_H

#include "block/graph-lock.h"
#include "checkpoint/store.h"
#include "qapi/qapi-types-block-core.h"
#include "qapi/qapi-types-checkpoint-machine.h"
#include "qemu/coroutine.h"
#include "qemu/notify.h"

/* This holds references to its nodes. */
typedef struct CpDisk {
    char *name;
    char *map_name;
    BlockDriverState *top; /* NULL for an empty drive */
    BlockDriverState *base; /* or NULL */
    /* From the top down; none if read-only, unless the store held it. */
    GPtrArray *layers;
    int64_t size;
    bool in_job; /* a block job uses one of its nodes */
} CpDisk;

bool cp_disk_is_writable(const CpDisk *disk);

GPtrArray *cp_disks(Error **errp);
CpDisk *cp_disks_find(GPtrArray *disks, const char *name);
bool cp_disks_changed(GPtrArray *disks);

/* A BlockBackend that reads @bs and stands in nobody's way. */
BlockBackend *cp_disk_reader(BlockDriverState *bs, Error **errp);

/* Overlays */

/* An unlinked qcow2 on @image that treats discards and zeros as @like does. */
BlockDriverState *cp_overlay_open(BlockDriverState *image,
                                  BlockDriverState *like, Error **errp);
/* Both nodes must be drained. */
bool cp_move_parents(BlockDriverState *from, BlockDriverState *to,
                     Error **errp);
/* Make commands that name @from, or delete it, mean @to from now on. */
void cp_hand_over_name(BlockDriverState *from, BlockDriverState *to);

/* Sharing images with a running VM */

/*
 * For -load-cp, give every image the effect of snapshot=on,force-share=on.
 * Pass each -blockdev to the first before it is added, and call the second
 * before the -drive options are used.
 */
void cp_share_blockdev(BlockdevOptions *options);
bool cp_share_drives(Error **errp);
/* Lock @bs and all below it after all: a base must not change under us. */
void GRAPH_RDLOCK cp_share_end(BlockDriverState *bs);

/* Trackers: what the guest wrote to a drive */

typedef struct CpTracker {
    /* Becomes NULL when loadvm, a migration or an unplug takes the image. */
    BdrvDirtyBitmap *bitmap;
    /* Set by the caller once @bitmap is relative to a checkpoint. */
    bool has_baseline;

    /* Private */
    BlockDriverState *top;
    char *base_stamp;
    Notifier untrack;
} CpTracker;

/* The same one as last time, unless the image or its base is another. */
CpTracker *cp_tracker_get(const CpDisk *disk, const char *base_stamp,
                          Error **errp);
/* Free all trackers but those of @disks, which may be NULL. */
void cp_trackers_keep(GPtrArray *disks);

/* Backing images */

/* The digest is NULL unless it is known already. */
CpBacking *cp_backing_describe(BlockDriverState *bs);
/* Fill in the digest by reading @reader. */
bool coroutine_fn cp_backing_co_digest(CpBacking *backing, BlockBackend *reader,
                                       Error **errp);
/*
 * Find what @wanted describes: in @dir, under @disk, or where this process
 * last had it.  Returns a reference.
 */
BlockDriverState *cp_backing_find(const CpBacking *wanted, const CpDisk *disk,
                                  const char *dir, Error **errp);

/* Checkpoint images: read-only nodes that show a map over its base */

/* The node takes a reference to @pin, which may be NULL. */
BlockDriverState *cp_image_open(CpStore *store, CpMapRoot root, CpPin *pin,
                                BlockDriverState *base, Error **errp);
bool cp_is_image(BlockDriverState *bs);
/* The map that @bs shows, if it is a pinned image from @store. */
const CpMapRoot *cp_image_root(BlockDriverState *bs, CpStore *store);

#endif
