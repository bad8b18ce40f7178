/*
 * A file in memory, below a block node, that knows what a power cut would leave
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef TESTS_RAM_DISK_H
#define TESTS_RAM_DISK_H

#include "block/block-common.h"

typedef enum RamDiskOp {
    RAM_DISK_READ,
    RAM_DISK_WRITE,
    RAM_DISK_SYNC,
} RamDiskOp;

typedef struct RamDisk RamDisk;

struct RamDisk {
    GByteArray *bytes; /* as a reader sees them */
    GByteArray *synced; /* NULL unless made with @cuttable */
    GArray *unsynced;
    GMutex lock;
    /* Comes before each request, and may yield, or fail it. */
    int coroutine_fn (*hook)(RamDisk *disk, RamDiskOp op);
};

RamDisk *ram_disk_new(bool cuttable);
void ram_disk_free(RamDisk *disk);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(RamDisk, ram_disk_free)

/* What a new process would find if this one were killed. */
RamDisk *ram_disk_copy(RamDisk *disk);
/* What a power cut might leave: any of the sectors that were not synced. */
RamDisk *ram_disk_cut(RamDisk *disk);

BlockDriverState *ram_disk_open(RamDisk *disk, bool writable);

#endif
