/*
 * Opening the backing images that a store names; also part of qemu-cp
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sodium.h>
#include "block/block-io.h"
#include "block/block_int.h"
#include "qapi/error.h"
#include "qemu/cutils.h"
#include "qobject/qdict.h"
#include "backing.h"

#define KEY_SIZE 32
/* Images may name each other in a circle. */
#define CHAIN_MAX 256

/* Not vmdk, whose header may name any number of files and URLs. */
static const char *const formats[] = {
    "raw", "qcow2", "luks", "qcow", "qed", "vdi", "vhdx", "vpc", "parallels",
    NULL
};

char *cp_user_state_path(const char *name)
{
    const char *state = g_getenv("XDG_STATE_HOME");

    return state && g_path_is_absolute(state)
           ? g_build_filename(state, "qemu-cp", name, NULL)
           : g_build_filename(g_get_home_dir(), ".local", "state", "qemu-cp",
                              name, NULL);
}

/* Unlike a rename, a link leaves alone the key of a QEMU that came first. */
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

/* It starts with @owner, so that it can be checked once the file has moved. */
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

char *cp_backing_vouch(const CpBacking *backing)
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

typedef struct Chain {
    bool own;
    const char *secret_id;
    GPtrArray *paths;
    int depth;
} Chain;

static BlockDriverState *open_file(const char *path, const char *format,
                                   const char *secret_id, int flags,
                                   Error **errp)
{
    QDict *options = qdict_new();

    qdict_put_str(options, "driver", format);
    qdict_put_str(options, "file.driver", "file");
    qdict_put_str(options, "file.filename", path);
    if (secret_id) {
        qdict_put_str(options, g_str_equal(format, "luks")
                      ? "key-secret" : "encrypt.key-secret", secret_id);
    }
    return bdrv_open(NULL, NULL, options, flags | BDRV_O_NO_BACKING, errp);
}

/*
 * Without I/O, a driver needs no key, and qcow2 does not open the data file
 * that its header names.
 */
static bool read_header(const char *path, const char *format, bool *encrypted,
                        Error **errp)
{
    ERRP_GUARD();
    BlockDriverState *bs = open_file(path, format, NULL, BDRV_O_NO_IO, errp);
    g_autoptr(ImageInfoSpecific) info = NULL;

    if (!bs) {
        return false;
    }
    *encrypted = bs->encrypted;
    if (g_str_equal(format, "qcow2")) {
        GRAPH_RDLOCK_GUARD_MAINLOOP();
        info = bdrv_get_specific_info(bs, errp);
    }
    bdrv_unref(bs);
    if (info && info->u.qcow2.data->data_file) {
        error_setg(errp, "it keeps its data in another file; convert it to a "
                   "plain image");
    }
    return !*errp;
}

static BlockDriverState *open_layer(Chain *chain, const char *path,
                                    const char *format, Error **errp)
{
    bool encrypted;

    if (chain->paths) {
        g_ptr_array_add(chain->paths, g_strdup(path));
    }
    if (!g_file_test(path, G_FILE_TEST_IS_REGULAR)) {
        error_setg(errp, "'%s' is missing, or no plain file", path);
        return NULL;
    }
    if (++chain->depth > CHAIN_MAX) {
        error_setg(errp, "its chain has more than %d images", CHAIN_MAX);
        return NULL;
    }
    /* A raw copy will do for an image in any other format. */
    format = g_strv_contains(formats, format) ? format : "raw";
    if (!read_header(path, format, &encrypted, errp)) {
        return NULL;
    }
    if (encrypted && !chain->secret_id) {
        error_setg(errp, "'%s' is encrypted; give its passphrase with "
                   "key-secret=, or with --key-file in the tools", path);
        return NULL;
    }
    return open_file(path, format, encrypted ? chain->secret_id : NULL, 0,
                     errp);
}

/* Where to look for the image that the header of @path calls @name. */
static char *place_below(const Chain *chain, const char *path, const char *name)
{
    g_autofree char *dir = g_path_get_dirname(path);
    g_autofree char *file = g_path_get_basename(name);
    g_autofree char *named = g_path_is_absolute(name)
                             ? g_strdup(name)
                             : g_build_filename(dir, name, NULL);

    /* The images may have moved together. */
    return chain->own && g_file_test(named, G_FILE_TEST_EXISTS)
           ? g_steal_pointer(&named) : g_build_filename(dir, file, NULL);
}

static BlockDriverState *open_chain(Chain *chain, const char *path,
                                    const char *format, Error **errp)
{
    BlockDriverState *bs = open_layer(chain, path, format, errp);
    g_autofree char *next = NULL;
    BlockDriverState *below;

    if (!bs || !bs->backing_file[0]) {
        return bs;
    }
    next = place_below(chain, path, bs->backing_file);
    below = open_chain(chain, next, bs->backing_format, errp);
    if (!below || bdrv_set_backing_hd(bs, below, errp) < 0) {
        g_clear_pointer(&bs, bdrv_unref);
    }
    bdrv_unref(below);
    return bs;
}

BlockDriverState *cp_backing_open(const CpBacking *wanted, const char *path,
                                  const char *secret_id, GPtrArray *paths,
                                  Error **errp)
{
    Chain chain = { cp_backing_is_own(wanted), secret_id, paths };

    return open_chain(&chain, path, wanted->format, errp);
}
