/*
 * A block driver that shows one disk of a checkpoint, read-only
 *
 * Blocks come from the store as the guest asks for them, so loading takes no
 * longer for a large disk than for a small one.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block_int.h"
#include "block/thread-pool.h"
#include "qapi/error.h"
#include "qemu/lockable.h"
#include "qemu/units.h"
#include "disks.h"

#define MAX_TRANSFER (1 * MiB)
/* Block status stops after this many lookups, to let the main loop run. */
#define MAX_LOOKUPS 65536

typedef struct BDRVImageState {
    CpStore *store;
    CpMapRoot root;
    CpPin *pin;
    QemuMutex lock; /* for @map, which loads nodes as it goes */
    CpMap *map;
} BDRVImageState;

typedef struct Read {
    BDRVImageState *s;
    uint64_t block;
    size_t count;
    uint8_t *buf;
} Read;

/* The kind of @ref, as block status has it. */
static int status_of(CpRef ref)
{
    if (ref == CP_REF_BACKING) {
        return 0;
    }
    return ref == CP_REF_ZERO ? BDRV_BLOCK_ZERO : BDRV_BLOCK_DATA;
}

static int fail(Error *err)
{
    error_reportf_err(err, "Cannot read a disk of the loaded checkpoint: ");
    return -EIO;
}

/* The status at @offset, and in *@pnum for how many of @bytes it holds. */
static int find_extent(BDRVImageState *s, int64_t offset, int64_t bytes,
                       int64_t *pnum)
{
    uint64_t block = offset / CP_BLOCK_SIZE;
    uint64_t end = DIV_ROUND_UP(offset + bytes, CP_BLOCK_SIZE);
    int status = -1;

    QEMU_LOCK_GUARD(&s->lock);
    for (int i = 0; i < MAX_LOOKUPS && block < end; i++) {
        Error *err = NULL;
        uint64_t run;
        CpRef ref;

        if (!cp_map_lookup(s->map, block, &ref, &run, &err)) {
            return fail(err);
        }
        if (i && status_of(ref) != status) {
            break;
        }
        status = status_of(ref);
        block += run;
    }
    *pnum = MIN(block, end) * CP_BLOCK_SIZE - offset;
    return status;
}

static int read_stored(void *opaque)
{
    Read *read = opaque;
    CpRef refs[MAX_TRANSFER / CP_BLOCK_SIZE];
    Error *err = NULL;
    uint64_t run;

    WITH_QEMU_LOCK_GUARD(&read->s->lock) {
        for (size_t i = 0; i < read->count; i++) {
            if (!cp_map_lookup(read->s->map, read->block + i, &refs[i], &run,
                               &err)) {
                return fail(err);
            }
        }
    }
    return cp_store_read_blocks(read->s->store, refs, read->count, read->buf,
                                &err) ? 0 : fail(err);
}

static int coroutine_fn read_data(BDRVImageState *s, int64_t offset,
                                  int64_t bytes, QEMUIOVector *qiov,
                                  size_t qiov_offset)
{
    g_autofree uint8_t *buf = g_malloc(bytes);
    Read read = { s, offset / CP_BLOCK_SIZE, bytes / CP_BLOCK_SIZE, buf };
    int ret = thread_pool_submit_co(read_stored, &read);

    if (ret == 0) {
        qemu_iovec_from_buf(qiov, qiov_offset, buf, bytes);
    }
    return ret;
}

static int coroutine_fn GRAPH_RDLOCK
image_co_preadv_part(BlockDriverState *bs, int64_t offset, int64_t bytes,
                     QEMUIOVector *qiov, size_t qiov_offset,
                     BdrvRequestFlags flags)
{
    BDRVImageState *s = bs->opaque;

    while (bytes) {
        int64_t n;
        int ret = find_extent(s, offset, MIN(bytes, MAX_TRANSFER), &n);

        if (ret == BDRV_BLOCK_DATA) {
            ret = read_data(s, offset, n, qiov, qiov_offset);
        } else if (ret == 0 && bs->backing) {
            ret = bdrv_co_preadv_part(bs->backing, offset, n, qiov, qiov_offset,
                                      0);
        } else if (ret >= 0) {
            qemu_iovec_memset(qiov, qiov_offset, 0, n);
        }
        if (ret < 0) {
            return ret;
        }
        offset += n;
        bytes -= n;
        qiov_offset += n;
    }
    return 0;
}

static int coroutine_fn GRAPH_RDLOCK
image_co_block_status(BlockDriverState *bs, bool want_zero, int64_t offset,
                      int64_t bytes, int64_t *pnum, int64_t *map,
                      BlockDriverState **file)
{
    return find_extent(bs->opaque, offset, bytes, pnum);
}

static int64_t coroutine_fn image_co_getlength(BlockDriverState *bs)
{
    BDRVImageState *s = bs->opaque;

    return s->root.size;
}

static void image_refresh_limits(BlockDriverState *bs, Error **errp)
{
    bs->bl.request_alignment = CP_BLOCK_SIZE;
}

static void image_close(BlockDriverState *bs)
{
    BDRVImageState *s = bs->opaque;

    cp_map_free(s->map);
    cp_pin_unref(s->pin);
    cp_store_unref(s->store);
    qemu_mutex_destroy(&s->lock);
}

/* Not registered: only a load makes such nodes. */
static BlockDriver bdrv_checkpoint = {
    .format_name            = "checkpoint",
    .instance_size          = sizeof(BDRVImageState),
    .supports_backing       = true,

    .bdrv_close             = image_close,
    .bdrv_child_perm        = bdrv_default_perms,
    .bdrv_refresh_limits    = image_refresh_limits,
    .bdrv_co_getlength      = image_co_getlength,
    .bdrv_co_preadv_part    = image_co_preadv_part,
    .bdrv_co_block_status   = image_co_block_status,
};

BlockDriverState *cp_image_open(CpStore *store, CpMapRoot root, CpPin *pin,
                                BlockDriverState *backing, Error **errp)
{
    BlockDriverState *bs = bdrv_new_open_driver(&bdrv_checkpoint, NULL, 0,
                                                errp);
    BDRVImageState *s;

    if (!bs) {
        return NULL;
    }
    s = bs->opaque;
    s->store = cp_store_ref(store);
    s->root = root;
    s->pin = cp_pin_ref(pin);
    s->map = cp_map_open(store, root);
    qemu_mutex_init(&s->lock);
    bs->total_sectors = root.size / BDRV_SECTOR_SIZE;

    if (backing && bdrv_set_backing_hd(bs, backing, errp) < 0) {
        bdrv_unref(bs);
        return NULL;
    }
    return bs;
}

bool cp_is_image(BlockDriverState *bs)
{
    return bs->drv == &bdrv_checkpoint;
}

bool cp_image_is_of(BlockDriverState *bs, CpStore *store)
{
    BDRVImageState *s = bs->opaque;

    return cp_is_image(bs) && cp_store_same(s->store, store);
}

const CpMapRoot *cp_image_root(BlockDriverState *bs, CpStore *store)
{
    BDRVImageState *s = bs->opaque;

    return cp_image_is_of(bs, store) && s->pin ? &s->root : NULL;
}
