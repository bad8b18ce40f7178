/*
 * A store's files in this process's memory
 *
 * They are on the heap, not each a memfd, because a segment stays for as long
 * as one of its chunks lives, and a long run would use up the descriptors.
 * Only the locks are the kernel's: a file that is locked gets an empty memfd,
 * which each handle opens anew through /proc.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/lockable.h"
#include "fs.h"

#define PAGE 4096

typedef struct File {
    QemuMutex lock; /* for all fields, and for its handles' @locks */
    uint64_t size;
    GPtrArray *pages; /* up to @size; NULL for a hole, zeros past the end */
    int locks; /* the memfd, or -1 */
} File;

typedef struct Handle {
    File *file;
    int locks; /* -1 until needed */
} Handle;

typedef struct Memory {
    CpFs fs;
    QemuMutex lock;
    GHashTable *files; /* path -> File; NULL for a folder */
} Memory;

static File *file_new(void)
{
    File *file = g_atomic_rc_box_new0(File);

    qemu_mutex_init(&file->lock);
    file->pages = g_ptr_array_new_with_free_func(g_free);
    file->locks = -1;
    return file;
}

static void file_clear(void *opaque)
{
    File *file = opaque;

    if (file->locks >= 0) {
        close(file->locks);
    }
    g_ptr_array_unref(file->pages);
    qemu_mutex_destroy(&file->lock);
}

static void file_unref(void *file)
{
    if (file) {
        g_atomic_rc_box_release_full(file, file_clear);
    }
}

/* How much of the range up to @end lies in the page of @at. */
static size_t in_page(uint64_t at, uint64_t end)
{
    return MIN(end - at, PAGE - at % PAGE);
}

static void file_zero(File *file, uint64_t at, uint64_t end)
{
    end = MIN(end, ROUND_UP(file->size, PAGE));
    for (; at < end; at += in_page(at, end)) {
        void **page = &file->pages->pdata[at / PAGE];

        if (in_page(at, end) == PAGE) {
            g_clear_pointer(page, g_free);
        } else if (*page) {
            memset(*page + at % PAGE, 0, in_page(at, end));
        }
    }
}

static void file_resize(File *file, uint64_t size)
{
    if (size < file->size) {
        file_zero(file, size, UINT64_MAX);
    }
    g_ptr_array_set_size(file->pages, DIV_ROUND_UP(size, PAGE));
    file->size = size;
}

static File *file_of(void *handle)
{
    return ((Handle *)handle)->file;
}

static void memory_close(void *opaque)
{
    Handle *handle = opaque;

    if (handle->locks >= 0) {
        close(handle->locks);
    }
    file_unref(handle->file);
    g_free(handle);
}

static int64_t memory_size(void *handle, Error **errp)
{
    File *file = file_of(handle);

    QEMU_LOCK_GUARD(&file->lock);
    return file->size;
}

static int64_t memory_disk_usage(void *handle)
{
    File *file = file_of(handle);
    int64_t bytes = 0;

    QEMU_LOCK_GUARD(&file->lock);
    for (unsigned i = 0; i < file->pages->len; i++) {
        bytes += file->pages->pdata[i] ? PAGE : 0;
    }
    return bytes;
}

static ssize_t memory_read(void *handle, void *buf, size_t size,
                           uint64_t offset, Error **errp)
{
    File *file = file_of(handle);
    uint64_t end;

    QEMU_LOCK_GUARD(&file->lock);
    end = MAX(offset, MIN(offset + size, file->size));
    for (uint64_t at = offset; at < end; at += in_page(at, end)) {
        const void *page = file->pages->pdata[at / PAGE];

        if (page) {
            memcpy(buf + (at - offset), page + at % PAGE, in_page(at, end));
        } else {
            memset(buf + (at - offset), 0, in_page(at, end));
        }
    }
    return end - offset;
}

static bool memory_is_hole(void *handle, uint64_t offset, uint64_t size)
{
    File *file = file_of(handle);
    uint64_t end;

    QEMU_LOCK_GUARD(&file->lock);
    end = MIN(offset + size, file->size);
    for (uint64_t at = offset; at < end; at += in_page(at, end)) {
        if (file->pages->pdata[at / PAGE]) {
            return false;
        }
    }
    return true;
}

static ssize_t memory_write(void *handle, const void *buf, size_t size,
                            uint64_t offset)
{
    File *file = file_of(handle);
    uint64_t end = offset + size;

    QEMU_LOCK_GUARD(&file->lock);
    file_resize(file, MAX(file->size, end));
    for (uint64_t at = offset; at < end; at += in_page(at, end)) {
        void **page = &file->pages->pdata[at / PAGE];

        if (!*page) {
            *page = in_page(at, end) == PAGE ? g_try_malloc(PAGE)
                                             : g_try_malloc0(PAGE);
        }
        if (!*page) {
            return -ENOMEM;
        }
        memcpy(*page + at % PAGE, buf + (at - offset), in_page(at, end));
    }
    return size;
}

static int memory_truncate(void *handle, uint64_t size)
{
    QEMU_LOCK_GUARD(&file_of(handle)->lock);
    file_resize(file_of(handle), size);
    return 0;
}

static int memory_punch(void *handle, uint64_t offset, uint64_t size)
{
    QEMU_LOCK_GUARD(&file_of(handle)->lock);
    file_zero(file_of(handle), offset, offset + size);
    return 0;
}

/* Returns a descriptor or -errno. */
static int locks_of(Handle *handle)
{
    File *file = handle->file;

    QEMU_LOCK_GUARD(&file->lock);
    if (file->locks < 0) {
        file->locks = memfd_create("checkpoint-locks", MFD_CLOEXEC);
    }
    if (file->locks >= 0 && handle->locks < 0) {
        char path[32];

        snprintf(path, sizeof(path), "/proc/self/fd/%d", file->locks);
        handle->locks = open(path, O_RDWR | O_CLOEXEC);
    }
    return handle->locks < 0 ? -errno : handle->locks;
}

static int memory_lock(void *handle, int type, uint64_t byte, bool wait)
{
    int fd = locks_of(handle);

    return fd < 0 ? fd : cp_fd_lock(GINT_TO_POINTER(fd), type, byte, wait);
}

static int64_t memory_find_lock(void *handle, uint64_t first, uint64_t count)
{
    int fd = locks_of(handle);

    return fd < 0 ? fd : cp_fd_find_lock(GINT_TO_POINTER(fd), first, count);
}

static Memory *memory_of(CpFs *fs)
{
    return container_of(fs, Memory, fs);
}

static void memory_free(CpFs *fs)
{
    Memory *m = memory_of(fs);

    g_hash_table_unref(m->files);
    qemu_mutex_destroy(&m->lock);
    g_free(m);
}

static int memory_open(CpFs *fs, const char *name, int flags, void **opened)
{
    Memory *m = memory_of(fs);
    Handle *handle;
    File *file;

    QEMU_LOCK_GUARD(&m->lock);
    file = g_hash_table_lookup(m->files, name);
    if (file ? flags & O_EXCL : !(flags & O_CREAT)) {
        return file ? -EEXIST : -ENOENT;
    }
    if (!file) {
        file = file_new();
        g_hash_table_insert(m->files, g_strdup(name), file);
    }
    *opened = handle = g_new(Handle, 1);
    *handle = (Handle) { g_atomic_rc_box_acquire(file), -1 };
    return flags & O_TRUNC ? memory_truncate(handle, 0) : 0;
}

static int memory_make_dir(CpFs *fs, const char *name)
{
    QEMU_LOCK_GUARD(&memory_of(fs)->lock);
    g_hash_table_insert(memory_of(fs)->files, g_strdup(name), NULL);
    return 0;
}

static int memory_list_dir(CpFs *fs, const char *name, GPtrArray *names)
{
    GHashTableIter iter;
    void *path;

    QEMU_LOCK_GUARD(&memory_of(fs)->lock);
    g_hash_table_iter_init(&iter, memory_of(fs)->files);
    while (g_hash_table_iter_next(&iter, &path, NULL)) {
        g_autofree char *folder = g_path_get_dirname(path);

        if (g_str_equal(folder, name)) {
            g_ptr_array_add(names, g_path_get_basename(path));
        }
    }
    return 0;
}

static int memory_rename(CpFs *fs, const char *from, const char *to)
{
    Memory *m = memory_of(fs);
    void *name, *file;

    QEMU_LOCK_GUARD(&m->lock);
    if (!g_hash_table_steal_extended(m->files, from, &name, &file)) {
        return -ENOENT;
    }
    g_free(name);
    g_hash_table_insert(m->files, g_strdup(to), file);
    return 0;
}

static int memory_remove(CpFs *fs, const char *name)
{
    QEMU_LOCK_GUARD(&memory_of(fs)->lock);
    return g_hash_table_remove(memory_of(fs)->files, name) ? 0 : -ENOENT;
}

static const CpFsOps memory_ops = {
    .free = memory_free,
    .open = memory_open,
    .close = memory_close,
    .size = memory_size,
    .read = memory_read,
    .is_hole = memory_is_hole,
    .write = memory_write,
    .truncate = memory_truncate,
    .punch = memory_punch,
    .disk_usage = memory_disk_usage,
    .lock = memory_lock,
    .find_lock = memory_find_lock,
    .make_dir = memory_make_dir,
    .list_dir = memory_list_dir,
    .rename = memory_rename,
    .remove = memory_remove,
};

CpFs *cp_fs_memory(void)
{
    Memory *m = g_new(Memory, 1);

    m->fs = (CpFs) { &memory_ops, "memory", .in_memory = true };
    m->files = g_hash_table_new_full(g_str_hash, g_str_equal, g_free,
                                     file_unref);
    qemu_mutex_init(&m->lock);
    return &m->fs;
}
