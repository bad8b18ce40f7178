/*
 * Writing in the background, with io_uring where the host allows it
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <liburing.h>
#include "internal.h"

#define QUEUE_DEPTH 2 /* a segment's data and its entries */

typedef struct Write {
    CpFile *file;
    const uint8_t *buf;
    size_t size;
    uint64_t offset;
    size_t done;
} Write;

struct CpWriteQueue {
    bool has_ring;
    struct io_uring ring;
    unsigned in_ring;
    unsigned count;
    Write writes[QUEUE_DEPTH];
};

CpWriteQueue *cp_write_queue_new(CpStore *store)
{
    CpWriteQueue *queue = g_new0(CpWriteQueue, 1);

    queue->has_ring = store->fs->ops->fd &&
                      io_uring_queue_init(QUEUE_DEPTH, &queue->ring, 0) == 0;
    return queue;
}

static void drop_ring(CpWriteQueue *queue)
{
    if (queue->has_ring) {
        io_uring_queue_exit(&queue->ring);
        qatomic_set(&queue->has_ring, false);
    }
}

void cp_write_queue_free(CpWriteQueue *queue)
{
    assert(!queue->count);
    drop_ring(queue);
    g_free(queue);
}

bool cp_write_queue_uses_io_uring(CpWriteQueue *queue)
{
    return qatomic_read(&queue->has_ring);
}

static void reap(CpWriteQueue *queue)
{
    while (queue->in_ring) {
        struct io_uring_cqe *cqe;

        if (io_uring_wait_cqe(&queue->ring, &cqe) == 0) {
            Write *w = io_uring_cqe_get_data(cqe);

            w->done = MAX(cqe->res, 0);
            io_uring_cqe_seen(&queue->ring, cqe);
            queue->in_ring--;
        }
    }
}

void cp_write_queue_add(CpWriteQueue *queue, CpFile *file, const void *buf,
                        size_t size, uint64_t offset)
{
    Write *w = &queue->writes[queue->count];
    struct io_uring_sqe *sqe;

    assert(queue->count < QUEUE_DEPTH);
    queue->count++;
    *w = (Write) { .file = file, .buf = buf, .size = size, .offset = offset };
    if (!queue->has_ring) {
        return;
    }

    sqe = io_uring_get_sqe(&queue->ring);
    io_uring_prep_write(sqe, file->ops->fd(file->handle), buf, size, offset);
    io_uring_sqe_set_data(sqe, w);
    if (io_uring_submit(&queue->ring) == 1) {
        queue->in_ring++;
    } else {
        reap(queue);
        drop_ring(queue);
    }
}

bool cp_write_queue_wait(CpWriteQueue *queue, Error **errp)
{
    bool ok = true;

    reap(queue);
    /* What the ring did not write, for whatever reason, is written here. */
    for (unsigned i = 0; ok && i < queue->count; i++) {
        Write *w = &queue->writes[i];

        ok = cp_file_write(w->file, w->buf + w->done, w->size - w->done,
                           w->offset + w->done, errp);
    }
    queue->count = 0;
    return ok;
}
