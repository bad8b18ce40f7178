/*
 * Writes and syncs that go on while their caller works
 *
 * They use io_uring.  Where the host does not allow that, the writes are done
 * when they are waited for, and no sync is started.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <liburing.h>
#include "internal.h"

#define WRITES 2

typedef struct Request {
    bool in_ring;
    int result;
} Request;

typedef struct Write {
    Request request;
    CpFile *file;
    const uint8_t *buf;
    size_t size;
    uint64_t offset;
} Write;

struct CpRing {
    bool works; /* atomic */
    struct io_uring uring;
    Write writes[WRITES];
    unsigned started; /* how many of @writes */
    Request sync;
};

CpRing *cp_ring_new(CpStore *store)
{
    CpRing *ring = g_new0(CpRing, 1);

    ring->works = store->fs->ops->fd &&
                  io_uring_queue_init(WRITES + 1, &ring->uring, 0) == 0;
    return ring;
}

static void reap(CpRing *ring, Request *awaited, bool wait)
{
    while (awaited->in_ring) {
        struct io_uring_cqe *cqe;

        if ((wait ? io_uring_wait_cqe(&ring->uring, &cqe)
                  : io_uring_peek_cqe(&ring->uring, &cqe)) == 0) {
            *(Request *)io_uring_cqe_get_data(cqe) = (Request) {
                .result = cqe->res,
            };
            io_uring_cqe_seen(&ring->uring, cqe);
        } else if (!wait) {
            break;
        }
    }
}

static void close_uring(CpRing *ring)
{
    for (unsigned i = 0; i < ring->started; i++) {
        reap(ring, &ring->writes[i].request, true);
    }
    reap(ring, &ring->sync, true);
    if (ring->works) {
        io_uring_queue_exit(&ring->uring);
        qatomic_set(&ring->works, false);
    }
}

void cp_ring_free(CpRing *ring)
{
    assert(!ring->started);
    close_uring(ring);
    g_free(ring);
}

bool cp_ring_works(CpRing *ring)
{
    return qatomic_read(&ring->works);
}

static void submit(CpRing *ring, struct io_uring_sqe *sqe, Request *request)
{
    io_uring_sqe_set_data(sqe, request);
    request->in_ring = io_uring_submit(&ring->uring) == 1;
    if (!request->in_ring) {
        close_uring(ring);
    }
}

void cp_ring_write(CpRing *ring, CpFile *file, const void *buf, size_t size,
                   uint64_t offset, bool start)
{
    Write *w;

    assert(ring->started < WRITES);
    w = &ring->writes[ring->started++];
    *w = (Write) { .file = file, .buf = buf, .size = size, .offset = offset };
    if (start && ring->works) {
        struct io_uring_sqe *sqe = io_uring_get_sqe(&ring->uring);

        io_uring_prep_write(sqe, file->ops->fd(file->handle), buf, size,
                            offset);
        submit(ring, sqe, &w->request);
    }
}

bool cp_ring_finish_writes(CpRing *ring, Error **errp)
{
    bool ok = true;

    for (Write *w = ring->writes; w < ring->writes + ring->started; w++) {
        size_t done;

        reap(ring, &w->request, true);
        /* What the ring did not write, for whatever reason, is written here. */
        done = MAX(w->request.result, 0);
        ok = ok && cp_file_write(w->file, w->buf + done, w->size - done,
                                 w->offset + done, errp);
    }
    ring->started = 0;
    return ok;
}

bool cp_ring_start_sync(CpRing *ring, CpFile *file)
{
    assert(!ring->sync.in_ring);
    if (ring->works) {
        struct io_uring_sqe *sqe = io_uring_get_sqe(&ring->uring);

        io_uring_prep_fsync(sqe, file->ops->fd(file->handle),
                            IORING_FSYNC_DATASYNC);
        submit(ring, sqe, &ring->sync);
    }
    return ring->sync.in_ring;
}

int cp_ring_sync_result(CpRing *ring, bool wait)
{
    reap(ring, &ring->sync, wait);
    return ring->sync.in_ring ? 1 : ring->sync.result;
}
