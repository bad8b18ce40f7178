/*
 * Keeping an export from replacing a file that is needed
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "export.h"
#include "image.h"

/* Is the file that an export would replace one of the backing images? */
typedef struct Search {
    CpStore *store;
    char *name;
    const struct stat *st;
    GHashTable *seen; /* stamps */
    bool in_doubt; /* it may be in a chain that could not be followed */
} Search;

static bool needed_by_vm(Search *search, const CpManifest *whole,
                         const char *member)
{
    g_autoptr(CpManifest) manifest = cp_member_view(whole, member, NULL);
    g_autoptr(CpMachine) machine = manifest && !manifest->standalone
        ? cp_machine_read(search->store, manifest, NULL) : NULL;
    bool hidden = false;

    for (CpDriveList *l = machine ? machine->drives : NULL; l; l = l->next) {
        const CpBacking *backing = l->value->backing;

        /* An image that has been moved is known only by its name. */
        if (backing &&
            g_hash_table_add(search->seen, g_strdup(backing->stamp)) &&
            (g_str_equal(backing->name, search->name) ||
             image_needs(backing, search->st, &hidden))) {
            return true;
        }
    }
    /* A file that is newer than the checkpoint cannot be in its chain. */
    search->in_doubt |= hidden &&
        search->st->st_mtim.tv_sec + search->st->st_mtim.tv_nsec / 1e9 <=
        whole->time_us / 1e6;
    return false;
}

static bool needed_by(Search *search, const CpListed *listed)
{
    CpStore *store = search->store;
    g_autoptr(CpManifest) whole = cp_store_get_listed(store, listed, NULL);
    g_autoptr(CpGroup) group = whole ? cp_group_read(store, whole, NULL) : NULL;

    for (CpMemberList *l = group ? group->members : NULL; l; l = l->next) {
        if (needed_by_vm(search, whole, l->value->name)) {
            return true;
        }
    }
    return whole && needed_by_vm(search, whole, NULL);
}

static bool check_not_backing(const OutFile *out, CpStore *store,
                              const struct stat *st, Error **errp)
{
    g_autoptr(GHashTable) seen = g_hash_table_new_full(g_str_hash, g_str_equal,
                                                       g_free, NULL);
    g_autoptr(GArray) list = cp_store_list(store, errp);
    g_autofree char *name = g_path_get_basename(out->path);
    Search search = { store, name, st, seen };

    if (!list) {
        return false;
    }
    FOR_EACH_ELEMENT(const CpListed, listed, list) {
        if (needed_by(&search, listed)) {
            error_setg(errp, "'%s' is a backing image of checkpoint %" PRId64
                       "; export to another file", out->name, listed->id);
            return false;
        }
    }
    if (search.in_doubt) {
        error_setg(errp, "'%s' may lie under a backing image that could not be "
                   "opened; give --backing-dir, or export to another file",
                   out->name);
    }
    return !search.in_doubt;
}

static bool check_replaceable(const OutFile *out, CpStore *store,
                              const struct stat *st, Error **errp)
{
    bool locked;
    int fd;

    if (!S_ISREG(st->st_mode)) {
        error_setg(errp, "'%s' is not a plain file; name one to export to",
                   out->name);
        return false;
    }
    if (!check_not_backing(out, store, st, errp)) {
        return false;
    }
    /* The final rename would ignore the file's mode and locks, so try both. */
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

bool export_check(const OutFile *out, CpStore *store, Error **errp)
{
    g_autofree char *dir = g_path_get_dirname(out->path);
    g_autofree char *above = g_path_get_dirname(dir);
    struct stat st;

    /* A store's files are at most one folder down. */
    if (cp_store_exists(dir) || cp_store_exists(above)) {
        error_setg(errp, "'%s' is inside a store; export to another folder",
                   out->name);
        return false;
    }
    return stat(out->path, &st) < 0 || check_replaceable(out, store, &st, errp);
}
