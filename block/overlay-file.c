/*
 * The files of overlays; also part of the tools
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sodium.h>
#include "block/aio-wait.h"
#include "block/qcow2.h"
#include "qapi/error.h"
#include "qemu/cutils.h"
#include "qobject/qdict.h"
#include "qobject/qjson.h"
#include "overlay-file.h"
#include "sealed.h"

#define KEY_PURPOSE "qemu-cp overlays"
QEMU_BUILD_BUG_ON(sizeof(KEY_PURPOSE) - 1 != crypto_pwhash_SALTBYTES);

void cp_overlay_origin_free(CpOverlayOrigin *origin)
{
    g_free(origin->member);
    g_free(origin->drive);
    g_free(origin);
}

/* This names no store, so programs that are not told one refuse the overlay. */
static char *origin_to_text(const CpOverlayOrigin *origin)
{
    g_autoptr(QDict) dict = qdict_new();
    g_autoptr(GString) json = NULL;

    qdict_put_str(dict, "driver", "checkpoint");
    qdict_put_int(dict, "checkpoint", origin->id);
    qdict_put_int(dict, "uid", origin->uid);
    qdict_put_str(dict, "drive", origin->drive);
    if (origin->member) {
        qdict_put_str(dict, "member", origin->member);
    }
    json = qobject_to_json(QOBJECT(dict));
    return g_strconcat("json:", json->str, NULL);
}

static CpOverlayOrigin *origin_from_text(const char *text)
{
    const char *json;
    QObject *obj = strstart(text, "json:", &json)
                   ? qobject_from_json(json, NULL) : NULL;
    QDict *dict = qobject_to(QDict, obj);
    CpOverlayOrigin *origin = NULL;

    if (dict && !g_strcmp0(qdict_get_try_str(dict, "driver"), "checkpoint") &&
        qdict_get_try_str(dict, "drive")) {
        origin = g_new0(CpOverlayOrigin, 1);
        origin->id = qdict_get_try_int(dict, "checkpoint", CP_NO_ID);
        origin->uid = qdict_get_try_int(dict, "uid", 0);
        origin->member = g_strdup(qdict_get_try_str(dict, "member"));
        origin->drive = g_strdup(qdict_get_str(dict, "drive"));
    }
    qobject_unref(obj);
    return origin;
}

/* Streaming rewrites the header, and leaves only the file's name to go by. */
static CpOverlayOrigin *origin_from_name(const char *path)
{
    g_autofree char *name = g_path_get_basename(path);
    CpOverlayOrigin *origin = NULL;
    const char *end;
    int64_t id;

    if (qemu_strtoi64(name, &end, 10, &id) == 0 &&
        g_pattern_match_simple("-??????.qcow2", end)) {
        origin = g_new0(CpOverlayOrigin, 1);
        origin->id = id;
    }
    return origin;
}

GBytes *cp_overlay_key(CpStore *store, GBytes *secret, Error **errp)
{
    uint8_t key[CP_SEALED_KEY_SIZE];

    if (cp_store_derive_key(store, KEY_PURPOSE, key)) {
        return g_bytes_new(key, sizeof(key));
    }
    if (!secret) {
        error_setg(errp, "the overlay is encrypted; give its passphrase with "
                   "--key-file");
        return NULL;
    }
    /* A plain store has no salt to offer, but a sealed file adds its own. */
    if (sodium_init() < 0 ||
        crypto_pwhash(key, sizeof(key), g_bytes_get_data(secret, NULL) ?: "",
                      g_bytes_get_size(secret), (const uint8_t *)KEY_PURPOSE,
                      crypto_pwhash_argon2id_OPSLIMIT_INTERACTIVE,
                      crypto_pwhash_argon2id_MEMLIMIT_INTERACTIVE,
                      crypto_pwhash_ALG_ARGON2ID13) < 0) {
        error_setg(errp, "there is no memory to derive the overlay's key");
        return NULL;
    }
    return g_bytes_new(key, sizeof(key));
}

static BlockDriverState *open_file(const char *path, int flags, bool shared,
                                   Error **errp)
{
    QDict *options = qdict_new();

    qdict_put_str(options, "driver", "file");
    qdict_put_str(options, "filename", path);
    qdict_put_bool(options, BDRV_OPT_FORCE_SHARE, shared);
    return bdrv_open(NULL, NULL, options, flags, errp);
}

static BlockDriverState *open_qcow2(BlockDriverState *file, int flags,
                                    bool shared, Error **errp)
{
    QDict *options = qdict_new();

    qdict_put_str(options, "driver", "qcow2");
    qdict_put_str(options, "file", bdrv_get_node_name(file));
    qdict_put_null(options, "backing");
    if (shared) {
        qdict_put_bool(options, BDRV_OPT_FORCE_SHARE, true);
    }
    return bdrv_open(NULL, NULL, options, flags, errp);
}

typedef struct Format {
    BlockdevCreateOptions options;
    Error **errp;
    bool done;
} Format;

static void coroutine_fn format_entry(void *opaque)
{
    Format *format = opaque;

    bdrv_qcow2.bdrv_co_create(&format->options, format->errp);
    format->done = true;
    aio_wait_kick();
}

static bool format(BlockDriverState *file, int64_t size,
                   const CpOverlayOrigin *origin, Error **errp)
{
    ERRP_GUARD();
    g_autofree char *backing = origin ? origin_to_text(origin) : NULL;
    BlockdevRef ref = { .type = QTYPE_QSTRING, .u.reference = file->node_name };
    Format call = {
        .options.driver = BLOCKDEV_DRIVER_QCOW2,
        .options.u.qcow2 = {
            .file = &ref,
            .size = size,
            .backing_file = backing,
            /* With subclusters, small writes need not copy from below. */
            .has_extended_l2 = true,
            .extended_l2 = true,
        },
        .errp = errp,
    };

    qemu_coroutine_enter(qemu_coroutine_create(format_entry, &call));
    AIO_WAIT_WHILE(NULL, !call.done);
    return !*errp;
}

BlockDriverState *cp_overlay_file_create(const char *path,
                                         BlockDriverState *image, GBytes *key,
                                         const CpOverlayOrigin *origin,
                                         int flags, Error **errp)
{
    int64_t size = image->total_sectors * BDRV_SECTOR_SIZE;
    g_autoptr(BlockDriverState) file =
        open_file(path, BDRV_O_RDWR | BDRV_O_RESIZE | BDRV_O_UNMAP |
                  (origin ? 0 : BDRV_O_NO_FLUSH), false, errp);
    g_autoptr(BlockDriverState) sealed = NULL;
    BlockDriverState *inner = file, *bs;
    int file_flags;

    if (!file) {
        return NULL;
    }
    /* Do not sync an empty overlay: that would double the time of a load. */
    file_flags = file->open_flags;
    file->open_flags |= BDRV_O_NO_FLUSH;
    if (key) {
        inner = sealed = cp_sealed_open(file, g_bytes_get_data(key, NULL), true,
                                        errp);
    }
    if (!inner || !format(inner, size, origin, errp)) {
        return NULL;
    }
    bs = open_qcow2(inner, BDRV_O_RDWR | flags, false, errp);
    if (!bs) {
        return NULL;
    }
    file->open_flags = file_flags;
    if (bdrv_set_backing_hd(bs, image, errp) < 0) {
        g_clear_pointer(&bs, bdrv_unref);
    }
    return bs;
}

static bool read_start(BlockDriverState *file, void *buf, size_t size)
{
    g_autoptr(BlockBackend) blk = blk_new_with_bs(file, 0, BLK_PERM_ALL,
                                                  &error_abort);

    return blk_pread(blk, 0, size, buf, 0) == 0;
}

static bool is_sealed(BlockDriverState *file)
{
    char start[CP_SEALED_MAGIC_SIZE];

    return read_start(file, start, sizeof(start)) &&
           cp_sealed_has_magic(start, sizeof(start));
}

/* qcow2 would open a data file at once, and the overlay may be a stranger's. */
static bool names_data_file(BlockDriverState *file)
{
    QCowHeader header;

    return read_start(file, &header, sizeof(header)) &&
           (be64_to_cpu(header.incompatible_features) &
            QCOW2_INCOMPAT_DATA_FILE);
}

BlockDriverState *cp_overlay_file_open(const char *path, CpStore *store,
                                       GBytes *secret, bool shared,
                                       CpOverlayOrigin **origin, Error **errp)
{
    g_autoptr(BlockDriverState) file = open_file(path, 0, shared, errp);
    g_autoptr(BlockDriverState) sealed = NULL;
    g_autoptr(BlockDriverState) bs = NULL;
    BlockDriverState *inner = file;

    *origin = NULL;
    if (file && is_sealed(file)) {
        g_autoptr(GBytes) key = cp_overlay_key(store, secret, errp);

        inner = sealed = key ? cp_sealed_open(file, g_bytes_get_data(key, NULL),
                                              false, errp) : NULL;
    }
    if (!inner) {
        return NULL;
    }
    if (!names_data_file(inner)) {
        bs = open_qcow2(inner, 0, shared, errp);
        if (!bs) {
            return NULL;
        }
        *origin = origin_from_text(bs->backing_file) ?: origin_from_name(path);
    }
    if (!*origin) {
        error_setg(errp, "'%s' is not the overlay of a checkpoint", path);
        return NULL;
    }
    return g_steal_pointer(&bs);
}

static int by_name(const void *a, const void *b)
{
    return strverscmp(*(char *const *)a, *(char *const *)b);
}

static GPtrArray *files_ending(const char *folder, const char *suffix)
{
    GPtrArray *paths = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(GDir) dir = g_dir_open(folder, 0, NULL);
    const char *name;

    while (dir && (name = g_dir_read_name(dir))) {
        if (g_str_has_suffix(name, suffix)) {
            g_ptr_array_add(paths, g_build_filename(folder, name, NULL));
        }
    }
    g_ptr_array_sort(paths, by_name);
    return paths;
}

GPtrArray *cp_overlay_files(const char *folder)
{
    return files_ending(folder, ".qcow2");
}

void cp_overlay_files_tidy(const char *folder)
{
    g_autoptr(GPtrArray) paths = files_ending(folder,
                                              ".qcow2" CP_OVERLAY_UNUSED);

    FOR_EACH_POINTER(const char, path, paths) {
        int fd = qemu_open(path, O_RDONLY | O_NONBLOCK, NULL);

        /* QEMU locks some bytes of each image that it has open. */
        if (fd >= 0 && qemu_lock_fd_test(fd, 0, 0, true) == 0) {
            unlink(path);
        }
        if (fd >= 0) {
            qemu_close(fd);
        }
    }
}
