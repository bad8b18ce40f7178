/*
 * Finding a store's kept overlays
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/block/overlay-file.h"
#include "cp/checkpoint/format/backing.h"
#include "image.h"
#include "qemu-cp.h"

static bool is_of_store(Call *call, const char *path)
{
    g_autoptr(CpOverlayOrigin) origin = NULL;
    g_autoptr(CpManifest) manifest = NULL;

    image_init();
    bdrv_unref(cp_overlay_file_open(path, call->store, call->key, true, &origin,
                                    NULL));
    manifest = origin ? cp_store_get_held(call->store, origin->id, NULL) : NULL;
    return manifest && manifest->uid == origin->uid;
}

GArray *overlays_of(Call *call)
{
    /* It has the overlays of all stores, and only our own: safe to parse. */
    g_autofree char *folder = cp_user_state_path(CP_OVERLAY_DIR);
    g_autoptr(GPtrArray) paths = cp_overlay_files(folder);
    GArray *overlays = cp_kept_overlays(call->store);

    FOR_EACH_POINTER(const char, path, paths) {
        if (is_of_store(call, path)) {
            cp_kept_overlays_add(overlays, path, true);
        }
    }
    return overlays;
}

void overlays_tidy(CpStore *store)
{
    g_autofree char *folder = g_build_filename(cp_store_path(store),
                                               CP_OVERLAY_DIR, NULL);

    /* Someone else's store must not lead to files that are outside it. */
    if (!g_file_test(folder, G_FILE_TEST_IS_SYMLINK)) {
        cp_overlay_files_tidy(folder);
    }
}
