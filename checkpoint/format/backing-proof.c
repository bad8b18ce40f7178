/*
 * Proving that a backing image was described by a QEMU of this user's
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sodium.h>
#include "qemu/cutils.h"
#include "backing.h"

#define KEY_SIZE 32

char *cp_user_state_path(const char *name)
{
    const char *state = g_getenv("XDG_STATE_HOME");

    return state && g_path_is_absolute(state)
           ? g_build_filename(state, "qemu-cp", name, NULL)
           : g_build_filename(g_get_home_dir(), ".local", "state", "qemu-cp",
                              name, NULL);
}

/* Unlike rename(), link() cannot replace a key that another QEMU just made. */
static bool create_key(const char *path)
{
    g_autofree char *dir = g_path_get_dirname(path);
    g_autofree char *temp = g_strconcat(path, "-XXXXXX", NULL);
    uint8_t key[KEY_SIZE];
    int fd = g_mkdir_with_parents(dir, 0700) < 0 ? -1 : g_mkstemp(temp);
    bool ok;

    if (fd < 0) {
        return false;
    }
    randombytes_buf(key, sizeof(key));
    ok = qemu_write_full(fd, key, sizeof(key)) == sizeof(key) &&
         fsync(fd) == 0 && (link(temp, path) == 0 || errno == EEXIST);
    close(fd);
    unlink(temp);
    return ok;
}

static const uint8_t *user_key(bool create)
{
    static char *key;
    g_autofree char *path = NULL;
    size_t size;

    if (key) {
        return (uint8_t *)key;
    }
    path = cp_user_state_path("key");
    if (create && !g_file_test(path, G_FILE_TEST_EXISTS) && !create_key(path)) {
        return NULL;
    }
    if (g_file_get_contents(path, &key, &size, NULL) && size != KEY_SIZE) {
        g_clear_pointer(&key, g_free);
    }
    return (uint8_t *)key;
}

/*
 * The text starts with @owner, the file's uid, so that the proof can be checked
 * even when there is no file at the path any more.
 */
static char *make_proof(const uint8_t *key, const CpBacking *backing,
                        uint64_t owner)
{
    /* The lengths keep one field from passing for a part of the next. */
    g_autofree char *text = g_strdup_printf("%" PRIu64 " %zu %zu %s%s%s", owner,
                                            strlen(backing->path),
                                            strlen(backing->format),
                                            backing->path, backing->format,
                                            backing->stamp);
    g_autofree char *mac = g_compute_hmac_for_string(G_CHECKSUM_SHA256, key,
                                                     KEY_SIZE, text, -1);

    return g_strdup_printf("%" PRIu64 ":%s", owner, mac);
}

char *cp_backing_sign(const CpBacking *backing)
{
    struct stat st;

    return backing->path && stat(backing->path, &st) == 0 && user_key(true)
           ? make_proof(user_key(true), backing, st.st_uid) : NULL;
}

bool cp_backing_is_own(const CpBacking *backing)
{
    g_autofree char *right = NULL;
    const char *rest;
    uint64_t owner;
    struct stat st;

    if (!backing->path || !backing->proof || !user_key(false) ||
        qemu_strtou64(backing->proof, &rest, 10, &owner) < 0) {
        return false;
    }
    right = make_proof(user_key(false), backing, owner);
    return g_str_equal(right, backing->proof) &&
           (stat(backing->path, &st) < 0 || st.st_uid == owner ||
            st.st_uid == geteuid());
}
