/*
 * Part of block/file-posix.c
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "checkpoint/exports.h"

int cp_file_node_stat(BlockDriverState *bs, struct stat *st)
{
    BDRVRawState *s = bs->opaque;

    return bs->drv == &bdrv_file ? fstat(s->fd, st) : -1;
}
