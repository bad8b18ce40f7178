/*
 * The passphrase that protects the guest's data at rest
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block_int.h"
#include "crypto/secret_common.h"
#include "qapi/error.h"
#include "qobject/qdict.h"
#include "system/block-backend.h"
#include "internal.h"

typedef struct Drives {
    bool encrypted;
    bool differ; /* in their passphrases */
    GBytes *secret; /* NULL if its object has been deleted */
    char *secret_id;
} Drives;

/* This outlasts a load that takes the drives off their encrypted images. */
static Drives drives;
/* Of the store last used, if that is encrypted. */
static GBytes *store_secret;

static GBytes *look_up(const char *id, Error **errp)
{
    uint8_t *data;
    size_t size;

    return qcrypto_secret_lookup(id, &data, &size, errp) < 0
           ? NULL : g_bytes_new_take(data, size);
}

static void GRAPH_RDLOCK note_node(BlockDriverState *bs)
{
    BdrvChild *child;

    if (bs->encrypted) {
        const char *id = qdict_get_try_str(bs->options, "key-secret") ?:
                         qdict_get_try_str(bs->options, "encrypt.key-secret");
        g_autoptr(GBytes) secret = id ? look_up(id, NULL) : NULL;

        drives.encrypted = true;
        if (secret && drives.secret) {
            drives.differ |= !g_bytes_equal(secret, drives.secret);
        } else if (secret) {
            drives.secret = g_steal_pointer(&secret);
            drives.secret_id = g_strdup(id);
        }
    }
    QLIST_FOREACH(child, &bs->children, next) {
        note_node(child->bs);
    }
}

static void note_drives(void)
{
    GRAPH_RDLOCK_GUARD_MAINLOOP();
    for (BlockBackend *blk = blk_all_next(NULL); blk; blk = blk_all_next(blk)) {
        if (blk_get_attached_dev(blk) && blk_bs(blk)) {
            note_node(blk_bs(blk));
        }
    }
}

bool cp_secret_for_load(const char *id, GBytes **secret, Error **errp)
{
    GBytes *usual;

    note_drives();
    usual = store_secret ?: drives.secret;
    *secret = id ? look_up(id, errp) : usual ? g_bytes_ref(usual) : NULL;
    return *secret || !id;
}

void cp_secret_plan_load(CpLoad *load, GBytes *used)
{
    const char *id = load->opts->key_secret;

    /* A plain store has nothing to do with the encrypted one before it. */
    load->secret = id || cp_store_is_encrypted(load->store) ||
                   cp_store_in_memory(load->store) ? used : drives.secret;
    load->encrypted = drives.encrypted;
    load->secret_id = id ?: drives.secret_id;
}

static bool asks_for_plain(const CpStartOptions *opts)
{
    return opts->has_encrypt && !opts->encrypt;
}

bool cp_secret_for_start(const CpStartOptions *opts, GBytes **secret,
                         Error **errp)
{
    if (asks_for_plain(opts)) {
        if (opts->key_secret) {
            error_setg(errp, "Give key-secret or encrypt=off, not both");
        }
        return !opts->key_secret;
    }
    if (!cp_secret_for_load(opts->key_secret, secret, errp)) {
        return false;
    }
    if (!opts->store || opts->key_secret || store_secret) {
        return true;
    }
    if (drives.differ) {
        error_setg(errp, "The encrypted drives have different passphrases; "
                   "choose the store's with key-secret");
        return false;
    }
    if (!*secret && (drives.encrypted || opts->encrypt)) {
        error_setg(errp, "There is no passphrase to encrypt the store with; "
                   "name a secret object with key-secret, or give encrypt=off");
        return false;
    }
    return true;
}

void cp_secret_note_load(CpStore *store)
{
    g_clear_pointer(&store_secret, g_bytes_unref);
    if (cp_store_is_encrypted(store)) {
        store_secret = g_bytes_ref(cp_store_secret(store));
    }
}

void cp_secret_note_start(CpSession *session, const CpStartOptions *opts)
{
    if (cp_store_is_encrypted(session->store)) {
        cp_secret_note_load(session->store);
    } else {
        session->plain_by_default = opts->store && !asks_for_plain(opts);
    }
}

bool cp_secret_check(Error **errp)
{
    if (!cp_session() || !cp_session()->plain_by_default) {
        return true;
    }
    note_drives();
    if (drives.encrypted || store_secret) {
        error_setg(errp, "The VM now has data from an encrypted %s, and the "
                   "store is not encrypted; use stop-cp, and start-cp with a "
                   "new store or with encrypt=off",
                   drives.encrypted ? "drive" : "store");
        return false;
    }
    return true;
}
