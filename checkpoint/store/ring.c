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

struct CpRing {
    bool works; /* atomic */
    struct io_uring uring;
    unsigned running;
    CpRingRequest sync;
};

CpRing *cp_ring_new(CpStore *store)
{
    CpRing *ring = g_new0(CpRing, 1);

    ring->works = store->fs->ops->fd &&
                  io_uring_queue_init(CP_RING_WRITES + 1, &ring->uring, 0) == 0;
    return ring;
}

/* Note the result of any one request.  False if there is none yet. */
static bool reap_one(CpRing *ring, bool wait)
{
    struct io_uring_cqe *cqe;

    if (wait ? io_uring_wait_cqe(&ring->uring, &cqe)
             : io_uring_peek_cqe(&ring->uring, &cqe)) {
        return false;
    }
    *(CpRingRequest *)io_uring_cqe_get_data(cqe) = (CpRingRequest) {
        .result = cqe->res,
    };
    io_uring_cqe_seen(&ring->uring, cqe);
    ring->running--;
    return true;
}

static bool has_ended(CpRing *ring, const CpRingRequest *request, bool wait)
{
    while (request->running) {
        if (!reap_one(ring, wait) && !wait) {
            return false;
        }
    }
    return true;
}

static void close_uring(CpRing *ring)
{
    while (ring->running) {
        reap_one(ring, true);
    }
    if (ring->works) {
        io_uring_queue_exit(&ring->uring);
        qatomic_set(&ring->works, false);
    }
}

void cp_ring_free(CpRing *ring)
{
    close_uring(ring);
    g_free(ring);
}

bool cp_ring_works(CpRing *ring)
{
    return qatomic_read(&ring->works);
}

static void submit(CpRing *ring, struct io_uring_sqe *sqe,
                   CpRingRequest *request)
{
    io_uring_sqe_set_data(sqe, request);
    request->running = io_uring_submit(&ring->uring) == 1;
    ring->running += request->running;
    if (!request->running) {
        close_uring(ring);
    }
}

void cp_ring_start_write(CpRing *ring, CpWrite *w)
{
    if (ring->works) {
        struct io_uring_sqe *sqe = io_uring_get_sqe(&ring->uring);
        CpFile *file = w->direct ?: w->file;

        io_uring_prep_write(sqe, file->ops->fd(file->handle), w->buf, w->size,
                            w->offset);
        submit(ring, sqe, &w->request);
    }
}

bool cp_ring_has_written(CpRing *ring, CpWrite *w)
{
    return has_ended(ring, &w->request, false);
}

bool cp_ring_finish_write(CpRing *ring, CpWrite *w, Error **errp)
{
    size_t done;

    has_ended(ring, &w->request, true);
    done = MAX(w->request.result, 0);
    /* The cache must not be written to beside other direct writes. */
    while (w->direct && done < w->size && ring->running) {
        reap_one(ring, true);
    }
    /* What the ring did not write, for whatever reason, is written here. */
    return cp_file_write(w->file, w->buf + done, w->size - done,
                         w->offset + done, errp);
}

bool cp_ring_start_sync(CpRing *ring, CpFile *file)
{
    assert(!ring->sync.running);
    if (ring->works) {
        struct io_uring_sqe *sqe = io_uring_get_sqe(&ring->uring);

        io_uring_prep_fsync(sqe, file->ops->fd(file->handle),
                            IORING_FSYNC_DATASYNC);
        submit(ring, sqe, &ring->sync);
    }
    return ring->sync.running;
}

int cp_ring_sync_result(CpRing *ring, bool wait)
{
    return has_ended(ring, &ring->sync, wait) ? ring->sync.result : 1;
}
