/*
 * What QEMU asks before it makes the overlay of -snapshot; see patches/
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_SNAPSHOT_HOOKS_H
#define CHECKPOINT_SNAPSHOT_HOOKS_H

/*
 * False if QEMU's own plain overlay will do for @bs.  Otherwise *@overlay is an
 * encrypted one on top of @bs, or NULL with @errp set.  @flags and @options are
 * those that QEMU would open its own with.  Needs the BQL.
 */
typedef bool CpSnapshotHook(BlockDriverState *bs, int flags, QDict *options,
                            BlockDriverState **overlay, Error **errp);

/* The tools leave it NULL. */
extern CpSnapshotHook *cp_snapshot_hook;

#endif
