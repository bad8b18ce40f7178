/*
 * Where to look for a backing image that a store names, and opening it safely
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block-io.h"
#include "block/block_int.h"
#include "qapi/error.h"
#include "qobject/qdict.h"
#include "backing.h"

/* Images may name each other in a circle. */
#define CHAIN_MAX 256

/* Not vmdk, whose header may name any number of files and URLs. */
static const char *const formats[] = {
    "raw", "qcow2", "luks", "qcow", "qed", "vdi", "vhdx", "vpc", "parallels",
    NULL
};

char *cp_backing_path_in(const CpBacking *wanted, const char *dir)
{
    /* A store may name a file in this folder and its format, nothing more. */
    g_autofree char *name = g_path_get_basename(wanted->name);

    return g_build_filename(dir, name, NULL);
}

/* Reading a raw file parses nothing, and its digest still has to be right. */
bool cp_backing_path_is_trusted(const CpBacking *wanted)
{
    return wanted->path &&
           (g_str_equal(wanted->format, "raw") || cp_backing_is_own(wanted));
}

GPtrArray *cp_backing_places(const CpBacking *wanted, const char *dir)
{
    GPtrArray *places = g_ptr_array_new_with_free_func(g_free);

    if (dir) {
        g_ptr_array_add(places, cp_backing_path_in(wanted, dir));
    }
    if (cp_backing_path_is_trusted(wanted)) {
        g_ptr_array_add(places, g_strdup(wanted->path));
    }
    return places;
}

typedef struct Chain {
    bool own;
    const char *secret_id;
    GPtrArray *paths;
    int depth;
} Chain;

BlockDriverState *cp_open_image_file(const char *path, const char *format,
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
    return bdrv_open(NULL, NULL, options, flags, errp);
}

/*
 * Without I/O, a driver needs no key, and qcow2 does not open the data file
 * that its header names.
 */
static bool read_header(const char *path, const char *format, bool *encrypted,
                        Error **errp)
{
    ERRP_GUARD();
    BlockDriverState *bs = cp_open_image_file(path, format, NULL,
                                              BDRV_O_NO_IO | BDRV_O_NO_BACKING,
                                              errp);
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
    /* For any other format, the user can supply a copy converted to raw. */
    format = g_strv_contains(formats, format) ? format : "raw";
    if (!read_header(path, format, &encrypted, errp)) {
        return NULL;
    }
    if (encrypted && !chain->secret_id) {
        error_setg(errp, "'%s' is encrypted; give its passphrase with "
                   "key-secret=, or with --key-file in the tools", path);
        return NULL;
    }
    return cp_open_image_file(path, format, encrypted ? chain->secret_id : NULL,
                              BDRV_O_NO_BACKING, errp);
}

/* Where to look for the image that the header of @path calls @name. */
static char *place_below(const Chain *chain, const char *path, const char *name)
{
    g_autofree char *dir = g_path_get_dirname(path);
    g_autofree char *file = g_path_get_basename(name);
    g_autofree char *named = g_path_is_absolute(name)
                             ? g_strdup(name)
                             : g_build_filename(dir, name, NULL);

    /* Look beside @path if the header is not trusted, or both have moved. */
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

static bool is_untouched(const CpBacking *wanted, BlockDriverState *bs)
{
    g_autofree char *stamp = cp_stamp_image(bs);

    /* Anyone who can stat an image can put its stamp into a store. */
    return g_str_equal(stamp, wanted->stamp) && cp_backing_is_own(wanted);
}

static BlockBackend *try_file(const CpBacking *wanted, const char *path,
                              const CpBackingSearch *search, Error **errp)
{
    ERRP_GUARD();
    g_autoptr(BlockDriverState) bs =
        cp_backing_open(wanted, path, search->secret_id, NULL, errp);
    g_autoptr(BlockBackend) blk = NULL;
    g_autofree char *digest = NULL;

    if (!bs) {
        return NULL;
    }
    blk = blk_new_with_bs(bs, BLK_PERM_CONSISTENT_READ,
                          BLK_PERM_CONSISTENT_READ | BLK_PERM_WRITE_UNCHANGED,
                          errp);
    if (blk && blk_getlength(blk) == wanted->size) {
        if (search->trust_stamp && is_untouched(wanted, bs)) {
            return g_steal_pointer(&blk);
        }
        digest = cp_digest_image(blk, wanted, search->progress, errp);
    }
    if (!*errp && g_strcmp0(digest, wanted->digest)) {
        error_setg(errp, "%s", !g_strcmp0(bs->drv->format_name, wanted->format)
                   ? "it has changed since the checkpoint"
                   : "it has changed, or else must be converted to raw");
    }
    return *errp ? NULL : g_steal_pointer(&blk);
}

BlockBackend *cp_backing_search(const CpBacking *wanted,
                                const CpBackingSearch *search, Error **errp)
{
    g_autoptr(GPtrArray) places = cp_backing_places(wanted, search->dir);
    g_autoptr(GString) trouble = g_string_new(NULL);

    FOR_EACH_POINTER(const char, path, places) {
        g_autoptr(Error) err = NULL;
        BlockBackend *blk;

        if (!g_file_test(path, G_FILE_TEST_EXISTS)) {
            g_string_append_printf(trouble, "; there is no '%s'", path);
            continue;
        }
        blk = try_file(wanted, path, search, &err);
        if (blk) {
            return blk;
        }
        g_string_append_printf(trouble, "; '%s' will not do: %s", path,
                               error_get_pretty(err));
    }
    if (wanted->path && !cp_backing_path_is_trusted(wanted)) {
        g_string_append_printf(trouble, "; the store is not known to be yours, "
                               "so '%s' is not opened on its word",
                               wanted->path);
    }
    error_setg(errp, "Image '%s' is needed%s", wanted->name, trouble->str);
    return NULL;
}
