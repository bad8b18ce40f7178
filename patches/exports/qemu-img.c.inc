/*
 * Part of qemu-img.c, which links none of our files
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "cp/block/journal.h"

/* Refuse an image that is in the middle of a rollback. */
static bool cp_image_is_whole(BlockBackend *blk, const char *filename)
{
    char magic[sizeof(CP_MARK_MAGIC)];

    if (blk_pread(blk, 0, sizeof(magic), magic, 0) < 0 ||
        memcmp(magic, CP_MARK_MAGIC, sizeof(magic))) {
        return true;
    }
    error_report("'%s' is in the middle of a rollback; start QEMU on it to "
                 "finish that", filename);
    return false;
}
