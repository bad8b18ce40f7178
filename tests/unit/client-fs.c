/*
 * A disk as one NFS client sees it
 *
 * Each client caches whole files.  It learns of other clients' writes only as
 * it opens a file, and passes on its own only as it closes, flushes or syncs
 * one.  Locks go straight to the server, and do nothing for other files.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/store/internal.h"
#include "client.h"

typedef struct Range {
    uint64_t offset;
    size_t size;
} Range;

typedef struct Cached {
    GByteArray *bytes;
    GArray *dirty; /* of Range */
} Cached;

typedef struct ClientFs {
    CpFs fs;
    CpFs *server;
    Client *client;
    GHashTable *cache; /* Inode -> Cached */
} ClientFs;

typedef struct File {
    ClientFs *fs;
    void *remote;
    Inode *inode;
    Cached *cached;
    bool writable;
    bool locks_catalog;
} File;

static ClientFs *client_of(CpFs *fs)
{
    return container_of(fs, ClientFs, fs);
}

/* Call an operation of the server's, on a file or on a name. */
#define ON_FILE(f, op, ...) \
    ((f)->fs->server->ops->op((f)->remote, ##__VA_ARGS__))
#define ON_NAME(fs, op, ...) \
    (client_of(fs)->server->ops->op(client_of(fs)->server, ##__VA_ARGS__))

static void cached_free(void *opaque)
{
    Cached *cached = opaque;

    g_byte_array_unref(cached->bytes);
    g_array_unref(cached->dirty);
    g_free(cached);
}

/* What the server refuses is lost. */
static int write_back(File *f)
{
    GArray *dirty = f->cached->dirty;
    int ret = dirty->len && f->fs->client->over_quota ? -EDQUOT : 0;

    for (unsigned i = 0; !ret && i < dirty->len; i++) {
        Range range = g_array_index(dirty, Range, i);

        inode_write(f->inode, f->cached->bytes->data + range.offset, range.size,
                    range.offset);
    }
    g_array_set_size(dirty, 0);
    return ret;
}

static void revalidate(File *f)
{
    GByteArray *bytes = f->cached->bytes;

    write_back(f);
    g_byte_array_set_size(bytes, f->inode->cached.size);
    inode_read(f->inode, bytes->data, bytes->len, 0);
}

static int client_open(CpFs *fs, const char *name, int flags, void **file)
{
    File f = { client_of(fs), .writable = (flags & O_ACCMODE) != O_RDONLY };
    int ret = ON_NAME(fs, open, name, flags, &f.remote);

    if (ret < 0) {
        return ret;
    }
    f.inode = disk_find(f.fs->client->disk, name);
    f.cached = g_hash_table_lookup(f.fs->cache, f.inode);
    if (!f.cached) {
        f.cached = g_new(Cached, 1);
        *f.cached = (Cached) { g_byte_array_new(),
                               g_array_new(false, false, sizeof(Range)) };
        g_hash_table_insert(f.fs->cache, f.inode, f.cached);
    }
    revalidate(&f);
    *file = g_memdup2(&f, sizeof(f));
    return 0;
}

static void client_close(void *file)
{
    g_autofree File *f = file;
    Client *client = f->fs->client;

    if (f->writable) {
        write_back(f);
    }
    ON_FILE(f, close);
    if (f->locks_catalog && client->after_unlock) {
        client->after_unlock(client->opaque);
    }
}

static int64_t client_size(void *file, Error **errp)
{
    return ((File *)file)->cached->bytes->len;
}

static ssize_t client_read(void *file, void *buf, size_t size, uint64_t offset,
                           Error **errp)
{
    File *f = file;
    GByteArray *bytes = f->cached->bytes;

    /* The server does not know who has a file open. */
    if (!f->inode->linked) {
        return -ESTALE;
    }
    size = MIN(size, bytes->len - MIN(bytes->len, offset));
    if (size) {
        memcpy(buf, bytes->data + offset, size);
    }
    return size;
}

static ssize_t client_write(void *file, const void *buf, size_t size,
                            uint64_t offset)
{
    Cached *cached = ((File *)file)->cached;
    size_t end = cached->bytes->len;
    Range range = { offset, size };

    if (end < offset + size) {
        g_byte_array_set_size(cached->bytes, offset + size);
        memset(cached->bytes->data + end, 0, offset + size - end);
    }
    memcpy(cached->bytes->data + offset, buf, size);
    g_array_append_val(cached->dirty, range);
    return size;
}

static int client_flush(void *file)
{
    return write_back(file);
}

static int client_sync(void *file)
{
    return write_back(file) ?: ON_FILE((File *)file, sync);
}

static int client_truncate(void *file, uint64_t size)
{
    int ret = write_back(file) ?: ON_FILE((File *)file, truncate, size);

    revalidate(file);
    return ret;
}

static int client_punch(void *file, uint64_t offset, uint64_t size)
{
    return -EOPNOTSUPP;
}

static int64_t client_disk_usage(void *file)
{
    return ON_FILE((File *)file, disk_usage);
}

static int client_lock(void *file, int type, uint64_t byte, bool wait)
{
    File *f = file;

    f->locks_catalog |= type == F_WRLCK && byte == CP_LOCK_CATALOG;
    return ON_FILE(f, lock, type, byte, wait);
}

static int64_t client_find_lock(void *file, uint64_t first, uint64_t count)
{
    return ON_FILE((File *)file, find_lock, first, count);
}

static int client_make_dir(CpFs *fs, const char *name)
{
    return ON_NAME(fs, make_dir, name);
}

static int client_sync_dir(CpFs *fs, const char *name)
{
    return ON_NAME(fs, sync_dir, name);
}

static int client_list_dir(CpFs *fs, const char *name, GPtrArray *names)
{
    return ON_NAME(fs, list_dir, name, names);
}

static int client_rename(CpFs *fs, const char *from, const char *to)
{
    return ON_NAME(fs, rename, from, to);
}

static int client_remove(CpFs *fs, const char *name)
{
    return ON_NAME(fs, remove, name);
}

static void client_free(CpFs *fs)
{
    ON_NAME(fs, free);
    g_hash_table_unref(client_of(fs)->cache);
    g_free(client_of(fs));
}

static const CpFsOps client_ops = {
    .free = client_free,
    .open = client_open,
    .close = client_close,
    .size = client_size,
    .read = client_read,
    .write = client_write,
    .sync = client_sync,
    .flush = client_flush,
    .truncate = client_truncate,
    .punch = client_punch,
    .disk_usage = client_disk_usage,
    .lock = client_lock,
    .find_lock = client_find_lock,
    .make_dir = client_make_dir,
    .sync_dir = client_sync_dir,
    .list_dir = client_list_dir,
    .rename = client_rename,
    .remove = client_remove,
};

CpStore *client_create_store(Client *client, Error **errp)
{
    ClientFs *cfs = g_new(ClientFs, 1);

    cfs->server = disk_fs_new(client->disk);
    cfs->fs = (CpFs) { &client_ops, cfs->server->identity };
    cfs->client = client;
    cfs->cache = g_hash_table_new_full(NULL, NULL, NULL, cached_free);
    return cp_store_create_fs(&cfs->fs, "disk", client->disk->secret, errp);
}
