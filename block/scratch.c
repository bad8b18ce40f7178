/*
 * Temporary overlays, encrypted where the data under them is
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sodium.h>
#include "block/block_int.h"
#include "checkpoint/hooks.h"
#include "qapi/error.h"
#include "qobject/qdict.h"
#include "overlay-file.h"
#include "scratch.h"
#include "sealed.h"

BlockDriverState *cp_scratch_create(BlockDriverState *image, int flags,
                                    bool encrypt, Error **errp)
{
    ERRP_GUARD();
    g_autofree char *path = create_tmp_file(errp);
    g_autoptr(GBytes) key = NULL;
    BlockDriverState *bs = NULL;

    if (encrypt) {
        uint8_t bytes[CP_SEALED_KEY_SIZE];

        randombytes_buf(bytes, sizeof(bytes));
        key = g_bytes_new(bytes, sizeof(bytes));
    }
    if (path) {
        bs = cp_overlay_file_create(path, image, key, NULL, flags, errp);
        unlink(path);
    }
    if (!bs) {
        error_prepend(errp, "cannot make a temporary overlay (TMPDIR says "
                      "where): ");
    }
    return bs;
}

bool cp_has_encryption(BlockDriverState *bs)
{
    BdrvChild *child;

    GRAPH_RDLOCK_GUARD_MAINLOOP();
    QLIST_FOREACH(child, &bs->children, next) {
        if (cp_has_encryption(child->bs)) {
            return true;
        }
    }
    return bs->encrypted;
}

static bool encrypt_snapshot(BlockDriverState *bs, int flags, QDict *options,
                             BlockDriverState **overlay, Error **errp)
{
    const char *discard = qdict_get_try_str(options, BDRV_OPT_DISCARD);

    if (!(flags & BDRV_O_RDWR) || !cp_has_encryption(bs)) {
        return false;
    }
    /* Opening @bs has checked the value. */
    if (discard) {
        bdrv_parse_discard_flags(discard, &flags);
    }
    *overlay = cp_scratch_create(bs, flags, true, errp);
    return true;
}

static void __attribute__((constructor)) init_scratch(void)
{
    cp_snapshot_hook = encrypt_snapshot;
}
