/*
 * A store's files in a folder
 *
 * Files are read with pread(), never mapped, so that one that is cut short
 * gives an error and not SIGBUS.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <dirent.h>
#include "qapi/error.h"
#include "fs.h"

typedef struct Folder {
    CpFs fs;
    int fd;
    char identity[40];
} Folder;

static int dir_fd(CpFs *fs)
{
    return container_of(fs, Folder, fs)->fd;
}

static int file_fd(void *file)
{
    return GPOINTER_TO_INT(file);
}

static int64_t or_errno(int64_t ret)
{
    return ret < 0 ? -errno : ret;
}

static void folder_free(CpFs *fs)
{
    close(dir_fd(fs));
    g_free(container_of(fs, Folder, fs));
}

static int folder_open(CpFs *fs, const char *name, int flags, void **file)
{
    /* O_NONBLOCK: a FIFO in a file's place must not hang the caller. */
    flags |= O_CLOEXEC | O_NONBLOCK;
    /* Someone else's store must not make us write outside it. */
    flags |= (flags & O_ACCMODE) == O_RDONLY ? 0 : O_NOFOLLOW;

    *file = GINT_TO_POINTER(RETRY_ON_EINTR(openat(dir_fd(fs), name, flags,
                                                  0666)));
    if (file_fd(*file) < 0) {
        return -errno;
    }
    /* With it, io_uring would give up on writes that have to wait. */
    fcntl(file_fd(*file), F_SETFL, 0);
    return 0;
}

static void folder_close(void *file)
{
    close(file_fd(file));
}

static int64_t folder_size(void *file, Error **errp)
{
    struct stat st;

    return fstat(file_fd(file), &st) < 0 ? -errno : st.st_size;
}

static int64_t folder_disk_usage(void *file)
{
    struct stat st;

    return fstat(file_fd(file), &st) < 0 ? -errno : st.st_blocks * 512;
}

static ssize_t folder_read(void *file, void *buf, size_t size, uint64_t offset,
                           Error **errp)
{
    size_t done = 0;

    while (done < size) {
        ssize_t n = RETRY_ON_EINTR(pread(file_fd(file), buf + done, size - done,
                                         offset + done));
        if (n <= 0) {
            return n < 0 ? -errno : done;
        }
        done += n;
    }
    return done;
}

static bool folder_is_hole(void *file, uint64_t offset, uint64_t size)
{
    off_t data = lseek(file_fd(file), offset, SEEK_DATA);

    return data < 0 ? errno == ENXIO : data >= offset + size;
}

static ssize_t folder_write(void *file, const void *buf, size_t size,
                            uint64_t offset)
{
    return or_errno(RETRY_ON_EINTR(pwrite(file_fd(file), buf, size, offset)));
}

static int folder_sync(void *file)
{
    return or_errno(qemu_fdatasync(file_fd(file)));
}

static int folder_truncate(void *file, uint64_t size)
{
    return or_errno(RETRY_ON_EINTR(ftruncate(file_fd(file), size)));
}

static int folder_punch(void *file, uint64_t offset, uint64_t size)
{
    return or_errno(fallocate(file_fd(file),
                              FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                              offset, size));
}

int cp_fd_lock(void *file, int type, uint64_t byte, bool wait)
{
    struct flock lock = { .l_type = type, .l_start = byte, .l_len = 1 };

    return or_errno(RETRY_ON_EINTR(fcntl(file_fd(file),
                                         wait ? F_OFD_SETLKW : F_OFD_SETLK,
                                         &lock)));
}

int64_t cp_fd_find_lock(void *file, uint64_t first, uint64_t count)
{
    struct flock lock = { .l_type = F_WRLCK, .l_start = first, .l_len = count };

    if (fcntl(file_fd(file), F_OFD_GETLK, &lock) < 0) {
        return -errno;
    }
    return lock.l_type == F_UNLCK ? -ENOENT : MAX(lock.l_start, (int64_t)first);
}

static int folder_make_dir(CpFs *fs, const char *name)
{
    if (mkdirat(dir_fd(fs), name, 0777) < 0 && errno != EEXIST) {
        return -errno;
    }
    return or_errno(faccessat(dir_fd(fs), name, W_OK, AT_EACCESS));
}

static int open_dir(CpFs *fs, const char *name)
{
    return or_errno(openat(dir_fd(fs), name,
                           O_RDONLY | O_DIRECTORY | O_CLOEXEC));
}

static int folder_sync_dir(CpFs *fs, const char *name)
{
    int fd = open_dir(fs, name);
    int ret;

    if (fd < 0) {
        return fd;
    }
    ret = or_errno(fsync(fd));
    close(fd);
    return ret;
}

static int folder_list_dir(CpFs *fs, const char *name, GPtrArray *names)
{
    struct dirent **entries;
    int count = scandirat(dir_fd(fs), name, &entries, NULL, NULL);

    if (count < 0) {
        return -errno;
    }
    for (int i = 0; i < count; i++) {
        g_ptr_array_add(names, g_strdup(entries[i]->d_name));
        free(entries[i]);
    }
    free(entries);
    return 0;
}

static int folder_rename(CpFs *fs, const char *from, const char *to)
{
    return or_errno(renameat(dir_fd(fs), from, dir_fd(fs), to));
}

static int folder_remove(CpFs *fs, const char *name)
{
    return or_errno(unlinkat(dir_fd(fs), name, 0));
}

static const CpFsOps folder_ops = {
    .free = folder_free,
    .open = folder_open,
    .close = folder_close,
    .size = folder_size,
    .read = folder_read,
    .is_hole = folder_is_hole,
    .write = folder_write,
    .sync = folder_sync,
    .truncate = folder_truncate,
    .punch = folder_punch,
    .disk_usage = folder_disk_usage,
    .fd = file_fd,
    .lock = cp_fd_lock,
    .find_lock = cp_fd_find_lock,
    .make_dir = folder_make_dir,
    .sync_dir = folder_sync_dir,
    .list_dir = folder_list_dir,
    .rename = folder_rename,
    .remove = folder_remove,
};

CpFs *cp_fs_folder(const char *path, bool create, Error **errp)
{
    bool is_new = create && mkdir(path, 0777) == 0;
    Folder *folder;
    struct stat st;
    int fd, ret;

    if (create && !is_new && errno != EEXIST) {
        error_setg(errp, "Cannot create store '%s': %s; name a folder inside "
                   "one that you can write to", path, strerror(errno));
        return NULL;
    }
    fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0) {
        error_setg(errp, "Cannot open store '%s': %s; a store is a folder "
                   "made by start-cp", path, strerror(errno));
        return NULL;
    }
    folder = g_new(Folder, 1);
    folder->fs = (CpFs) { &folder_ops, folder->identity };
    folder->fd = fd;

    ret = or_errno(fstat(fd, &st));
    if (ret == 0 && is_new) {
        ret = folder_sync_dir(&folder->fs, "..");
    }
    if (ret < 0) {
        error_setg_errno(errp, -ret, "Cannot open store '%s'", path);
        folder_free(&folder->fs);
        return NULL;
    }
    snprintf(folder->identity, sizeof(folder->identity), "%" PRIx64 ":%" PRIx64,
             (uint64_t)st.st_dev, (uint64_t)st.st_ino);
    return &folder->fs;
}
