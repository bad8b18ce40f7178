/*
 * Finding a store's kept overlays
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/block/overlay-file.h"
#include "cp/checkpoint/format/backing.h"
#include "qemu/cutils.h"
#include "image.h"
#include "qemu-cp.h"

static void add_overlay(GArray *overlays, const char *path, bool outside)
{
    g_autofree char *name = g_path_get_basename(path);
    const char *rest;
    Overlay overlay = { .outside = outside };
    struct stat st;
    int fd;

    if (qemu_strtoi64(name, &rest, 10, &overlay.id) < 0 || *rest != '-' ||
        lstat(path, &st) < 0) {
        return;
    }
    /* QEMU locks some bytes of each image that it has open. */
    fd = S_ISREG(st.st_mode) ? open(path, O_RDONLY) : -1;
    overlay.in_use = fd >= 0 && qemu_lock_fd_test(fd, 0, 0, true) == -EAGAIN;
    if (fd >= 0) {
        close(fd);
    }
    overlay.path = g_intern_string(path);
    overlay.bytes = st.st_blocks * S_BLKSIZE;
    overlay.time_us = st.st_mtim.tv_sec * G_USEC_PER_SEC +
                      st.st_mtim.tv_nsec / 1000;
    g_array_append_val(overlays, overlay);
}

/* If the store is a URL, no such folder exists. */
static char *folder_of(CpStore *store)
{
    return g_build_filename(cp_store_path(store), CP_OVERLAY_DIR, NULL);
}

GArray *overlays_in(CpStore *store)
{
    g_autofree char *folder = folder_of(store);
    g_autoptr(GPtrArray) paths = cp_overlay_files(folder);
    GArray *overlays = g_array_new(false, false, sizeof(Overlay));

    FOR_EACH_POINTER(const char, path, paths) {
        add_overlay(overlays, path, false);
    }
    return overlays;
}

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
    GArray *overlays = overlays_in(call->store);

    FOR_EACH_POINTER(const char, path, paths) {
        if (is_of_store(call, path)) {
            add_overlay(overlays, path, true);
        }
    }
    return overlays;
}

void overlays_tidy(CpStore *store)
{
    g_autofree char *folder = folder_of(store);

    /* Someone else's store must not lead to files that are outside it. */
    if (!g_file_test(folder, G_FILE_TEST_IS_SYMLINK)) {
        cp_overlay_files_tidy(folder);
    }
}
