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
#include <sys/sysmacros.h>
#include "qapi/error.h"
#include "fs.h"

typedef struct Folder {
    CpFs fs;
    int fd;
    struct stat st; /* of @fd */
    char *path; /* absolute, without links */
    char identity[40];

    GOnce mount; /* gives local_locks() */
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
    Folder *folder = container_of(fs, Folder, fs);

    close(folder->fd);
    free(folder->path);
    g_free(folder);
}

/*
 * A store holds its guest's memory, so what we create is private.  But a folder
 * with the setgid bit is meant for its group, whose rights on it carry over.
 */
static mode_t group_bits(CpFs *fs)
{
    struct stat st;

    return fstat(dir_fd(fs), &st) == 0 && st.st_mode & S_ISGID
           ? st.st_mode & S_IRWXG : 0;
}

static int folder_open(CpFs *fs, const char *name, int flags, void **file)
{
    mode_t shared = flags & O_CREAT ? group_bits(fs) & 0060 : 0;

    /* O_NONBLOCK: a FIFO in a file's place must not hang the caller. */
    flags |= O_CLOEXEC | O_NONBLOCK;
    /* Someone else's store must not make us write outside it. */
    flags |= (flags & O_ACCMODE) == O_RDONLY ? 0 : O_NOFOLLOW;

    *file = GINT_TO_POINTER(RETRY_ON_EINTR(openat(dir_fd(fs), name, flags,
                                                  0600)));
    if (file_fd(*file) < 0) {
        return -errno;
    }
    /* This fails for another member's file, which has that mode already. */
    if (shared) {
        fchmod(file_fd(*file), 0600 | shared);
    }
    /* Clear O_NONBLOCK, or io_uring would fail writes that have to wait. */
    fcntl(file_fd(*file), F_SETFL, flags & O_DIRECT);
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

/* NFS writes back, and reports errors, whenever a descriptor is closed. */
static int folder_flush(void *file)
{
    int copy = fcntl(file_fd(file), F_DUPFD_CLOEXEC, 0);

    return or_errno(copy < 0 ? copy : close(copy));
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
    mode_t shared = group_bits(fs);
    int ret = or_errno(mkdirat(dir_fd(fs), name, 0700 | shared));
    struct stat st;

    /*
     * Only if the umask was in the way: for someone outside the group, a chmod
     * clears the setgid bit that the folder has inherited.
     */
    if (ret == 0 && fstatat(dir_fd(fs), name, &st, 0) == 0 &&
        shared & ~st.st_mode) {
        ret = or_errno(fchmodat(dir_fd(fs), name, S_ISGID | 0700 | shared, 0));
    }
    if (ret < 0 && ret != -EEXIST) {
        return ret;
    }
    return or_errno(faccessat(dir_fd(fs), name, W_OK, AT_EACCESS));
}

static int folder_sync_dir(CpFs *fs, const char *name)
{
    int fd = openat(dir_fd(fs), name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int ret;

    if (fd < 0) {
        return -errno;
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

static bool same_inode(const struct stat *a, const struct stat *b)
{
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

/* A path that leads nowhere is fine: the store may only have been moved. */
static bool folder_was_replaced(CpFs *fs)
{
    Folder *folder = container_of(fs, Folder, fs);
    struct stat st;

    return folder->path && stat(folder->path, &st) == 0 &&
           !same_inode(&st, &folder->st);
}

/* st_nlink would not tell: NFS renames an open file to remove it. */
static bool folder_is_unlinked(CpFs *fs, const char *name, void *file)
{
    struct stat named, opened;

    if (fstatat(dir_fd(fs), name, &named, 0) < 0 ||
        fstat(file_fd(file), &opened) < 0) {
        return errno == ENOENT || errno == ESTALE;
    }
    return !same_inode(&named, &opened);
}

/*
 * With these mount options of NFS, Lustre and SMB, a lock succeeds although no
 * other host learns of it.  local_lock=flock leaves fcntl()'s locks alone.
 */
static const char *const local_options[] = {
    "nolock", "local_lock=all", "local_lock=posix", "localflock", "nobrl",
};

static void *find_local_option(void *folder)
{
    dev_t device = ((Folder *)folder)->st.st_dev;
    g_autofree char *number = g_strdup_printf("%u:%u", major(device),
                                              minor(device));
    g_autofree char *table = NULL;
    g_auto(GStrv) lines = NULL;

    if (!g_file_get_contents("/proc/self/mountinfo", &table, NULL, NULL)) {
        return NULL;
    }
    lines = g_strsplit(table, "\n", -1);
    for (char **line = lines; *line; line++) {
        /* The third field is the device, and the last has its options. */
        g_auto(GStrv) fields = g_strsplit(*line, " ", 4);
        g_auto(GStrv) options = NULL;

        if (g_strv_length(fields) < 4 || !g_str_equal(fields[2], number)) {
            continue;
        }
        options = g_strsplit(strrchr(*line, ' ') + 1, ",", -1);
        for (int i = 0; i < ARRAY_SIZE(local_options); i++) {
            if (g_strv_contains((const char **)options, local_options[i])) {
                return (void *)local_options[i];
            }
        }
    }
    return NULL;
}

static const char *folder_local_locks(CpFs *fs)
{
    Folder *folder = container_of(fs, Folder, fs);

    return g_once(&folder->mount, find_local_option, folder);
}

static const CpFsOps folder_ops = {
    .free = folder_free,
    .open = folder_open,
    .close = folder_close,
    .size = folder_size,
    .read = folder_read,
    .is_hole = folder_is_hole,
    .was_replaced = folder_was_replaced,
    .write = folder_write,
    .sync = folder_sync,
    .flush = folder_flush,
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
    .is_unlinked = folder_is_unlinked,
    .local_locks = folder_local_locks,
};

/* A name that leads nowhere may be a mistyped URL, with a password or token. */
static char *without_secrets(const char *path)
{
    const char *colon = strchr(path, ':');

    return colon && strpbrk(colon, "@?")
           ? g_strdup_printf("%.*s:...", (int)(colon - path), path)
           : g_strdup(path);
}

CpFs *cp_fs_folder(const char *path, bool create, Error **errp)
{
    g_autofree char *shown = without_secrets(path);
    bool is_new = create && mkdir(path, 0700) == 0;
    Folder *folder;
    int fd, ret;

    if (create && !is_new && errno != EEXIST) {
        error_setg(errp, "Cannot create store '%s': %s; name a folder inside "
                   "one that you can write to", shown, strerror(errno));
        return NULL;
    }
    fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0) {
        error_setg(errp, "Cannot open store '%s': %s; a store is a folder "
                   "made by start-cp", shown, strerror(errno));
        return NULL;
    }
    folder = g_new0(Folder, 1);
    folder->fs = (CpFs) { &folder_ops, folder->identity };
    folder->fd = fd;
    folder->path = realpath(path, NULL);
    folder->mount = (GOnce)G_ONCE_INIT;

    ret = or_errno(fstat(fd, &folder->st));
    if (ret == 0 && is_new) {
        ret = folder_sync_dir(&folder->fs, "..");
    }
    if (ret < 0) {
        error_setg_errno(errp, -ret, "Cannot open store '%s'", path);
        folder_free(&folder->fs);
        return NULL;
    }
    snprintf(folder->identity, sizeof(folder->identity), "%" PRIx64 ":%" PRIx64,
             (uint64_t)folder->st.st_dev, (uint64_t)folder->st.st_ino);
    return &folder->fs;
}
