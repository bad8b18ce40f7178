/*
 * Writing a file whole or not at all
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sys/xattr.h>
#include "qapi/error.h"
#include "qemu/units.h"
#include "system/block-backend.h"
#include "outfile.h"

#define BATCH_SIZE (1 * MiB)
#define ACL_NAME "system.posix_acl_access"

/* The names of temporary files.  It only grows, so a handler may walk it. */
static GSList *temp_names;

static void end_by_signal(int number)
{
    for (GSList *l = qatomic_load_acquire(&temp_names); l; l = l->next) {
        unlink(l->data);
    }
    signal(number, SIG_DFL);
    raise(number);
}

static void add_temp(char *name)
{
    static const int signals[] = { SIGHUP, SIGINT, SIGQUIT, SIGTERM };

    for (int i = 0; !temp_names && i < ARRAY_SIZE(signals); i++) {
        if (signal(signals[i], end_by_signal) == SIG_IGN) {
            signal(signals[i], SIG_IGN); /* as under nohup */
        }
    }
    qatomic_store_release(&temp_names, g_slist_prepend(temp_names, name));
}

/* The file need not exist, but its folder must. */
static char *resolve(const char *name, Error **errp)
{
    g_autofree char *dir = g_path_get_dirname(name);
    g_autofree char *file = g_path_get_basename(name);
    g_autofree char *real = realpath(name, NULL);

    if (real) {
        return g_steal_pointer(&real);
    }
    real = errno == ENOENT ? realpath(dir, NULL) : NULL;
    if (!real) {
        error_setg_errno(errp, errno, "Cannot create '%s'", name);
        return NULL;
    }
    return g_build_filename(real, file, NULL);
}

bool outfile_create(OutFile *out, Error **errp)
{
    g_autofree char *dir = g_path_get_dirname(out->path);

    out->temp = g_build_filename(dir, "qemu-cp-XXXXXX.partial", NULL);
    add_temp(out->temp);
    out->fd = g_mkstemp_full(out->temp, O_RDWR, 0600);
    if (out->fd < 0) {
        error_setg_errno(errp, errno, "Cannot create '%s'", out->name);
    }
    return out->fd >= 0;
}

OutFile *outfile_new(const char *name, Error **errp)
{
    OutFile *out = g_new0(OutFile, 1);

    out->name = name;
    out->path = resolve(name, errp);
    out->fd = -1;
    out->batch = g_byte_array_new();
    if (!out->path) {
        g_clear_pointer(&out, outfile_free);
    }
    return out;
}

void outfile_free(OutFile *out)
{
    blk_unref(out->image);
    if (out->fd >= 0) {
        close(out->fd);
        unlink(out->temp);
    }
    g_byte_array_unref(out->batch);
    g_free(out->path);
    g_free(out);
}

/* @ret is negative, with errno set, on failure. */
static bool check(OutFile *out, int ret, Error **errp)
{
    if (ret < 0) {
        error_setg_errno(errp, errno, "Cannot write '%s'", out->name);
    }
    return ret >= 0;
}

static bool flush_batch(OutFile *out, Error **errp)
{
    size_t size = out->batch->len;
    int ret = 0;

    if (size && out->image) {
        ret = blk_pwrite(out->image, out->batch_offset, size, out->batch->data,
                         0);
        errno = -ret;
    } else if (size && (lseek(out->fd, out->batch_offset, SEEK_SET) < 0 ||
                        qemu_write_full(out->fd, out->batch->data, size) <
                        size)) {
        ret = -1;
    }
    g_byte_array_set_size(out->batch, 0);
    return check(out, ret, errp);
}

bool outfile_write(OutFile *out, uint64_t offset, const void *data, size_t size,
                   Error **errp)
{
    if (offset != out->batch_offset + out->batch->len ||
        offset % BATCH_SIZE == 0 || out->batch->len >= BATCH_SIZE) {
        if (!flush_batch(out, errp)) {
            return false;
        }
        out->batch_offset = offset;
    }
    g_byte_array_append(out->batch, data, size);
    return true;
}

bool outfile_set_size(OutFile *out, uint64_t size, Error **errp)
{
    return check(out, ftruncate(out->fd, size), errp);
}

/*
 * Copy the group and permissions of the file that this one replaces, unless
 * that is another user's, as it may be in /tmp.
 */
static int copy_access(OutFile *out)
{
    char acl[4 * KiB];
    ssize_t size = getxattr(out->path, ACL_NAME, acl, sizeof(acl));
    struct stat st;

    if (stat(out->path, &st) < 0 || st.st_uid != geteuid()) {
        return 0;
    }
    if (fchown(out->fd, -1, st.st_gid) < 0) {
        return 0; /* the mode would let in another group */
    }
    return size > 0 ? fsetxattr(out->fd, ACL_NAME, acl, size, 0)
                    : fchmod(out->fd, st.st_mode & 0777);
}

bool outfile_finish(OutFile *out, Error **errp)
{
    if (!flush_batch(out, errp)) {
        return false;
    }
    if (out->image) {
        int ret = blk_flush(out->image);

        g_clear_pointer(&out->image, blk_unref);
        errno = -ret;
        if (!check(out, ret, errp)) {
            return false;
        }
    }
    return check(out, copy_access(out), errp) &&
           check(out, fsync(out->fd), errp);
}

bool outfile_commit(OutFile *out, Error **errp)
{
    return check(out, rename(out->temp, out->path), errp);
}
