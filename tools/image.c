/*
 * Finding backing images, and making new images
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block_int.h"
#include "checkpoint/digest.h"
#include "checkpoint/loop.h"
#include "crypto/init.h"
#include "qapi/error.h"
#include "qemu/main-loop.h"
#include "qemu/module.h"
#include "qobject/qdict.h"
#include "system/block-backend.h"
#include "image.h"
#include "output.h"

/* Images may name each other in a circle. */
#define CHAIN_MAX 256

/* Not vmdk, whose header may name any number of files and URLs. */
static const char *const formats[] = {
    "raw", "qcow2", "qcow", "qed", "vdi", "vhdx", "vpc", "parallels", NULL
};

/* digest -> BlockBackend */
static GHashTable *found;

static void start_block_layer(void)
{
    if (!found) {
        found = g_hash_table_new(g_str_hash, g_str_equal);
        qemu_init_main_loop(&error_fatal);
        qcrypto_init(&error_fatal);
        module_call_init(MODULE_INIT_QOM);
        bdrv_init();
    }
}

static BlockDriverState *open_file(const char *path, const char *format,
                                   int flags, Error **errp)
{
    QDict *options = qdict_new();

    qdict_put_str(options, "driver", format);
    qdict_put_str(options, "file.driver", "file");
    qdict_put_str(options, "file.filename", path);
    return bdrv_open(NULL, NULL, options, flags | BDRV_O_NO_BACKING, errp);
}

/* qcow2 opens the data file that its header names, unless told to do no I/O. */
static bool check_no_data_file(const char *path, Error **errp)
{
    BlockDriverState *bs = open_file(path, "qcow2", BDRV_O_NO_IO, errp);
    g_autoptr(ImageInfoSpecific) info = NULL;

    if (bs) {
        GRAPH_RDLOCK_GUARD_MAINLOOP();
        info = bdrv_get_specific_info(bs, errp);
    }
    bdrv_unref(bs);
    if (info && info->u.qcow2.data->data_file) {
        error_setg(errp, "it keeps its data in another file; convert it to a "
                   "plain image");
        return false;
    }
    return info;
}

/* Adds to @paths all that it comes to, also if it then fails. */
static BlockDriverState *open_chain(const char *path, const char *format,
                                    GPtrArray *paths, Error **errp)
{
    g_autofree char *dir = g_path_get_dirname(path);
    g_autofree char *next = NULL;
    BlockDriverState *bs, *below;

    g_ptr_array_add(paths, g_strdup(path));
    if (!g_file_test(path, G_FILE_TEST_IS_REGULAR)) {
        error_setg(errp, "'%s' is missing, or no plain file", path);
        return NULL;
    }
    if (paths->len > CHAIN_MAX) {
        error_setg(errp, "its chain has more than %d images", CHAIN_MAX);
        return NULL;
    }
    /* A raw copy will do for an image in any other format. */
    format = g_strv_contains(formats, format) ? format : "raw";
    if (g_str_equal(format, "qcow2") && !check_no_data_file(path, errp)) {
        return NULL;
    }
    bs = open_file(path, format, 0, errp);
    if (!bs || !bs->backing_file[0]) {
        return bs;
    }

    next = g_path_is_absolute(bs->backing_file)
           ? g_strdup(bs->backing_file)
           : g_build_filename(dir, bs->backing_file, NULL);
    if (!g_file_test(next, G_FILE_TEST_EXISTS)) {
        /* The images may have moved together. */
        g_autofree char *name = g_path_get_basename(next);

        g_free(next);
        next = g_build_filename(dir, name, NULL);
    }
    below = open_chain(next, bs->backing_format, paths, errp);
    if (!below || bdrv_set_backing_hd(bs, below, errp) < 0) {
        g_clear_pointer(&bs, bdrv_unref);
    }
    bdrv_unref(below);
    return bs;
}

typedef struct DigestCall {
    BlockBackend *blk;
    const CpBacking *wanted;
    Error **errp;
    char *digest;
} DigestCall;

static void coroutine_fn digest_entry(void *opaque)
{
    DigestCall *call = opaque;

    call->digest = cp_co_digest(call->blk, call->wanted, show_progress,
                                call->errp);
}

static BlockBackend *try_file(const CpBacking *wanted, const char *path,
                              Error **errp)
{
    ERRP_GUARD();
    g_autoptr(GPtrArray) paths = g_ptr_array_new_with_free_func(g_free);
    BlockDriverState *bs = open_chain(path, wanted->format, paths, errp);
    DigestCall call = { .wanted = wanted, .errp = errp };

    if (!bs) {
        return NULL;
    }
    call.blk = blk_new_with_bs(bs, BLK_PERM_CONSISTENT_READ,
                               BLK_PERM_CONSISTENT_READ |
                               BLK_PERM_WRITE_UNCHANGED, errp);
    bdrv_unref(bs);
    if (call.blk && blk_getlength(call.blk) == wanted->size) {
        cp_loop_run_co(digest_entry, &call);
    }
    if (!*errp && g_strcmp0(call.digest, wanted->digest)) {
        error_setg(errp, "%s", g_strv_contains(formats, wanted->format)
                   ? "it has changed since the checkpoint"
                   : "it has changed, or else must be converted to raw");
    }
    g_free(call.digest);
    if (*errp) {
        g_clear_pointer(&call.blk, blk_unref);
    }
    return call.blk;
}

static GPtrArray *list_places(const CpBacking *wanted, const char *dir)
{
    GPtrArray *places = g_ptr_array_new_with_free_func(g_free);
    g_autofree char *name = g_path_get_basename(wanted->name);

    if (dir) {
        g_ptr_array_add(places, g_build_filename(dir, name, NULL));
    }
    if (wanted->path) {
        g_ptr_array_add(places, g_strdup(wanted->path));
    }
    return places;
}

BlockBackend *image_find(const CpBacking *wanted, const char *dir, Error **errp)
{
    g_autoptr(GPtrArray) places = list_places(wanted, dir);
    g_autoptr(GString) trouble = g_string_new(NULL);
    BlockBackend *blk;

    start_block_layer();
    blk = g_hash_table_lookup(found, wanted->digest);
    /* The digest leaves out zeros, also those at the end. */
    if (blk && blk_getlength(blk) == wanted->size) {
        return blk;
    }
    for (unsigned i = 0; i < places->len; i++) {
        const char *path = places->pdata[i];
        g_autoptr(Error) err = NULL;

        if (!g_file_test(path, G_FILE_TEST_EXISTS)) {
            g_string_append_printf(trouble, "; there is no '%s'", path);
            continue;
        }
        blk = try_file(wanted, path, &err);
        if (blk) {
            g_hash_table_insert(found, g_strdup(wanted->digest), blk);
            return blk;
        }
        g_string_append_printf(trouble, "; '%s' will not do: %s", path,
                               error_get_pretty(err));
    }
    error_setg(errp, "Image '%s' is needed%s.  Give the folder of the original "
               "as --backing-dir", wanted->name, trouble->str);
    return NULL;
}

bool image_needs(const CpBacking *wanted, const char *dir,
                 const struct stat *st)
{
    g_autoptr(GPtrArray) places = list_places(wanted, dir);
    g_autoptr(GPtrArray) paths = g_ptr_array_new_with_free_func(g_free);

    start_block_layer();
    for (unsigned i = 0; i < places->len; i++) {
        bdrv_unref(open_chain(places->pdata[i], wanted->format, paths, NULL));
    }
    for (unsigned i = 0; i < paths->len; i++) {
        struct stat layer;

        if (stat(paths->pdata[i], &layer) == 0 && layer.st_dev == st->st_dev &&
            layer.st_ino == st->st_ino) {
            return true;
        }
    }
    return false;
}

BlockBackend *image_create(const char *path, uint64_t size, Error **errp)
{
    ERRP_GUARD();
    BlockDriverState *bs;
    BlockBackend *blk;

    start_block_layer();
    /* The caller syncs it once, when it is whole. */
    bdrv_img_create(path, "qcow2", NULL, NULL, NULL, size, BDRV_O_NO_FLUSH,
                    true, errp);
    bs = *errp ? NULL
               : open_file(path, "qcow2", BDRV_O_RDWR | BDRV_O_NO_FLUSH, errp);
    blk = bs ? blk_new_with_bs(bs, BLK_PERM_WRITE, BLK_PERM_ALL, errp) : NULL;
    bdrv_unref(bs);
    if (blk) {
        blk_set_enable_write_cache(blk, true);
    }
    return blk;
}
