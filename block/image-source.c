/*
 * The disk that the options of the block driver "checkpoint" name
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block_int.h"
#include "block/qdict.h"
#include "crypto/secret_common.h"
#include "qapi/error.h"
#include "qemu/option.h"
#include "qobject/qdict.h"
#include "image-source.h"

/* BlockdevOptionsCheckpoint describes them. */
static QemuOptsList runtime_opts = {
    .name = "checkpoint",
    .head = QTAILQ_HEAD_INITIALIZER(runtime_opts.head),
    .desc = {
        { .name = "store", .type = QEMU_OPT_STRING },
        { .name = "checkpoint", .type = QEMU_OPT_STRING },
        { .name = "uid", .type = QEMU_OPT_NUMBER },
        { .name = "member", .type = QEMU_OPT_STRING },
        { .name = "drive", .type = QEMU_OPT_STRING },
        { .name = "backing-dir", .type = QEMU_OPT_STRING },
        { .name = "key-secret", .type = QEMU_OPT_STRING },
        { .name = "backing-key-secret", .type = QEMU_OPT_STRING },
        { /* end of list */ }
    },
};

/* Is @bs being opened under an image whose header names a backing file? */
static bool is_under_overlay(BlockDriverState *bs)
{
    for (bs = bs->inherits_from; bs; bs = bs->inherits_from) {
        if (bs->backing_file[0]) {
            return true;
        }
    }
    return false;
}

static bool check_options(BlockDriverState *bs, QemuOpts *opts, QDict *others,
                          Error **errp)
{
    int64_t id;

    if (!*(qemu_opt_get(opts, "store") ?: "")) {
        error_setg(errp, "Parameter 'store' is missing%s",
                   is_under_overlay(bs)
                   ? "; if a loaded VM left this overlay, make an image of it "
                     "with qemu-cp export --overlay" : "");
        return false;
    }
    if (is_under_overlay(bs) &&
        !cp_parse_id(qemu_opt_get(opts, "checkpoint") ?: "", &id)) {
        error_setg(errp, "Under an overlay, 'checkpoint' must be an id: a "
                   "label or the newest may come to mean another disk");
        return false;
    }
    /* The block layer would take these, and attach what they name. */
    for (const QDictEntry *e = qdict_first(others); e;
         e = qdict_next(others, e)) {
        if (g_str_equal(e->key, "backing") ||
            g_str_has_prefix(e->key, "backing.")) {
            error_setg(errp, "A checkpoint names its own backing image; give "
                       "its folder as backing-dir, in place of '%s'", e->key);
            return false;
        }
    }
    return true;
}

static CpStore *open_store(QemuOpts *opts, Error **errp)
{
    const char *secret_id = qemu_opt_get(opts, "key-secret");
    g_autoptr(GBytes) secret = NULL;
    uint8_t *data;
    size_t size;

    if (secret_id) {
        if (qcrypto_secret_lookup(secret_id, &data, &size, errp) < 0) {
            return NULL;
        }
        secret = g_bytes_new_take(data, size);
    }
    return cp_store_open(qemu_opt_get(opts, "store"), secret, errp);
}

static CpManifest *find_checkpoint(CpStore *store, QemuOpts *opts, Error **errp)
{
    const char *name = qemu_opt_get(opts, "checkpoint");
    g_autoptr(CpManifest) whole = name ? cp_find_named(store, name, errp)
                                       : cp_store_find(store, NULL, errp);

    if (!whole) {
        return NULL;
    }
    if (qemu_opt_get_number(opts, "uid", whole->uid) != whole->uid) {
        error_setg(errp, "Checkpoint %" PRId64 " of '%s' has another uid; this "
                   "is not the store that is meant", whole->id,
                   cp_store_path(store));
        return NULL;
    }
    return cp_member_view(whole, qemu_opt_get(opts, "member"), errp);
}

static BlockBackend *find_backing(const CpBacking *wanted, QemuOpts *opts,
                                  Error **errp)
{
    CpBackingSearch search = {
        .dir = qemu_opt_get(opts, "backing-dir"),
        .secret_id = qemu_opt_get(opts, "backing-key-secret") ?:
                     qemu_opt_get(opts, "key-secret"),
        .trust_stamp = true,
    };
    g_autoptr(Error) err = NULL;
    BlockBackend *blk = cp_backing_search(wanted, &search, &err);

    if (!blk) {
        error_setg(errp, "%s.  Give the folder of the original as "
                   "backing-dir%s", error_get_pretty(err), search.secret_id
                   ? ", or its passphrase as backing-key-secret" : "");
    }
    return blk;
}

/* What is no file, such as a URL, stays as it is. */
static void put_path(QDict *dict, const char *key, const char *path)
{
    g_autofree char *absolute = realpath(path, NULL);

    qdict_put_str(dict, key, absolute ?: path);
}

static QDict *lasting_name(const CpImageSource *source, const CpDrive *drive,
                           QemuOpts *opts)
{
    g_autofree char *id = g_strdup_printf("%" PRId64, source->manifest->id);
    const char *dir = qemu_opt_get(opts, "backing-dir");
    QDict *name = qemu_opts_to_qdict(opts, NULL);

    put_path(name, "store", cp_store_path(source->store));
    qdict_put_str(name, "checkpoint", id);
    qdict_put_int(name, "uid", source->manifest->uid);
    qdict_put_str(name, "drive", drive->name);
    if (dir) {
        put_path(name, "backing-dir", dir);
    }
    return name;
}

static bool open_drive(CpImageSource *source, QemuOpts *opts, int flags,
                       Error **errp)
{
    ERRP_GUARD();
    const CpManifest *manifest = source->manifest;
    g_autoptr(CpMachine) machine = cp_machine_read(source->store, manifest,
                                                   errp);
    const CpBacking *backing;
    const CpDrive *drive;

    if (!machine) {
        error_prepend(errp, "Checkpoint %" PRId64 ": ", manifest->id);
        return false;
    }
    drive = cp_find_drive(manifest, machine, qemu_opt_get(opts, "drive"), errp);
    if (!drive) {
        return false;
    }
    if (!cp_drive_fits(manifest, drive)) {
        error_setg(errp, "Checkpoint %" PRId64 ": its description of drive "
                   "'%s' does not fit its disk", manifest->id, drive->name);
        return false;
    }
    source->root = cp_drive_contents(manifest, drive);
    source->name = lasting_name(source, drive, opts);

    backing = cp_drive_backing(manifest, drive);
    if (backing && !(flags & BDRV_O_NO_IO)) {
        source->backing = find_backing(backing, opts, errp);
    }
    return !*errp;
}

bool cp_image_source_open(CpImageSource *source, BlockDriverState *bs,
                          QDict *options, Error **errp)
{
    g_autoptr(QemuOpts) opts = qemu_opts_create(&runtime_opts, NULL, 0,
                                                &error_abort);

    if (!qemu_opts_absorb_qdict(opts, options, errp) ||
        !check_options(bs, opts, options, errp)) {
        return false;
    }
    source->store = open_store(opts, errp);
    if (source->store) {
        source->manifest = find_checkpoint(source->store, opts, errp);
    }
    return source->manifest && open_drive(source, opts, bs->open_flags, errp);
}

void cp_image_source_clear(CpImageSource *source)
{
    qobject_unref(source->name);
    blk_unref(source->backing);
    cp_manifest_unref(source->manifest);
    cp_store_unref(source->store);
}
