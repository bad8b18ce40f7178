/*
 * Temporary overlays
 *
 * scratch.c also makes that of -snapshot for an encrypted node, in QEMU and in
 * its tools.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_BLOCK_SCRATCH_H
#define CP_BLOCK_SCRATCH_H

/* An unlinked overlay on @image.  If it is encrypted, no one has the key. */
BlockDriverState *cp_scratch_create(BlockDriverState *image, int flags,
                                    bool encrypt, Error **errp);
/* Is @bs encrypted, or any node below it? */
bool cp_has_encryption(BlockDriverState *bs);

#endif
