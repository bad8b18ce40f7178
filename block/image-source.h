/*
 * The disk that the options of the block driver "checkpoint" name
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_BLOCK_IMAGE_SOURCE_H
#define CP_BLOCK_IMAGE_SOURCE_H

#include "cp/checkpoint/format/backing.h"

typedef struct CpImageSource {
    CpStore *store;
    CpManifest *manifest;
    CpMapRoot root;
    BlockBackend *backing; /* or NULL */
    /*
     * Options that go on meaning this disk, in any folder and after later
     * checkpoints.  A URL in them has no password and no query.
     */
    QDict *name;
} CpImageSource;

/*
 * Take the driver's own options out of @options, for the node @bs that is being
 * opened.  @source must be zeros at first, and be cleared after an error too.
 */
bool cp_image_source_open(CpImageSource *source, BlockDriverState *bs,
                          QDict *options, Error **errp);
void cp_image_source_clear(CpImageSource *source);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(CpImageSource, cp_image_source_clear)

#endif
