/*
 * A store's view of a disk in memory: files, locks, and the faults
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/store/internal.h"
#include "disk.h"

typedef struct DiskFs {
    CpFs fs;
    Disk *disk;
    char identity[32];
} DiskFs;

typedef struct Handle {
    Disk *disk;
    Inode *inode;
    int mode;
    int error; /* of the write that follows a short one */
    GHashTable *locks; /* byte -> is it exclusive? */
} Handle;

static Disk *disk_of(CpFs *fs)
{
    return container_of(fs, DiskFs, fs)->disk;
}

/* Every call starts here.  Returns 0, or the -errno that it must fail with. */
static int enter(Disk *disk, bool changes)
{
    Fault fault = disk->fault;

    if (disk->dead) {
        return -EIO;
    }
    if (!fault || changes == (fault == FAULT_READ) || disk->countdown-- > 0) {
        return 0;
    }
    disk->fault = FAULT_NONE;
    disk->struck = true;
    disk->dead = fault == FAULT_KILL;
    if (fault == FAULT_FULL) {
        disk->capacity = disk_pages_used(disk);
        return 0;
    }
    return fault == FAULT_NO_SPACE ? -ENOSPC : -EIO;
}

static void fs_free(CpFs *fs)
{
    g_free(container_of(fs, DiskFs, fs));
}

static bool has_dir(Disk *disk, const char *name)
{
    return g_str_equal(name, ".") || disk_find(disk, name);
}

static int fs_open(CpFs *fs, const char *name, int flags, void **file)
{
    Disk *disk = disk_of(fs);
    g_autofree char *dir = g_path_get_dirname(name);
    Handle handle = { disk, disk_find(disk, name), flags & O_ACCMODE };
    int ret = enter(disk, flags & (handle.inode ? O_TRUNC : O_CREAT));

    if (ret < 0) {
        return ret;
    }
    if (handle.inode && flags & O_EXCL) {
        return -EEXIST;
    }
    if (!handle.inode && !(flags & O_CREAT && has_dir(disk, dir))) {
        return -ENOENT;
    }
    if (!handle.inode) {
        handle.inode = disk_create(disk, name);
    } else if (flags & O_TRUNC) {
        inode_truncate(handle.inode, 0);
    }
    handle.inode->opens++;
    handle.locks = g_hash_table_new(NULL, NULL);
    *file = g_memdup2(&handle, sizeof(handle));
    g_ptr_array_add(disk->handles, *file);
    return 0;
}

static void fs_close(void *file)
{
    Handle *h = file;

    h->inode->opens--;
    g_ptr_array_remove_fast(h->disk->handles, h);
    g_hash_table_unref(h->locks);
    g_free(h);
}

static int64_t fs_size(void *file, Error **errp)
{
    Handle *h = file;

    return enter(h->disk, false) ?: (int64_t)h->inode->cached.size;
}

static int64_t fs_disk_usage(void *file)
{
    Handle *h = file;

    return enter(h->disk, false) ?:
           (int64_t)g_hash_table_size(h->inode->cached.pages) * DISK_PAGE;
}

static bool fs_is_hole(void *file, uint64_t offset, uint64_t size)
{
    Handle *h = file;
    GHashTableIter iter;
    void *index;

    g_hash_table_iter_init(&iter, h->inode->cached.pages);
    while (g_hash_table_iter_next(&iter, &index, NULL)) {
        uint64_t start = GPOINTER_TO_SIZE(index) * DISK_PAGE;

        if (start < offset + size && offset < start + DISK_PAGE) {
            return false;
        }
    }
    return true;
}

static ssize_t fs_read(void *file, void *buf, size_t size, uint64_t offset,
                       Error **errp)
{
    Handle *h = file;

    g_assert_cmpint(h->mode, !=, O_WRONLY);
    h->disk->reads++;
    return enter(h->disk, false) ?:
           (ssize_t)inode_read(h->inode, buf, size, offset);
}

/* How much of a write there is room for. */
static size_t fitting(Handle *h, size_t size, uint64_t offset)
{
    uint64_t used = disk_pages_used(h->disk);

    for (uint64_t i = offset / DISK_PAGE; i * DISK_PAGE < offset + size; i++) {
        bool is_new = !g_hash_table_contains(h->inode->cached.pages,
                                             GSIZE_TO_POINTER(i));

        if ((is_new || h->disk->copy_on_write) && used >= h->disk->capacity) {
            return MAX(i * DISK_PAGE, offset) - offset;
        }
        used += is_new;
    }
    return size;
}

static ssize_t fs_write(void *file, const void *buf, size_t size,
                        uint64_t offset)
{
    Handle *h = file;
    bool was_dead = h->disk->dead;
    int ret = h->error ?: enter(h->disk, true);

    g_assert_cmpint(h->mode, !=, O_RDONLY);
    if (h->error || was_dead) {
        h->error = 0;
        return ret;
    }
    if (ret < 0) {
        /* The whole pages of its first half get through. */
        size = MAX(ROUND_DOWN(offset + size / 2, DISK_PAGE), offset) - offset;
    }
    size = fitting(h, size, offset);
    if (!size) {
        return ret ?: -ENOSPC;
    }
    inode_write(h->inode, buf, size, offset);
    h->error = ret;
    return size;
}

static int fs_sync(void *file)
{
    Handle *h = file;
    int ret = enter(h->disk, true);

    if (ret == 0) {
        inode_sync(h->inode);
    } else if (!h->disk->dead) {
        inode_fail_sync(h->disk, h->inode);
    }
    return ret;
}

static int fs_truncate(void *file, uint64_t size)
{
    Handle *h = file;
    int ret = enter(h->disk, true);

    g_assert_cmpint(h->mode, !=, O_RDONLY);
    if (ret == 0) {
        inode_truncate(h->inode, size);
    }
    return ret;
}

static int fs_punch(void *file, uint64_t offset, uint64_t size)
{
    Handle *h = file;
    int ret = h->disk->cannot_punch ? -EOPNOTSUPP : enter(h->disk, true);

    g_assert_cmpint(h->mode, !=, O_RDONLY);
    if (ret == 0) {
        inode_punch(h->inode, offset, size);
    }
    return ret;
}

static int64_t find_conflict(Handle *h, bool exclusive, uint64_t first,
                             uint64_t count)
{
    for (unsigned i = 0; i < h->disk->handles->len; i++) {
        Handle *other = h->disk->handles->pdata[i];
        GHashTableIter iter;
        void *byte, *theirs;

        g_hash_table_iter_init(&iter, other->locks);
        while (other != h && other->inode == h->inode &&
               g_hash_table_iter_next(&iter, &byte, &theirs)) {
            if (GPOINTER_TO_SIZE(byte) - first < count &&
                (exclusive || theirs)) {
                return GPOINTER_TO_SIZE(byte);
            }
        }
    }
    return -ENOENT;
}

static int fs_lock(void *file, int type, uint64_t byte, bool wait)
{
    Handle *h = file;
    int ret = enter(h->disk, false);

    if (ret < 0) {
        return ret;
    }
    if (type == F_UNLCK) {
        g_hash_table_remove(h->locks, GSIZE_TO_POINTER(byte));
        return 0;
    }
    g_assert_cmpint(h->mode, !=, type == F_WRLCK ? O_RDONLY : O_WRONLY);
    if (find_conflict(h, type == F_WRLCK, byte, 1) >= 0) {
        /* There is no other thread that could end the wait. */
        g_assert_false(wait);
        return -EAGAIN;
    }
    g_hash_table_insert(h->locks, GSIZE_TO_POINTER(byte),
                        GINT_TO_POINTER(type == F_WRLCK));
    return 0;
}

static int64_t fs_find_lock(void *file, uint64_t first, uint64_t count)
{
    Handle *h = file;

    return enter(h->disk, false) ?: find_conflict(h, true, first, count);
}

static int fs_make_dir(CpFs *fs, const char *name)
{
    Disk *disk = disk_of(fs);
    int ret = enter(disk, !has_dir(disk, name));

    if (ret == 0 && !has_dir(disk, name)) {
        disk_create(disk, name);
    }
    return ret;
}

static int enter_at(Disk *disk, bool changes, const char *name)
{
    return enter(disk, changes) ?: has_dir(disk, name) ? 0 : -ENOENT;
}

static int fs_sync_dir(CpFs *fs, const char *name)
{
    int ret = enter_at(disk_of(fs), true, name);

    if (ret == 0) {
        disk_sync_dir(disk_of(fs), name);
    }
    return ret;
}

static int fs_list_dir(CpFs *fs, const char *name, GPtrArray *names)
{
    int ret = enter_at(disk_of(fs), false, name);
    GHashTableIter iter;
    void *path;

    g_hash_table_iter_init(&iter, disk_of(fs)->names);
    while (ret == 0 && g_hash_table_iter_next(&iter, &path, NULL)) {
        g_autofree char *dir = g_path_get_dirname(path);

        if (g_str_equal(dir, name)) {
            g_ptr_array_add(names, g_path_get_basename(path));
        }
    }
    return ret;
}

static int fs_rename(CpFs *fs, const char *from, const char *to)
{
    int ret = enter_at(disk_of(fs), true, from);

    if (ret == 0) {
        disk_rename(disk_of(fs), from, to);
    }
    return ret;
}

static int fs_remove(CpFs *fs, const char *name)
{
    return fs_rename(fs, name, NULL);
}

static const CpFsOps disk_ops = {
    .free = fs_free,
    .open = fs_open,
    .close = fs_close,
    .size = fs_size,
    .read = fs_read,
    .is_hole = fs_is_hole,
    .write = fs_write,
    .sync = fs_sync,
    .truncate = fs_truncate,
    .punch = fs_punch,
    .disk_usage = fs_disk_usage,
    .lock = fs_lock,
    .find_lock = fs_find_lock,
    .make_dir = fs_make_dir,
    .sync_dir = fs_sync_dir,
    .list_dir = fs_list_dir,
    .rename = fs_rename,
    .remove = fs_remove,
};

GBytes *disk_passphrase(void)
{
    static GBytes *passphrase;

    passphrase = passphrase ?: g_bytes_new_static("open\0sesame", 11);
    return passphrase;
}

CpFs *disk_fs_new(Disk *disk)
{
    DiskFs *dfs = g_new(DiskFs, 1);

    dfs->fs = (CpFs) { &disk_ops, dfs->identity };
    dfs->disk = disk;
    snprintf(dfs->identity, sizeof(dfs->identity), "%p", disk);
    return &dfs->fs;
}

CpStore *disk_open_store(Disk *disk, Error **errp)
{
    return cp_store_open_fs(disk_fs_new(disk), "disk", disk->secret, errp);
}

CpStore *disk_create_store(Disk *disk, Error **errp)
{
    return cp_store_create_fs(disk_fs_new(disk), "disk", disk->secret, errp);
}
