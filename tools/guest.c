/*
 * A checkpoint's description and its drives, over their backing images
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "system/block-backend.h"
#include "guest.h"
#include "image.h"

#define READ_BLOCKS 256
#define STATUS_MAX (64 * MiB)
/* Stands for data in a CpChangeFunc, which does not care which chunk it is. */
#define REF_DATA (CP_REF_BACKING + 1)

Disk ram_of(const Guest *guest, const char *block)
{
    g_autofree char *name = g_strconcat(CP_RAM_PREFIX, block, NULL);
    const CpMapRoot *root = cp_manifest_map(guest->manifest, name, NULL);

    return (Disk) { guest, block, root ? *root : (CpMapRoot) {} };
}

static bool memory_fits(const Guest *guest)
{
    uint64_t end = 0;

    for (CpMappingList *l = guest->machine->memory; l; l = l->next) {
        const CpMapping *m = l->value;
        uint64_t size = ram_of(guest, m->block).root.size;

        if (!m->size || m->offset > size || m->size > size - m->offset ||
            m->address < end || m->address > UINT64_MAX - m->size) {
            return false;
        }
        end = m->address + m->size;
    }
    return true;
}

static bool drives_fit(const Guest *guest)
{
    g_autoptr(GHashTable) names = g_hash_table_new(g_str_hash, g_str_equal);

    for (CpDriveList *l = guest->machine->drives; l; l = l->next) {
        if (!g_hash_table_add(names, l->value->name) ||
            !cp_drive_fits(guest->manifest, l->value)) {
            return false;
        }
    }
    return true;
}

bool guest_describe(Guest *guest, Error **errp)
{
    ERRP_GUARD();

    guest->maps = g_hash_table_new_full(NULL, NULL, NULL,
                                        (GDestroyNotify)cp_map_free);
    guest->machine = cp_machine_read(guest->store, guest->manifest, errp);
    if (guest->machine && !(memory_fits(guest) && drives_fit(guest))) {
        error_setg(errp, "its description of the machine does not fit its "
                   "memory and disks");
    }
    if (*errp) {
        error_prepend(errp, "Checkpoint %" PRId64 ": ", guest->manifest->id);
        return false;
    }
    return true;
}

static bool read_mapping(const Guest *guest, CpMapping *m, uint64_t offset,
                         void *buf, size_t size, Error **errp)
{
    size_t skip = offset % CP_BLOCK_SIZE;
    size_t count = DIV_ROUND_UP(skip + size, CP_BLOCK_SIZE);
    g_autofree uint8_t *blocks = g_malloc(count * CP_BLOCK_SIZE);
    CpMap *map = g_hash_table_lookup(guest->maps, m);

    if (!map) {
        map = cp_map_open(guest->store, ram_of(guest, m->block).root);
        g_hash_table_insert(guest->maps, m, map);
    }
    if (!cp_map_read(map, offset / CP_BLOCK_SIZE, count, blocks, errp)) {
        return false;
    }
    memcpy(buf, blocks + skip, size);
    return true;
}

bool guest_read_memory(const Guest *guest, uint64_t address, void *buf,
                       size_t size, Error **errp)
{
    for (CpMappingList *l = guest->machine->memory; l; l = l->next) {
        CpMapping *m = l->value;
        uint64_t start = MAX(address, m->address);
        uint64_t end = MIN(address + size, m->address + m->size);

        if (start < end &&
            !read_mapping(guest, m, m->offset + start - m->address,
                          buf + (start - address), end - start, errp)) {
            return false;
        }
    }
    return true;
}

Disk disk_of(const Guest *guest, const char *name)
{
    const CpDrive *drive = cp_machine_drive(guest->machine, name);
    Disk disk = { guest, name };

    if (drive) {
        disk.root = cp_drive_contents(guest->manifest, drive);
        disk.backing = cp_drive_backing(guest->manifest, drive);
    }
    return disk;
}

bool disk_same_backing(const Disk *a, const Disk *b)
{
    /* Past its end an image reads as zeros, which the digest leaves out. */
    return a->backing && b->backing
           ? g_str_equal(a->backing->digest, b->backing->digest)
           : a->backing == b->backing;
}

typedef struct Reader {
    const Disk *disk;
    CpChangeFunc *fn;
    void *opaque;
} Reader;

/* Pass on some blocks from @at up to byte @end; returns how many, or -1. */
static int64_t read_some(const Reader *r, BlockBackend *blk, int64_t at,
                         int64_t end, Error **errp)
{
    uint64_t block = at / CP_BLOCK_SIZE;
    g_autofree uint8_t *buf = NULL;
    int64_t bytes, count = 0;
    /* Limit the query, which is slow for a long extent and often repeated. */
    int ret = bdrv_block_status_above(blk_bs(blk), NULL, at,
                                      MIN(end - at, STATUS_MAX), &bytes, NULL,
                                      NULL);

    if (ret >= 0 && (ret & BDRV_BLOCK_ZERO) && bytes >= CP_BLOCK_SIZE) {
        count = bytes / CP_BLOCK_SIZE;
        return r->fn(r->opaque, block, count, CP_REF_ZERO, NULL, errp) ? count
                                                                       : -1;
    }
    if (ret >= 0) {
        count = MIN(DIV_ROUND_UP(bytes, CP_BLOCK_SIZE), READ_BLOCKS);
        buf = g_malloc0(count * CP_BLOCK_SIZE);
        ret = blk_pread(blk, at, MIN(count * CP_BLOCK_SIZE, end - at), buf, 0);
    }
    if (ret < 0) {
        error_setg_errno(errp, -ret, "Cannot read image '%s'",
                         r->disk->backing->name);
        return -1;
    }
    for (int64_t i = 0; i < count; i++) {
        if (!r->fn(r->opaque, block + i, 1, REF_DATA, buf + i * CP_BLOCK_SIZE,
                   errp)) {
            return -1;
        }
    }
    return count;
}

bool disk_read_backing(const Disk *disk, uint64_t block, uint64_t count,
                       CpChangeFunc *fn, void *opaque, Error **errp)
{
    ERRP_GUARD();
    Reader reader = { disk, fn, opaque };
    uint64_t size = disk->backing ? MIN(disk->backing->size, disk->root.size)
                                  : 0;
    uint64_t end = MIN(size, (block + count) * CP_BLOCK_SIZE);
    BlockBackend *blk = NULL;

    if (block * CP_BLOCK_SIZE < end) {
        blk = image_find(disk->backing, errp);
        if (!blk) {
            error_prepend(errp, "Drive '%s': ", disk->name);
            return false;
        }
    }
    while (block * CP_BLOCK_SIZE < end) {
        int64_t done = read_some(&reader, blk, block * CP_BLOCK_SIZE, end,
                                 errp);

        if (done < 0) {
            return false;
        }
        block += done;
        count -= done;
    }
    return !count || fn(opaque, block, count, CP_REF_ZERO, NULL, errp);
}

static bool resolve(void *opaque, uint64_t block, uint64_t count, CpRef ref,
                    const void *data, Error **errp)
{
    Reader *r = opaque;

    return ref == CP_REF_BACKING
           ? disk_read_backing(r->disk, block, count, r->fn, r->opaque, errp)
           : r->fn(r->opaque, block, count, ref, data, errp);
}

bool disk_read_changes(const Disk *disk, CpMapRoot from, CpChangeFunc *fn,
                       void *opaque, Error **errp)
{
    Reader reader = { disk, fn, opaque };

    return cp_map_read_changes(disk->guest->store, from, disk->root, resolve,
                               &reader, errp);
}
