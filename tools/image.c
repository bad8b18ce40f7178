/*
 * Finding backing images, and making new images
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block_int.h"
#include "cp/checkpoint/format/backing.h"
#include "crypto/init.h"
#include "crypto/secret.h"
#include "qapi/error.h"
#include "qemu/bswap.h"
#include "qemu/main-loop.h"
#include "qemu/module.h"
#include "image.h"
#include "output.h"

static const char *backing_dir;
static GBytes *backing_key;
/* digest -> BlockBackend */
static GHashTable *found;

void image_init(void)
{
    if (!found) {
        found = g_hash_table_new(g_str_hash, g_str_equal);
        qemu_init_main_loop(&error_fatal);
        qcrypto_init(&error_fatal);
        module_call_init(MODULE_INIT_QOM);
        bdrv_init();
    }
}

void image_configure(const char *dir, GBytes *key)
{
    backing_dir = dir;
    backing_key = key;
}

/* The id of a secret object that holds @key, or NULL for NULL. */
static const char *secret_of(GBytes *key)
{
    g_autofree char *id = g_strdup_printf("key-%p", key);
    g_autofree char *data = NULL;

    if (key && !object_resolve_path_component(object_get_objects_root(), id)) {
        data = g_base64_encode(g_bytes_get_data(key, NULL),
                               g_bytes_get_size(key));
        object_new_with_props(TYPE_QCRYPTO_SECRET, object_get_objects_root(),
                              id, &error_abort, "data", data, "format",
                              "base64", NULL);
    }
    return key ? g_intern_string(id) : NULL;
}

BlockBackend *image_find(const CpBacking *wanted, Error **errp)
{
    CpBackingSearch search = { .dir = backing_dir, .progress = show_progress };
    g_autoptr(GPtrArray) places = NULL;
    g_autoptr(Error) err = NULL;
    bool locked = false;
    BlockBackend *blk;

    image_init();
    blk = g_hash_table_lookup(found, wanted->digest);
    /* The digest leaves out zeros, also those at the end. */
    if (blk && blk_getlength(blk) == wanted->size) {
        return blk;
    }
    search.secret_id = secret_of(backing_key);
    blk = cp_backing_search(wanted, &search, &err);
    if (blk) {
        g_hash_table_insert(found, g_strdup(wanted->digest), blk);
        return blk;
    }
    places = cp_backing_places(wanted, backing_dir);
    FOR_EACH_POINTER(const char, path, places) {
        locked |= backing_key && image_is_encrypted(path);
    }
    error_setg(errp, "%s.  Give the folder of the original as --backing-dir%s",
               error_get_pretty(err),
               locked ? ", or its passphrase as --backing-key-file" : "");
    return NULL;
}

bool image_needs(const CpBacking *wanted, const struct stat *st, bool *hidden)
{
    g_autoptr(GPtrArray) places = cp_backing_places(wanted, backing_dir);
    g_autoptr(GPtrArray) paths = g_ptr_array_new_with_free_func(g_free);
    bool followed = false;

    image_init();
    FOR_EACH_POINTER(const char, path, places) {
        g_autoptr(BlockDriverState) bs =
            cp_backing_open(wanted, path, secret_of(backing_key), paths, NULL);

        followed |= bs != NULL;
    }
    if (wanted->path) {
        *hidden |= !followed && g_file_test(wanted->path, G_FILE_TEST_EXISTS);
        g_ptr_array_add(paths, g_strdup(wanted->path));
    }
    FOR_EACH_POINTER(const char, path, paths) {
        struct stat layer;

        if (stat(path, &layer) == 0 && layer.st_dev == st->st_dev &&
            layer.st_ino == st->st_ino) {
            return true;
        }
    }
    return false;
}

bool image_is_encrypted(const char *path)
{
    uint8_t head[40] = {};
    int fd = open(path, O_RDONLY);
    bool got = fd >= 0 && read(fd, head, sizeof(head)) == sizeof(head);

    if (fd >= 0) {
        close(fd);
    }
    if (got && !memcmp(head, "QFI\xfb", 4)) {
        /* Where crypt_method is depends on the version. */
        return ldl_be_p(head + (ldl_be_p(head + 4) == 1 ? 36 : 32));
    }
    return got && !memcmp(head, "LUKS\xba\xbe", 6);
}

BlockBackend *image_create(const char *path, const char *format, uint64_t size,
                           GBytes *key, Error **errp)
{
    ERRP_GUARD();
    g_autofree char *options = NULL;
    g_autoptr(BlockDriverState) bs = NULL;
    BlockBackend *blk;

    image_init();
    if (key) {
        options = g_strconcat("encrypt.format=luks,encrypt.key-secret=",
                              secret_of(key), NULL);
    }
    /* The caller syncs it once, when it is whole. */
    bdrv_img_create(path, format, NULL, NULL, options, size, BDRV_O_NO_FLUSH,
                    true, errp);
    if (*errp) {
        return NULL;
    }
    bs = cp_open_image_file(path, format, secret_of(key),
                            BDRV_O_RDWR | BDRV_O_NO_FLUSH, errp);
    blk = bs ? blk_new_with_bs(bs, BLK_PERM_CONSISTENT_READ | BLK_PERM_WRITE |
                               BLK_PERM_RESIZE, BLK_PERM_ALL, errp) : NULL;
    if (blk) {
        blk_set_enable_write_cache(blk, true);
    }
    return blk;
}
