/*
 * A store's files in this process's memory
 *
 * Each is a memfd.  Opening it again through /proc gives it locks of its own,
 * so all but the names works as in a folder.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/lockable.h"
#include "fs.h"

typedef struct Memory {
    CpFs fs;
    CpFsOps ops;
    QemuMutex lock;
    GHashTable *files; /* path -> descriptor; NULL for a folder */
} Memory;

static Memory *memory_of(CpFs *fs)
{
    return container_of(fs, Memory, fs);
}

static void close_file(void *fd)
{
    if (fd) {
        close(*(int *)fd);
        g_free(fd);
    }
}

static void memory_free(CpFs *fs)
{
    Memory *m = memory_of(fs);

    g_hash_table_unref(m->files);
    qemu_mutex_destroy(&m->lock);
    g_free(m);
}

static int memory_open(CpFs *fs, const char *name, int flags, void **file)
{
    Memory *m = memory_of(fs);
    g_autofree char *path = NULL;
    int *fd, opened;

    QEMU_LOCK_GUARD(&m->lock);
    fd = g_hash_table_lookup(m->files, name);
    if (fd ? flags & O_EXCL : !(flags & O_CREAT)) {
        return fd ? -EEXIST : -ENOENT;
    }
    if (!fd) {
        opened = memfd_create("checkpoints", MFD_CLOEXEC);
        if (opened < 0) {
            return -errno;
        }
        fd = g_memdup2(&opened, sizeof(opened));
        g_hash_table_insert(m->files, g_strdup(name), fd);
    }
    path = g_strdup_printf("/proc/self/fd/%d", *fd);
    opened = open(path, (flags & ~(O_CREAT | O_EXCL)) | O_CLOEXEC);
    *file = GINT_TO_POINTER(opened);
    return opened < 0 ? -errno : 0;
}

static int memory_make_dir(CpFs *fs, const char *name)
{
    QEMU_LOCK_GUARD(&memory_of(fs)->lock);
    g_hash_table_insert(memory_of(fs)->files, g_strdup(name), NULL);
    return 0;
}

static int memory_sync_dir(CpFs *fs, const char *name)
{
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
    void *name, *fd;

    QEMU_LOCK_GUARD(&m->lock);
    if (!g_hash_table_steal_extended(m->files, from, &name, &fd)) {
        return -ENOENT;
    }
    g_free(name);
    g_hash_table_insert(m->files, g_strdup(to), fd);
    return 0;
}

static int memory_remove(CpFs *fs, const char *name)
{
    QEMU_LOCK_GUARD(&memory_of(fs)->lock);
    return g_hash_table_remove(memory_of(fs)->files, name) ? 0 : -ENOENT;
}

CpFs *cp_fs_memory(void)
{
    Memory *m = g_new(Memory, 1);

    m->fs = (CpFs) { &m->ops, "memory", .transient = true };
    m->ops = cp_fs_folder_ops;
    m->ops.free = memory_free;
    m->ops.open = memory_open;
    m->ops.fd = NULL;
    m->ops.make_dir = memory_make_dir;
    m->ops.sync_dir = memory_sync_dir;
    m->ops.list_dir = memory_list_dir;
    m->ops.rename = memory_rename;
    m->ops.remove = memory_remove;
    m->files = g_hash_table_new_full(g_str_hash, g_str_equal, g_free,
                                     close_file);
    qemu_mutex_init(&m->lock);
    return &m->fs;
}
