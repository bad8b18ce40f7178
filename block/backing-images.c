/*
 * The backing images that this QEMU has had open, and finding one for a load
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block_int.h"
#include "cp/checkpoint/format/backing.h"
#include "qapi/error.h"
#include "qobject/qdict.h"
#include "disks.h"

/* An image that this process has had open */
typedef struct Known {
    char *path;
    char *digest; /* or NULL */
    char *proof; /* or NULL */
    const char *format;
    char *secret_id; /* or NULL */
} Known;

/* stamp -> Known */
static GHashTable *known_images;

static void learn_digest(const char *stamp, const char *digest)
{
    Known *known = g_hash_table_lookup(known_images, stamp);

    g_free(known->digest);
    known->digest = g_strdup(digest);
}

CpBacking *cp_backing_describe(BlockDriverState *bs)
{
    g_autofree char *name = NULL;
    BlockDriverState *file = bs;
    Known *known;
    CpBacking *backing;
    bool is_new;

    if (!bs) {
        return NULL;
    }
    GRAPH_RDLOCK_GUARD_MAINLOOP();
    bdrv_refresh_filename(bs);
    while (bdrv_primary_bs(file)) {
        file = bdrv_primary_bs(file);
    }
    name = g_path_get_basename(file->filename);

    backing = g_new0(CpBacking, 1);
    backing->name = g_utf8_make_valid(name, -1);
    backing->format = g_strdup(bdrv_get_format_name(bs) ?: "");
    backing->size = bs->total_sectors * BDRV_SECTOR_SIZE;
    backing->stamp = cp_stamp_image(bs);

    known_images = known_images ?: g_hash_table_new(g_str_hash, g_str_equal);
    known = g_hash_table_lookup(known_images, backing->stamp);
    is_new = !known;
    if (is_new) {
        known = g_new0(Known, 1);
        known->path = g_canonicalize_filename(file->filename, NULL);
        known->format = bs->drv && bs->drv->is_format ? bs->drv->format_name
                                                      : "raw";
        known->secret_id =
            g_strdup(qdict_get_try_str(bs->options, "key-secret") ?:
                     qdict_get_try_str(bs->options, "encrypt.key-secret"));
        g_hash_table_insert(known_images, g_strdup(backing->stamp), known);
    }
    /* Record the path only for a file: a URL may have a password in it. */
    if (!g_strcmp0(bdrv_get_format_name(file), "file") &&
        g_utf8_validate(known->path, -1, NULL)) {
        backing->path = g_strdup(known->path);
    }
    if (is_new) {
        known->proof = cp_backing_sign(backing);
    }
    backing->proof = g_strdup(known->proof);
    backing->digest = g_strdup(known->digest);
    return backing;
}

bool coroutine_mixed_fn cp_backing_digest(CpBacking *backing,
                                          BlockBackend *reader, Error **errp)
{
    backing->digest = cp_digest_image(reader, backing, NULL, errp);
    if (backing->digest) {
        learn_digest(backing->stamp, backing->digest);
    }
    return backing->digest;
}

typedef struct Search {
    const CpBacking *wanted;
    bool dry_run; /* compute no digest, but note in @unread the first needed */
    BlockDriverState *unread;
    bool saw_same_name;
    Error *err; /* the first image that could not be opened or read */
} Search;

static bool matches(Search *search, BlockDriverState *bs, bool may_read)
{
    g_autoptr(CpBacking) found = cp_backing_describe(bs);
    Error *err = NULL;

    search->saw_same_name |= g_str_equal(found->name, search->wanted->name);
    if (found->size != search->wanted->size) {
        return false;
    }
    /* Anyone who can stat an image can put its stamp into a store. */
    if (!found->digest && g_str_equal(found->stamp, search->wanted->stamp) &&
        cp_backing_is_own(search->wanted)) {
        learn_digest(found->stamp, search->wanted->digest);
        return true;
    }
    if (!found->digest && may_read && search->dry_run) {
        if (!search->unread) {
            bdrv_ref(bs);
            search->unread = bs;
        }
    } else if (!found->digest && may_read) {
        g_autoptr(BlockBackend) reader = cp_disk_reader(bs, &err);

        if (reader) {
            cp_backing_digest(found, reader, &err);
        }
        error_propagate(&search->err, err);
    }
    return !g_strcmp0(found->digest, search->wanted->digest);
}

/* Return @bs if it matches, or else close it.  If NULL, @err may say why. */
static BlockDriverState *try_image(Search *search, BlockDriverState *bs,
                                   Error *err)
{
    error_propagate(&search->err, err);
    if (bs && !matches(search, bs, true)) {
        g_clear_pointer(&bs, bdrv_unref);
    }
    return bs;
}

static BlockDriverState *search_folder(Search *search, const CpLoad *load)
{
    g_autofree char *path = cp_backing_path_in(search->wanted,
                                               load->opts->backing_dir);
    Error *err = NULL;
    BlockDriverState *bs = g_file_test(path, G_FILE_TEST_IS_REGULAR)
        ? cp_backing_open(search->wanted, path, load->secret_id, NULL, &err)
        : NULL;

    return try_image(search, bs, err);
}

/* A snapshot, a block job, a new CD or a load may have closed the image. */
static BlockDriverState *search_known(Search *search)
{
    /* A copy, because trying a file may add to the table. */
    g_autoptr(GList) all = known_images ? g_hash_table_get_values(known_images)
                                        : NULL;
    BlockDriverState *bs = NULL;

    for (GList *l = all; l && !bs; l = l->next) {
        Known *known = l->data;

        if (!g_strcmp0(known->digest, search->wanted->digest) &&
            g_file_test(known->path, G_FILE_TEST_IS_REGULAR)) {
            Error *err = NULL;

            bs = cp_open_image_file(known->path, known->format,
                                    known->secret_id, 0, &err);
            bs = try_image(search, bs, err);
        }
    }
    return bs;
}

static BlockDriverState *search_chain(Search *search, const CpDisk *disk)
{
    g_autoptr(GPtrArray) chain = g_ptr_array_new();

    /* Bottom first, since an empty overlay reads the same as what it is on. */
    bdrv_graph_rdlock_main_loop();
    for (BlockDriverState *bs = disk->backing; bs;
         bs = bdrv_backing_chain_next(bs)) {
        g_ptr_array_insert(chain, 0, bs);
        if (!disk->layers->len) {
            break; /* a read-only medium counts only as a whole */
        }
    }
    bdrv_graph_rdunlock_main_loop();

    for (int may_read = 0; may_read <= 1; may_read++) {
        FOR_EACH_POINTER(BlockDriverState, bs, chain) {
            if (matches(search, bs, may_read)) {
                bdrv_ref(bs);
                return bs;
            }
        }
    }
    return NULL;
}

static BlockDriverState *search_all(Search *search, const CpDisk *disk,
                                    const CpLoad *load)
{
    BlockDriverState *bs = load->opts->backing_dir ? search_folder(search, load)
                                                   : NULL;

    bs = bs ?: search_chain(search, disk);
    return bs ?: search_known(search);
}

BlockDriverState *cp_backing_find_unread(const CpBacking *wanted,
                                         const CpDisk *disk, const CpLoad *load)
{
    Search search = { .wanted = wanted, .dry_run = true };

    bdrv_unref(search_all(&search, disk, load));
    error_free(search.err);
    return search.unread;
}

BlockDriverState *cp_backing_find(const CpBacking *wanted, const CpDisk *disk,
                                  const CpLoad *load, Error **errp)
{
    Search search = { .wanted = wanted };
    const char *dir = load->opts->backing_dir;
    BlockDriverState *bs = search_all(&search, disk, load);

    if (bs) {
        error_free(search.err);
    } else if (search.err) {
        error_propagate_prepend(errp, search.err, "drive '%s': ", disk->name);
    } else if (search.saw_same_name) {
        error_setg(errp, "image '%s' of drive '%s' has changed since the "
                   "checkpoint; put the original back, or give its folder as "
                   "backing-dir", wanted->name, disk->name);
    } else {
        error_setg(errp, "drive '%s' needs image '%s'%s; give its folder as "
                   "backing-dir, or %s", disk->name, wanted->name,
                   dir ? ", which is not in backing-dir" : "",
                   disk->layers->len ? "start on it with -snapshot"
                                     : "put it in the drive");
    }
    return bs;
}
