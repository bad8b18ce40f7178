/*
 * Copying a set of a drive's blocks to the writer
 *
 * Functions need the BQL.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_BLOCK_DISK_COPY_H
#define CP_BLOCK_DISK_COPY_H

#include "cp/checkpoint/engine/capture.h"
#include "qemu/hbitmap.h"

typedef struct CpDiskCopy CpDiskCopy;

/* Takes @blocks.  By the end they are all set in @done, copied or not. */
CpDiskCopy *cp_disk_copy_new(CpCapture *cap, BlockBackend *reader, CpMap *map,
                             HBitmap *blocks, HBitmap *done);

/* Copy the blocks as they are when each is read.  Frees @copy; 0 or -errno. */
int coroutine_fn cp_disk_copy_run(CpDiskCopy *copy);

/*
 * Or copy them as they are at one instant: freeze while the drive is drained,
 * start once it no longer is, and finish from the engine's coroutine.  Until
 * the copy is complete, any other drain waits for it.
 */
void cp_disk_copy_freeze(CpDiskCopy *copy);
void cp_disk_copy_start(CpDiskCopy *copy);
/* Frees @copy; returns 0 or -errno. */
int coroutine_fn cp_disk_copy_finish(CpDiskCopy *copy, bool cancel);

#endif
