/*
 * The guest's drives, as checkpoints see them
 *
 * A drive's contents are a backing image, which checkpoints only refer to, and
 * the layers above it, which they store.  The layers are the image that the
 * guest writes to and whatever else will not outlast the process:
 *
 *   disk.qcow2 | backing.qcow2                 on its own image
 *   overlay, checkpoint image | backing.qcow2  after a load that left it alone
 *
 * Functions need the BQL.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_BLOCK_DISKS_H
#define CP_BLOCK_DISKS_H

#include "block/graph-lock.h"
#include "cp/checkpoint/engine/load.h"
#include "qapi/qapi-types-block-core.h"
#include "qemu/notify.h"
#include "journal.h"

/* It has a reference to each of its nodes. */
typedef struct CpDisk {
    char *name;
    char *map_name;
    BlockBackend *blk; /* the device's; good only until the main loop runs */
    BlockDriverState *top; /* NULL for an empty drive */
    BlockDriverState *backing; /* or NULL */
    /* Top first.  A read-only medium has none, unless it is from a store. */
    GPtrArray *layers;
    int64_t size;
    bool in_job; /* a block job uses one of its nodes */
} CpDisk;

bool cp_disk_is_writable(const CpDisk *disk);

GPtrArray *cp_disks(Error **errp);
CpDisk *cp_disks_find(GPtrArray *disks, const char *name);
bool cp_disks_changed(GPtrArray *disks);

/* A BlockBackend for reading @bs, which takes and blocks no permission. */
BlockBackend *cp_disk_reader(BlockDriverState *bs, Error **errp);

/* The image that a writable drive's contents belong to, or NULL. */
CpImageId *cp_disk_identify(const CpDisk *disk);
/* Has its medium ever had the identity @id, which may be NULL? */
bool cp_disk_is_known_as(const CpDisk *disk, const CpImageId *id);

/* Bringing an image to a checkpoint */

typedef struct CpRewind {
    const CpDisk *disk;
    CpStore *store;
    CpMapRoot to;
    BlockDriverState *backing; /* under @to, or NULL */
    /*
     * Optional: except for the blocks set in @written, the drive now reads as
     * the map @from, which has the same size and backing image as @to.
     */
    const CpMapRoot *from;
    BdrvDirtyBitmap *written;
} CpRewind;

/* Put what differs into @journal.  The drive must be drained. */
bool cp_rewind_plan(const CpRewind *rewind, CpJournal *journal, Error **errp);

/* Overlays */

/* Where the writes to a writable drive go now. */
CpDiskMode cp_disk_mode(const CpDisk *disk);
/* Has the user asked, as with -snapshot, that its image be never written? */
bool cp_disk_is_snapshot(const CpDisk *disk);

/* An overlay on @image, to take the place of @disk's top node. */
BlockDriverState *cp_overlay_open(const CpLoad *load, const CpDisk *disk,
                                  CpDiskMode mode, BlockDriverState *image,
                                  const CpImageId *id, Error **errp);
/* The @id that the overlay @bs was opened with; NULL for any other node. */
CpImageId *cp_overlay_image_id(BlockDriverState *bs);
bool cp_overlay_has_snapshots(BlockDriverState *bs);
/* A temporary overlay on @bs, for a drive that is about to be loaded. */
BlockDriverState *cp_overlay_open_temporary(BlockDriverState *bs, Error **errp);
/*
 * A load has taken the drive off @bs.  If that is a kept overlay, remove its
 * file unless it is still needed; writes that are @undone need no file.
 */
void cp_overlay_leave(BlockDriverState *bs, bool undone);

/* Both nodes must be drained. */
bool cp_move_parents(BlockDriverState *from, BlockDriverState *to,
                     Error **errp);
/* Swap their node names, and let the monitor own @to if it owns @from. */
void cp_hand_over_name(BlockDriverState *from, BlockDriverState *to);

/* Sharing images with a running VM */

/*
 * For -load-cp, give every image the effect of snapshot=on,force-share=on.
 * Pass each -blockdev to the first before it is added, and call the second
 * before the -drive options are used.
 */
void cp_share_blockdev(BlockdevOptions *options);
bool cp_share_drives(Error **errp);
/* Is the temporary overlay of @blk there only for -load-cp's sake? */
bool cp_share_added_overlay(BlockBackend *blk);
/* After the load: give back to the user the images that no device has. */
void cp_share_done(void);
/* Stop sharing @bs and all below it, as a backing image must not change. */
void GRAPH_RDLOCK cp_share_end(BlockDriverState *bs);

/* Trackers: what the guest wrote to a drive */

typedef struct CpTracker {
    /* Becomes NULL when loadvm, a migration or an unplug takes the image. */
    BdrvDirtyBitmap *bitmap;
    /* Set by the caller once @bitmap is relative to a checkpoint. */
    bool has_baseline;

    /* Private */
    BlockDriverState *top;
    char *backing_stamp;
    Notifier untrack;
} CpTracker;

/* Creates a new one if the top node or the backing image has changed. */
CpTracker *cp_tracker_get(const CpDisk *disk, const char *backing_stamp,
                          Error **errp);
/* The tracker of @disk, if it has followed it since the last checkpoint. */
CpTracker *cp_tracker_find(const CpDisk *disk);
/* Free the session's trackers, except those of @disks. */
void cp_trackers_drop_unused(GPtrArray *disks);

/* Backing images */

/* NULL for a NULL @bs.  The digest is NULL unless it is known already. */
CpBacking *cp_backing_describe(BlockDriverState *bs);
/* Fill in the digest by reading @reader. */
bool coroutine_mixed_fn cp_backing_digest(CpBacking *backing,
                                          BlockBackend *reader, Error **errp);
/*
 * Find what @wanted describes: in @load's backing-dir, under @disk, or where
 * this process last had it.  Returns a reference.
 */
BlockDriverState *cp_backing_find(const CpBacking *wanted, const CpDisk *disk,
                                  const CpLoad *load, Error **errp);
/*
 * A reference to the first image whose digest cp_backing_find() would have to
 * compute, or NULL.  Once that is known, another call gives the next.
 */
BlockDriverState *cp_backing_find_unread(const CpBacking *wanted,
                                         const CpDisk *disk,
                                         const CpLoad *load);

/* Checkpoint images: read-only nodes that show a map over a backing image */

/* The node takes a reference to @pin, which may be NULL. */
BlockDriverState *cp_image_open(CpStore *store, CpMapRoot root, CpPin *pin,
                                BlockDriverState *backing, Error **errp);
/* A node that the user has opened is an image, but not a loaded one. */
bool cp_is_image(BlockDriverState *bs);
bool cp_is_loaded_image(BlockDriverState *bs);
bool cp_image_is_of(BlockDriverState *bs, CpStore *store);
/* The map that @bs shows, if it is a pinned image from @store. */
const CpMapRoot *cp_image_root(BlockDriverState *bs, CpStore *store);

#endif
