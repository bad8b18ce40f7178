/*
 * Writing a file whole or not at all, and never over one that is needed
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/group.h"
#include "qemu/units.h"
#include "system/block-backend.h"
#include "image.h"
#include "outfile.h"
#include "qemu-cp.h"

#define BATCH_SIZE (1 * MiB)

/* The names of temporary files.  It only grows, so a handler may walk it. */
static GSList *temp_names;

static void remove_temps(void)
{
    for (GSList *l = qatomic_load_acquire(&temp_names); l; l = l->next) {
        unlink(l->data);
    }
}

static void end_by_signal(int number)
{
    remove_temps();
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

static bool backs_vm(const Guest *guest, const CpManifest *whole,
                     const char *member, const char *name,
                     const struct stat *st, GHashTable *seen)
{
    g_autoptr(CpManifest) manifest = cp_member_view(whole, member, NULL);
    g_autoptr(CpMachine) machine = manifest && !manifest->standalone
        ? cp_machine_read(guest->store, manifest, NULL) : NULL;

    for (CpDriveList *l = machine ? machine->drives : NULL; l; l = l->next) {
        const CpBacking *backing = l->value->backing;

        /* One that has been moved is known only by its name. */
        if (backing && g_hash_table_add(seen, g_strdup(backing->stamp)) &&
            (g_str_equal(backing->name, name) ||
             image_needs(backing, guest->backing_dir, st))) {
            return true;
        }
    }
    return false;
}

static bool backs(const Guest *guest, const CpListed *listed, const char *name,
                  const struct stat *st, GHashTable *seen)
{
    g_autoptr(CpManifest) whole = cp_store_get_listed(guest->store, listed,
                                                      NULL);
    g_autoptr(CpGroup) group = whole ? cp_group_read(guest->store, whole, NULL)
                                     : NULL;

    for (CpMemberList *l = group ? group->members : NULL; l; l = l->next) {
        if (backs_vm(guest, whole, l->value->name, name, st, seen)) {
            return true;
        }
    }
    return whole && backs_vm(guest, whole, NULL, name, st, seen);
}

static bool check_not_backing(OutFile *out, const Guest *guest,
                              const struct stat *st, Error **errp)
{
    g_autoptr(GHashTable) seen = g_hash_table_new_full(g_str_hash, g_str_equal,
                                                       g_free, NULL);
    g_autoptr(GArray) list = cp_store_list(guest->store, errp);
    g_autofree char *name = g_path_get_basename(out->path);

    if (!list) {
        return false;
    }
    FOR_EACH_LISTED(listed, list) {
        if (backs(guest, listed, name, st, seen)) {
            error_setg(errp, "'%s' is a backing image of checkpoint %" PRId64
                       "; export to another file", out->name, listed->id);
            return false;
        }
    }
    return true;
}

static bool check_replaceable(OutFile *out, const Guest *guest,
                              const struct stat *st, Error **errp)
{
    bool locked;
    int fd;

    if (!S_ISREG(st->st_mode)) {
        error_setg(errp, "'%s' is not a plain file; name one to export to",
                   out->name);
        return false;
    }
    if (!check_not_backing(out, guest, st, errp)) {
        return false;
    }
    /* A rename would get past both the file's mode and its locks. */
    fd = open(out->path, O_WRONLY);
    if (fd < 0) {
        error_setg_errno(errp, errno, "Cannot replace '%s'", out->name);
        return false;
    }
    locked = qemu_lock_fd_test(fd, 0, 0, true) == -EAGAIN;
    close(fd);
    if (locked) {
        error_setg(errp, "'%s' is in use, perhaps by a VM; export to another "
                   "file", out->name);
    }
    return !locked;
}

/* The file need not exist, but its folder must. */
static char *resolve(const char *name, Error **errp)
{
    g_autofree char *dir = g_path_get_dirname(name);
    g_autofree char *base = g_path_get_basename(name);
    g_autofree char *real = realpath(name, NULL);

    if (real) {
        return g_steal_pointer(&real);
    }
    real = errno == ENOENT ? realpath(dir, NULL) : NULL;
    if (!real) {
        error_setg_errno(errp, errno, "Cannot create '%s'", name);
        return NULL;
    }
    return g_build_filename(real, base, NULL);
}

static bool create(OutFile *out, const Guest *guest, Error **errp)
{
    g_autofree char *dir = g_path_get_dirname(out->path);
    g_autofree char *above = g_path_get_dirname(dir);
    struct stat st;
    bool exists = stat(out->path, &st) == 0;

    /* A store's files are at most one folder down. */
    if (cp_store_exists(dir) || cp_store_exists(above)) {
        error_setg(errp, "'%s' is inside a store; export to another folder",
                   out->name);
        return false;
    }
    if (exists && !check_replaceable(out, guest, &st, errp)) {
        return false;
    }
    out->temp = g_build_filename(dir, "qemu-cp-XXXXXX.partial", NULL);
    add_temp(out->temp);
    out->fd = g_mkstemp_full(out->temp, O_RDWR,
                             exists ? (st.st_mode & 0777) | 0600 : 0666);
    if (out->fd < 0) {
        error_setg_errno(errp, errno, "Cannot create '%s'", out->name);
    }
    return out->fd >= 0;
}

OutFile *outfile_new(const char *name, const Guest *guest, Error **errp)
{
    OutFile *out = g_new(OutFile, 1);

    *out = (OutFile) {
        .name = name,
        .path = resolve(name, errp),
        .fd = -1,
        .batch = g_byte_array_new(),
    };
    if (!out->path || !create(out, guest, errp)) {
        g_clear_pointer(&out, outfile_free);
    }
    return out;
}

void outfile_free(OutFile *out)
{
    if (out->image) {
        blk_unref(out->image);
    }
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

bool outfile_flush(OutFile *out, Error **errp)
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
        if (!outfile_flush(out, errp)) {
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

bool outfile_finish(OutFile *out, Error **errp)
{
    if (!outfile_flush(out, errp)) {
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
    return check(out, fsync(out->fd), errp);
}

bool outfile_commit(OutFile *out, Error **errp)
{
    return check(out, rename(out->temp, out->path), errp);
}
