/*
 * A guest's memory and disks, read from a checkpoint without a VM
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef TOOLS_GUEST_H
#define TOOLS_GUEST_H

#include "cp/checkpoint/format/format.h"

/* It owns only @machine and @maps. */
typedef struct Guest {
    CpStore *store;
    const CpManifest *manifest;
    CpMachine *machine;
    GHashTable *maps; /* CpMapping -> CpMap, for guest_read_memory() */
} Guest;

/* Read @guest->machine, and check that it fits the manifest's maps. */
bool guest_describe(Guest *guest, Error **errp);
/* By guest-physical address.  Where there is no memory, @buf stays as it is. */
bool guest_read_memory(const Guest *guest, uint64_t address, void *buf,
                       size_t size, Error **errp);

static inline void guest_clear(Guest *guest)
{
    g_clear_pointer(&guest->machine, qapi_free_CpMachine);
    g_clear_pointer(&guest->maps, g_hash_table_unref);
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Guest, guest_clear)

/* Disks */

/* The contents of a drive or a RAM block.  It must not outlive its guest. */
typedef struct Disk {
    const Guest *guest;
    const char *name;
    CpMapRoot root; /* of size 0 for one that is empty or not there */
    const CpBacking *backing; /* or NULL */
} Disk;

Disk disk_of(const Guest *guest, const char *name);
Disk ram_of(const Guest *guest, const char *block);
/* Does CP_REF_BACKING mean the same in both? */
bool disk_same_backing(const Disk *a, const Disk *b);
/*
 * Read the backing image, which is looked for when first needed.  @fn gets data
 * or CP_REF_ZERO for each of the blocks, in order.
 */
bool disk_read_backing(const Disk *disk, uint64_t block, uint64_t count,
                       CpChangeFunc *fn, void *opaque, Error **errp);
/* cp_map_read_changes() up to @disk, with CP_REF_BACKING read as above. */
bool disk_read_changes(const Disk *disk, CpMapRoot from, CpChangeFunc *fn,
                       void *opaque, Error **errp);

/* compare.c */

typedef struct Extent {
    uint64_t offset;
    uint64_t length;
} Extent;

/*
 * The bytes in which the disks differ, by 4 KiB blocks, and all that only the
 * larger one has: an array of Extent, in order and none touching the next.
 */
GArray *compare_disks(const Disk *a, const Disk *b, Error **errp);

#endif
