/*
 * Copying disk blocks, also while the guest writes to them
 *
 * Once a copy is frozen, a write first copies those of its blocks that are
 * still pending.  So a read has the old data if its block is still pending when
 * it ends.  Nobody need wait for another's read: the first to finish is taken.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block_int.h"
#include "cp/checkpoint/engine/worker.h"
#include "qemu/lockable.h"
#include "qemu/memalign.h"
#include "qemu/units.h"
#include "system/block-backend.h"
#include "disk-copy.h"

#define READ_SIZE (1 * MiB)
/* We stop reading while more than this is waiting for the worker. */
#define BACKLOG (16 * MiB)
#define RETRY_NS (1 * SCALE_MS)
/* Smaller extents are read without asking for their block status. */
#define STATUS_MIN (256 * KiB)

struct CpDiskCopy {
    /* Constant */
    CpCapture *cap;
    BlockBackend *reader;
    BlockDriverState *bs;
    CpMap *map;

    /* Under @lock */
    HBitmap *pending;
    HBitmap *done;
    int error;
    unsigned writes; /* guest writes that are now in before_write() */
    QLIST_ENTRY(CpDiskCopy) next;

    /* Under the BQL */
    bool complete;
};

typedef struct Buffer {
    uint8_t *data; /* NULL for zeros */
    int64_t offset;
    int64_t bytes;
} Buffer;

typedef struct Put {
    CpWriter *writer;
    CpMap *map;
    Buffer *buffer; /* a reference */
    int64_t offset;
    int64_t bytes;
} Put;

static QemuMutex lock;
static QLIST_HEAD(, CpDiskCopy) frozen;

static void __attribute__((constructor)) init_lock(void)
{
    qemu_mutex_init(&lock);
}

CpDiskCopy *cp_disk_copy_new(CpCapture *cap, BlockBackend *reader, CpMap *map,
                             HBitmap *blocks, HBitmap *done)
{
    CpDiskCopy *copy = g_new0(CpDiskCopy, 1);

    copy->cap = cap;
    copy->reader = reader;
    copy->bs = blk_bs(reader);
    copy->map = map;
    copy->pending = blocks;
    copy->done = done;
    return copy;
}

static int copy_free(CpDiskCopy *copy)
{
    int64_t offset = 0, bytes;
    int error = copy->error;

    for (; hbitmap_next_dirty_area(copy->pending, offset, INT64_MAX, INT64_MAX,
                                   &offset, &bytes); offset += bytes) {
        hbitmap_set(copy->done, offset, bytes);
    }
    hbitmap_free(copy->pending);
    g_free(copy);
    return error;
}

static void buffer_clear(void *opaque)
{
    Buffer *buffer = opaque;

    qemu_vfree(buffer->data);
}

static void put_job(void *opaque)
{
    g_autofree Put *put = opaque;
    Buffer *buffer = put->buffer;

    if (buffer->data) {
        const void *data = buffer->data + (put->offset - buffer->offset);
        size_t count = DIV_ROUND_UP(put->bytes, CP_BLOCK_SIZE);
        g_autofree CpPut *blocks = g_new(CpPut, count);

        for (size_t i = 0; i < count; i++) {
            blocks[i] = (CpPut) { put->offset / CP_BLOCK_SIZE + i,
                                  data + i * CP_BLOCK_SIZE };
        }
        cp_writer_put_many(put->writer, put->map, blocks, count);
    } else {
        cp_writer_fill(put->writer, put->map, put->offset / CP_BLOCK_SIZE,
                       put->bytes / CP_BLOCK_SIZE, CP_REF_ZERO);
    }
    g_atomic_rc_box_release_full(buffer, buffer_clear);
}

/* Send the worker those blocks of @buffer that are still pending. */
static void hand_over(CpDiskCopy *copy, Buffer *buffer)
{
    Put put = { copy->cap->writer, copy->map, buffer, buffer->offset };

    for (; hbitmap_next_dirty_area(copy->pending, put.offset,
                                   buffer->offset + buffer->bytes, INT64_MAX,
                                   &put.offset, &put.bytes);
         put.offset += put.bytes) {
        hbitmap_reset(copy->pending, put.offset, put.bytes);
        hbitmap_set(copy->done, put.offset, put.bytes);
        g_atomic_rc_box_acquire(buffer);
        cp_worker_submit(copy->cap->worker, put_job,
                         g_memdup2(&put, sizeof(put)),
                         buffer->data ? buffer->bytes : 0);
    }
}

/*
 * Fill @buffer, which may shorten it.  Up to *@data_end, the block status is
 * known to be data and is not asked for again.
 */
static int coroutine_fn read_some(BlockBackend *reader, Buffer *buffer,
                                  int64_t *data_end)
{
    int64_t padded, same;

    if (buffer->offset >= *data_end && buffer->bytes >= STATUS_MIN) {
        int ret = blk_co_block_status_above(reader, NULL, buffer->offset,
                                            buffer->bytes, &same, NULL, NULL);

        if (ret < 0) {
            return ret;
        }
        if ((ret & BDRV_BLOCK_ZERO) && same >= CP_BLOCK_SIZE) {
            buffer->bytes = ROUND_DOWN(same, CP_BLOCK_SIZE);
            return 0;
        }
        *data_end = buffer->offset + same;
    }
    buffer->bytes = MIN(buffer->bytes, READ_SIZE);
    padded = ROUND_UP(buffer->bytes, CP_BLOCK_SIZE);
    buffer->data = blk_blockalign(reader, padded);
    memset(buffer->data + buffer->bytes, 0, padded - buffer->bytes);
    return blk_co_pread(reader, buffer->offset, buffer->bytes, buffer->data, 0);
}

/* Looks no further than @most bytes, since the dirty area may be terabytes. */
static bool next_pending(CpDiskCopy *copy, int64_t *offset, int64_t end,
                         int64_t most, int64_t *bytes)
{
    QEMU_LOCK_GUARD(&lock);
    return !copy->error && !cp_writer_failed(copy->cap->writer) &&
           hbitmap_next_dirty_area(copy->pending, *offset, end, most, offset,
                                   bytes);
}

static void coroutine_fn copy_range(CpDiskCopy *copy, int64_t offset,
                                    int64_t end)
{
    int64_t bytes, data_end = 0;

    while (next_pending(copy, &offset, end, offset < data_end ? READ_SIZE : GiB,
                        &bytes)) {
        Buffer *buffer;
        int ret;

        /* Poll with a timer, since that works in a drain and in an iothread. */
        if (cp_worker_behind(copy->cap->worker, BACKLOG)) {
            qemu_co_sleep_ns(QEMU_CLOCK_REALTIME, RETRY_NS);
            continue;
        }
        buffer = g_atomic_rc_box_new(Buffer);
        *buffer = (Buffer) { .offset = offset, .bytes = bytes };
        ret = read_some(copy->reader, buffer, &data_end);
        WITH_QEMU_LOCK_GUARD(&lock) {
            copy->error = copy->error ?: MIN(ret, 0);
            if (!copy->error) {
                hand_over(copy, buffer);
            }
        }
        offset += buffer->bytes;
        g_atomic_rc_box_release_full(buffer, buffer_clear);
    }
}

int coroutine_fn cp_disk_copy_run(CpDiskCopy *copy)
{
    copy_range(copy, 0, INT64_MAX);
    return copy_free(copy);
}

/* Drives may share a node, so there may be several copies to serve. */
static void coroutine_fn before_write(BlockDriverState *bs, int64_t offset,
                                      int64_t bytes)
{
    CpDiskCopy *copy;

    QEMU_LOCK_GUARD(&lock);
    QLIST_FOREACH(copy, &frozen, next) {
        if (copy->bs == bs) {
            copy->writes++;
            qemu_mutex_unlock(&lock);
            copy_range(copy, ROUND_DOWN(offset, CP_BLOCK_SIZE),
                       ROUND_UP(offset + bytes, CP_BLOCK_SIZE));
            qemu_mutex_lock(&lock);
            copy->writes--;
        }
    }
}

void cp_disk_copy_freeze(CpDiskCopy *copy)
{
    QEMU_LOCK_GUARD(&lock);
    blk_set_disable_request_queuing(copy->reader, true);
    QLIST_INSERT_HEAD(&frozen, copy, next);
    qatomic_set(&copy->bs->before_write, before_write);
}

static bool try_unhook(CpDiskCopy *copy)
{
    CpDiskCopy *other;

    QEMU_LOCK_GUARD(&lock);
    if (copy->writes) {
        return false;
    }
    QLIST_REMOVE(copy, next);
    QLIST_FOREACH(other, &frozen, next) {
        if (other->bs == copy->bs) {
            return true;
        }
    }
    qatomic_set(&copy->bs->before_write, NULL);
    return true;
}

static void coroutine_fn background_entry(void *opaque)
{
    CpDiskCopy *copy = opaque;

    copy_range(copy, 0, INT64_MAX);
    while (!try_unhook(copy)) {
        qemu_co_sleep_ns(QEMU_CLOCK_REALTIME, RETRY_NS);
    }
    copy->complete = true;
    blk_dec_in_flight(copy->reader);
    cp_loop_wake();
}

void cp_disk_copy_start(CpDiskCopy *copy)
{
    /* Make drains wait: loadvm and the like drain, then change the image. */
    blk_inc_in_flight(copy->reader);
    aio_co_schedule(qemu_get_aio_context(),
                    qemu_coroutine_create(background_entry, copy));
}

int coroutine_fn cp_disk_copy_finish(CpDiskCopy *copy, bool cancel)
{
    if (cancel) {
        QEMU_LOCK_GUARD(&lock);
        copy->error = -ECANCELED;
    }
    while (!copy->complete) {
        cp_co_wait();
    }
    return copy_free(copy);
}
