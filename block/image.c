/*
 * A block driver that shows one disk of a checkpoint, read-only
 *
 * Blocks come from the store as the guest asks for them, so loading takes no
 * longer for a large disk than for a small one.
 *
 * A load makes such nodes itself.  A user opens one by its options, which
 * image-source.c reads.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block_int.h"
#include "block/qdict.h"
#include "block/thread-pool.h"
#include "qapi/error.h"
#include "qemu/lockable.h"
#include "qemu/module.h"
#include "qemu/units.h"
#include "qobject/qdict.h"
#include "disks.h"
#include "image-source.h"

#define MAX_TRANSFER (1 * MiB)
/* Block status stops after this many lookups, to let the main loop run. */
#define MAX_LOOKUPS 65536

typedef struct BDRVImageState {
    CpStore *store;
    CpMapRoot root;
    CpPin *pin;
    QDict *name; /* as in CpImageSource; NULL if a load made the node */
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
    error_reportf_err(err, "Cannot read a checkpoint's disk: ");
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
    *pnum = MIN(block * CP_BLOCK_SIZE - offset, bytes);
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
    size_t head = offset % CP_BLOCK_SIZE;
    size_t count = DIV_ROUND_UP(head + bytes, CP_BLOCK_SIZE);
    g_autofree uint8_t *buf = g_malloc(count * CP_BLOCK_SIZE);
    Read read = { s, offset / CP_BLOCK_SIZE, count, buf };
    int ret = thread_pool_submit_co(read_stored, &read);

    if (ret == 0) {
        qemu_iovec_from_buf(qiov, qiov_offset, buf + head, bytes);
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
        int64_t most = MAX_TRANSFER - offset % CP_BLOCK_SIZE;
        int64_t n;
        int ret = find_extent(s, offset, MIN(bytes, most), &n);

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
    int ret = find_extent(bs->opaque, offset, bytes, pnum);

    /* As for a server's disk, the data is at its own offset in this node. */
    if (ret == BDRV_BLOCK_DATA) {
        *map = offset;
        *file = bs;
        ret |= BDRV_BLOCK_OFFSET_VALID;
    }
    return ret;
}

static int64_t coroutine_fn image_co_getlength(BlockDriverState *bs)
{
    BDRVImageState *s = bs->opaque;

    return s->root.size;
}

static bool image_init(BlockDriverState *bs, CpStore *store, CpMapRoot root,
                       CpPin *pin, BlockDriverState *backing, Error **errp)
{
    BDRVImageState *s = bs->opaque;

    s->store = cp_store_ref(store);
    s->root = root;
    s->pin = cp_pin_ref(pin);
    s->map = cp_map_open(store, root);
    qemu_mutex_init(&s->lock);
    bs->total_sectors = root.size / BDRV_SECTOR_SIZE;

    return !backing || bdrv_set_backing_hd(bs, backing, errp) == 0;
}

static void image_close(BlockDriverState *bs)
{
    BDRVImageState *s = bs->opaque;

    qobject_unref(s->name);
    cp_map_free(s->map);
    cp_pin_unref(s->pin);
    cp_store_unref(s->store);
    qemu_mutex_destroy(&s->lock);
}

static bool check_read_only(int flags, Error **errp)
{
    if (flags & BDRV_O_RDWR) {
        error_setg(errp, "A checkpoint cannot be written; open it read-only, "
                   "or put an overlay on it");
        return false;
    }
    return true;
}

static int image_open(BlockDriverState *bs, QDict *options, int flags,
                      Error **errp)
{
    BDRVImageState *s = bs->opaque;
    g_auto(CpImageSource) source = {};

    if (!check_read_only(flags, errp)) {
        return -EROFS;
    }
    if (!cp_image_source_open(&source, bs, options, errp)) {
        return -EINVAL;
    }
    if (!image_init(bs, source.store, source.root, source.manifest->pin,
                    source.backing ? blk_bs(source.backing) : NULL, errp)) {
        image_close(bs);
        return -EINVAL;
    }
    s->name = qobject_ref(source.name);
    /* So what is made of it, such as a VM's new store, is encrypted too. */
    bs->encrypted = cp_store_is_encrypted(source.store);
    return 0;
}

static int image_reopen_prepare(BDRVReopenState *state, BlockReopenQueue *queue,
                                Error **errp)
{
    if (qdict_haskey(state->options, "backing")) {
        error_setg(errp, "A checkpoint's backing image cannot be changed");
        return -EINVAL;
    }
    /* The backing image stays, though no option names it. */
    state->backing_missing = false;
    return check_read_only(state->flags, errp) ? 0 : -EROFS;
}

/* The backing image has been checked, so keep writers off, whoever reads us. */
static void image_child_perm(BlockDriverState *bs, BdrvChild *child,
                             BdrvChildRole role, BlockReopenQueue *queue,
                             uint64_t perm, uint64_t shared, uint64_t *nperm,
                             uint64_t *nshared)
{
    *nperm = BLK_PERM_CONSISTENT_READ;
    *nshared = BLK_PERM_CONSISTENT_READ | BLK_PERM_WRITE_UNCHANGED;
}

/* The store says what the backing image is, so it is no part of the name. */
static void image_gather_options(BlockDriverState *bs, QDict *target,
                                 bool backing_overridden)
{
    BDRVImageState *s = bs->opaque;
    g_autoptr(QDict) name = qdict_clone_shallow(s->name);

    qdict_join(target, name, true);
}

#define IMAGE_DRIVER                                    \
    .format_name            = "checkpoint",             \
    .instance_size          = sizeof(BDRVImageState),   \
    .supports_backing       = true,                     \
    .bdrv_close             = image_close,              \
    .bdrv_co_getlength      = image_co_getlength,       \
    .bdrv_co_preadv_part    = image_co_preadv_part,     \
    .bdrv_co_block_status   = image_co_block_status

/* Not registered: only a load makes such nodes. */
static BlockDriver bdrv_loaded = {
    IMAGE_DRIVER,
    .bdrv_child_perm        = bdrv_default_perms,
};

static BlockDriver bdrv_checkpoint = {
    IMAGE_DRIVER,
    .bdrv_open              = image_open,
    .bdrv_reopen_prepare    = image_reopen_prepare,
    .bdrv_child_perm        = image_child_perm,
    .bdrv_gather_child_options = image_gather_options,
};

static void bdrv_checkpoint_init(void)
{
    bdrv_register(&bdrv_checkpoint);
}

block_init(bdrv_checkpoint_init);

BlockDriverState *cp_image_open(CpStore *store, CpMapRoot root, CpPin *pin,
                                BlockDriverState *backing, Error **errp)
{
    BlockDriverState *bs = bdrv_new_open_driver(&bdrv_loaded, NULL, 0, errp);

    if (bs && !image_init(bs, store, root, pin, backing, errp)) {
        g_clear_pointer(&bs, bdrv_unref);
    }
    return bs;
}

bool cp_is_loaded_image(BlockDriverState *bs)
{
    return bs->drv == &bdrv_loaded;
}

bool cp_is_image(BlockDriverState *bs)
{
    return cp_is_loaded_image(bs) || bs->drv == &bdrv_checkpoint;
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
