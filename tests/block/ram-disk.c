/*
 * A file in memory, below a block node, that knows what a power cut would leave
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block_int.h"
#include "qapi/error.h"
#include "ram-disk.h"

typedef struct Sector {
    int64_t offset;
    uint8_t data[BDRV_SECTOR_SIZE];
} Sector;

static uint8_t *reach(GByteArray *file, size_t offset, size_t size)
{
    size_t old = file->len;

    if (offset + size > old) {
        g_byte_array_set_size(file, offset + size);
        memset(file->data + old, 0, file->len - old);
    }
    return file->data + offset;
}

/* Each unsynced sector gets into @file with a chance of @eighths. */
static void write_back(RamDisk *disk, GByteArray *file, int eighths)
{
    for (size_t i = 0; i < disk->unsynced->len; i++) {
        Sector *s = &g_array_index(disk->unsynced, Sector, i);

        if (g_test_rand_int_range(0, 8) < eighths) {
            memcpy(reach(file, s->offset, sizeof(s->data)), s->data,
                   sizeof(s->data));
        }
    }
}

RamDisk *ram_disk_new(bool cuttable)
{
    RamDisk *disk = g_new0(RamDisk, 1);

    disk->bytes = g_byte_array_new();
    disk->synced = cuttable ? g_byte_array_new() : NULL;
    disk->unsynced = g_array_new(false, false, sizeof(Sector));
    return disk;
}

void ram_disk_free(RamDisk *disk)
{
    g_byte_array_unref(disk->bytes);
    g_clear_pointer(&disk->synced, g_byte_array_unref);
    g_array_unref(disk->unsynced);
    g_free(disk);
}

RamDisk *ram_disk_copy(RamDisk *disk)
{
    RamDisk *copy = ram_disk_new(disk->synced);

    g_byte_array_append(copy->bytes, disk->bytes->data, disk->bytes->len);
    if (disk->synced) {
        g_byte_array_append(copy->synced, disk->synced->data,
                            disk->synced->len);
        g_array_append_vals(copy->unsynced, disk->unsynced->data,
                            disk->unsynced->len);
    }
    return copy;
}

RamDisk *ram_disk_cut(RamDisk *disk)
{
    RamDisk *cut = ram_disk_new(false);

    g_byte_array_append(cut->bytes, disk->synced->data, disk->synced->len);
    write_back(disk, cut->bytes, g_test_rand_int_range(0, 9));
    return cut;
}

static RamDisk *disk_of(BlockDriverState *bs)
{
    return *(RamDisk **)bs->opaque;
}

static int coroutine_fn ram_co_preadv(BlockDriverState *bs, int64_t offset,
                                      int64_t bytes, QEMUIOVector *qiov,
                                      BdrvRequestFlags flags)
{
    RamDisk *disk = disk_of(bs);
    int ret = disk->hook ? disk->hook(disk, RAM_DISK_READ) : 0;
    g_autoptr(GMutexLocker) guard = g_mutex_locker_new(&disk->lock);

    qemu_iovec_memset(qiov, 0, 0, bytes);
    if (offset < disk->bytes->len) {
        qemu_iovec_from_buf(qiov, 0, disk->bytes->data + offset,
                            MIN(bytes, disk->bytes->len - offset));
    }
    return ret;
}

static int coroutine_fn ram_co_pwritev(BlockDriverState *bs, int64_t offset,
                                       int64_t bytes, QEMUIOVector *qiov,
                                       BdrvRequestFlags flags)
{
    RamDisk *disk = disk_of(bs);
    int ret = disk->hook ? disk->hook(disk, RAM_DISK_WRITE) : 0;
    g_autoptr(GMutexLocker) guard = g_mutex_locker_new(&disk->lock);

    /* A write that fails may have been done in part, or in whole. */
    if (ret < 0) {
        bytes = g_test_rand_int_range(0, bytes / BDRV_SECTOR_SIZE + 1) *
                BDRV_SECTOR_SIZE;
    }
    qemu_iovec_to_buf(qiov, 0, reach(disk->bytes, offset, bytes), bytes);
    for (int64_t at = 0; disk->synced && at < bytes; at += BDRV_SECTOR_SIZE) {
        Sector sector = { offset + at };

        qemu_iovec_to_buf(qiov, at, sector.data, sizeof(sector.data));
        g_array_append_val(disk->unsynced, sector);
    }
    return ret;
}

static int coroutine_fn ram_co_flush(BlockDriverState *bs)
{
    RamDisk *disk = disk_of(bs);
    int ret = disk->hook ? disk->hook(disk, RAM_DISK_SYNC) : 0;

    if (ret == 0 && disk->synced) {
        write_back(disk, disk->synced, 8);
        g_array_set_size(disk->unsynced, 0);
    }
    return ret;
}

static int64_t coroutine_fn ram_co_getlength(BlockDriverState *bs)
{
    return disk_of(bs) ? disk_of(bs)->bytes->len : 0;
}

static BlockDriver bdrv_ram_disk = {
    .format_name            = "ram-disk",
    .instance_size          = sizeof(RamDisk *),
    .bdrv_co_preadv         = ram_co_preadv,
    .bdrv_co_pwritev        = ram_co_pwritev,
    .bdrv_co_flush_to_disk  = ram_co_flush,
    .bdrv_co_getlength      = ram_co_getlength,
};

BlockDriverState *ram_disk_open(RamDisk *disk, bool writable)
{
    BlockDriverState *bs = bdrv_new_open_driver(&bdrv_ram_disk, NULL,
                                                writable ? BDRV_O_RDWR : 0,
                                                &error_abort);

    *(RamDisk **)bs->opaque = disk;
    bs->total_sectors = DIV_ROUND_UP(disk->bytes->len, BDRV_SECTOR_SIZE);
    return bs;
}
