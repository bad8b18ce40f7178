/*
 * The store's access to its files
 *
 * Files are read with pread(), never mapped, so that one that is cut short
 * gives an error and not SIGBUS.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <dirent.h>
#include <liburing.h>
#include <sys/file.h>
#include "qapi/error.h"
#include "internal.h"

#define QUEUE_DEPTH 2 /* a segment's data and its entries */

struct CpFile {
    int fd;
    char *path;
};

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

/* Describe errno, leaving it as it is. */
static bool fail(const char *action, const char *path, Error **errp)
{
    int err = errno;
    const char *advice = "";

    if (err == ENOSPC || err == EDQUOT || err == EFBIG) {
        advice = "; free some space, or use a store on another disk";
    } else if (err == EACCES || err == EPERM || err == EROFS) {
        advice = "; change its permissions, or use another store";
    }
    error_setg(errp, "Cannot %s '%s': %s%s", action, path, strerror(err),
               advice);
    errno = err;
    return false;
}

static char *path_of(CpStore *store, const char *name)
{
    return g_build_filename(store->path, g_str_equal(name, ".") ? NULL : name,
                            NULL);
}

static bool fail_at(const char *action, CpStore *store, const char *name,
                    Error **errp)
{
    g_autofree char *path = path_of(store, name);

    return fail(action, path, errp);
}

CpFile *cp_file_open(CpStore *store, const char *name, int flags, Error **errp)
{
    /* O_NONBLOCK: a FIFO in a file's place must not hang the caller. */
    int fd = RETRY_ON_EINTR(openat(store->dirfd, name,
                                   flags | O_CLOEXEC | O_NONBLOCK, 0666));
    CpFile *file;

    if (fd < 0) {
        fail_at((flags & O_ACCMODE) == O_RDONLY ? "open" : "write", store,
                name, errp);
        return NULL;
    }
    /* With it, io_uring would give up on writes that have to wait. */
    fcntl(fd, F_SETFL, 0);

    file = g_atomic_rc_box_new(CpFile);
    file->fd = fd;
    file->path = path_of(store, name);
    return file;
}

CpFile *cp_file_ref(CpFile *file)
{
    return g_atomic_rc_box_acquire(file);
}

static void file_close(void *opaque)
{
    CpFile *file = opaque;

    close(file->fd);
    g_free(file->path);
}

void cp_file_unref(CpFile *file)
{
    if (file) {
        g_atomic_rc_box_release_full(file, file_close);
    }
}

int64_t cp_file_size(CpFile *file, Error **errp)
{
    struct stat st;

    if (fstat(file->fd, &st) < 0) {
        fail("read", file->path, errp);
        return -1;
    }
    return st.st_size;
}

bool cp_file_read(CpFile *file, void *buf, size_t size, uint64_t offset,
                  Error **errp)
{
    for (size_t done = 0; done < size;) {
        ssize_t n = RETRY_ON_EINTR(pread(file->fd, buf + done, size - done,
                                         offset + done));
        if (n < 0) {
            return fail("read", file->path, errp);
        }
        if (n == 0) {
            error_setg(errp, "'%s' is damaged: it is cut short", file->path);
            return false;
        }
        done += n;
    }
    return true;
}

bool cp_file_write(CpFile *file, const void *buf, size_t size, uint64_t offset,
                   Error **errp)
{
    for (size_t done = 0; done < size;) {
        ssize_t n = RETRY_ON_EINTR(pwrite(file->fd, buf + done, size - done,
                                          offset + done));
        if (n < 0) {
            return fail("write", file->path, errp);
        }
        done += n;
    }
    return true;
}

bool cp_file_sync(CpFile *file, Error **errp)
{
    return qemu_fdatasync(file->fd) == 0 || fail("sync", file->path, errp);
}

bool cp_file_truncate(CpFile *file, uint64_t size, Error **errp)
{
    return RETRY_ON_EINTR(ftruncate(file->fd, size)) == 0 ||
           fail("write", file->path, errp);
}

bool cp_file_lock(CpFile *file, int operation, Error **errp)
{
    return RETRY_ON_EINTR(flock(file->fd, operation)) == 0 ||
           fail("lock", file->path, errp);
}

bool cp_dir_make(CpStore *store, const char *name, Error **errp)
{
    if (mkdirat(store->dirfd, name, 0777) < 0 && errno != EEXIST) {
        return fail_at("create", store, name, errp);
    }
    return faccessat(store->dirfd, name, W_OK, AT_EACCESS) == 0 ||
           fail_at("write", store, name, errp);
}

bool cp_dir_sync(CpStore *store, const char *name, Error **errp)
{
    g_autoptr(CpFile) dir = cp_file_open(store, name, O_RDONLY, errp);

    return dir && (fsync(dir->fd) == 0 || fail("sync", dir->path, errp));
}

GStrv cp_dir_list(CpStore *store, const char *name, Error **errp)
{
    struct dirent **entries;
    int count = scandirat(store->dirfd, name, &entries, NULL, NULL);
    GStrv names;

    if (count < 0) {
        fail_at("list", store, name, errp);
        return NULL;
    }
    names = g_new0(char *, count + 1);
    for (int i = 0; i < count; i++) {
        names[i] = g_strdup(entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    return names;
}

bool cp_dir_rename(CpStore *store, const char *from, const char *to,
                   Error **errp)
{
    return renameat(store->dirfd, from, store->dirfd, to) == 0 ||
           fail_at("create", store, to, errp);
}

void cp_dir_remove(CpStore *store, const char *name)
{
    unlinkat(store->dirfd, name, 0);
}

CpWriteQueue *cp_write_queue_new(void)
{
    CpWriteQueue *queue = g_new0(CpWriteQueue, 1);

    queue->has_ring = io_uring_queue_init(QUEUE_DEPTH, &queue->ring, 0) == 0;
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
    io_uring_prep_write(sqe, file->fd, buf, size, offset);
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
