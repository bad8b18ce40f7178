/*
 * The store's access to its files
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "internal.h"

/* Describe @ret if it is -errno, with @detail if there is one to take. */
static bool check(int64_t ret, Error *detail, const char *action,
                  const char *path, Error **errp)
{
    const char *advice = "";

    if (ret >= 0) {
        return true;
    }
    if (detail) {
        error_setg(errp, "Cannot %s '%s': %s", action, path,
                   error_get_pretty(detail));
        error_free(detail);
    } else {
        if (cp_errno_is_full(-ret)) {
            advice = "; free some space, or use a store on another disk";
        } else if (ret == -EACCES || ret == -EPERM || ret == -EROFS) {
            advice = "; change its permissions, or use another store";
        }
        error_setg(errp, "Cannot %s '%s': %s%s", action, path, strerror(-ret),
                   advice);
    }
    errno = -ret;
    return false;
}

static char *path_of(CpStore *store, const char *name)
{
    return g_build_filename(store->path, g_str_equal(name, ".") ? NULL : name,
                            NULL);
}

static bool check_at(int ret, const char *action, CpStore *store,
                     const char *name, Error **errp)
{
    g_autofree char *path = ret < 0 ? path_of(store, name) : NULL;

    return check(ret, NULL, action, path, errp);
}

CpFile *cp_file_open(CpStore *store, const char *name, int flags, Error **errp)
{
    CpFile file = { .ops = store->fs->ops };

    if (!check_at(file.ops->open(store->fs, name, flags, &file.handle),
                  (flags & O_ACCMODE) == O_RDONLY ? "open" : "write", store,
                  name, errp)) {
        return NULL;
    }
    file.name = g_strdup(name);
    file.path = path_of(store, name);
    return g_memdup2(&file, sizeof(file));
}

void cp_file_close(CpFile *file)
{
    int saved_errno = errno;

    if (file) {
        file->ops->close(file->handle);
        g_free(file->name);
        g_free(file->path);
        g_free(file);
    }
    errno = saved_errno;
}

int64_t cp_file_size(CpFile *file, Error **errp)
{
    Error *detail = NULL;
    int64_t size = file->ops->size(file->handle, &detail);

    return check(size, detail, "read", file->path, errp) ? size : -1;
}

ssize_t cp_file_read_some(CpFile *file, void *buf, size_t size, uint64_t offset,
                          Error **errp)
{
    Error *detail = NULL;
    ssize_t n = file->ops->read(file->handle, buf, size, offset, &detail);

    if (!check(n, detail, "read", file->path, errp)) {
        return -1;
    }
    memset(buf + n, 0, size - n);
    return n;
}

bool cp_file_write(CpFile *file, const void *buf, size_t size, uint64_t offset,
                   Error **errp)
{
    for (size_t done = 0; done < size;) {
        ssize_t n = file->ops->write(file->handle, buf + done, size - done,
                                     offset + done);

        if (!check(n, NULL, "write", file->path, errp)) {
            return false;
        }
        done += n;
    }
    return true;
}

bool cp_file_check_sync(CpFile *file, int result, Error **errp)
{
    return check(result, NULL, "sync", file->path, errp);
}

bool cp_file_sync(CpFile *file, Error **errp)
{
    return !file->ops->sync ||
           cp_file_check_sync(file, file->ops->sync(file->handle), errp);
}

bool cp_file_flush(CpFile *file, Error **errp)
{
    return !file->ops->flush ||
           check(file->ops->flush(file->handle), NULL, "write", file->path,
                 errp);
}

CpFile *cp_lock(CpStore *store, int type, uint64_t byte, bool wait,
                Error **errp)
{
    int flags = type == F_RDLCK ? O_RDONLY : O_RDWR | O_CREAT;
    g_autoptr(CpFile) file = cp_file_open(store, CP_LOCK_FILE, flags, errp);

    return file && check(file->ops->lock(file->handle, type, byte, wait), NULL,
                         "lock", file->path, errp)
           ? g_steal_pointer(&file) : NULL;
}

bool cp_file_replace(CpStore *store, const char *name, const void *data,
                     size_t size, Error **errp)
{
    g_autofree char *new_name = g_strconcat(name, CP_NEW_SUFFIX, NULL);
    g_autoptr(CpFile) file = cp_file_open(store, new_name,
                                          O_WRONLY | O_CREAT | O_TRUNC, errp);
    int saved_errno;

    if (file && cp_file_write(file, data, size, 0, errp) &&
        cp_file_sync(file, errp) &&
        cp_dir_rename(store, new_name, name, errp)) {
        return true;
    }
    saved_errno = errno;
    cp_dir_remove(store, new_name, NULL);
    errno = saved_errno;
    return false;
}

bool cp_dir_make(CpStore *store, const char *name, Error **errp)
{
    return check_at(store->fs->ops->make_dir(store->fs, name), "write", store,
                    name, errp);
}

bool cp_dir_sync(CpStore *store, const char *name, Error **errp)
{
    return !store->fs->ops->sync_dir ||
           check_at(store->fs->ops->sync_dir(store->fs, name), "sync", store,
                    name, errp);
}

GPtrArray *cp_dir_list(CpStore *store, const char *name, Error **errp)
{
    g_autoptr(GPtrArray) names = g_ptr_array_new_with_free_func(g_free);

    return check_at(store->fs->ops->list_dir(store->fs, name, names), "list",
                    store, name, errp) ? g_steal_pointer(&names) : NULL;
}

bool cp_dir_rename(CpStore *store, const char *from, const char *to,
                   Error **errp)
{
    return check_at(store->fs->ops->rename(store->fs, from, to), "create",
                    store, to, errp);
}

bool cp_dir_remove(CpStore *store, const char *name, Error **errp)
{
    return check_at(store->fs->ops->remove(store->fs, name), "remove", store,
                    name, errp);
}
