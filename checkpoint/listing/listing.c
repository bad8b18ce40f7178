/*
 * Finding the checkpoints and the overlays to list
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/block/overlay-file.h"
#include "qemu/cutils.h"
#include "listing.h"

void cp_kept_overlays_add(GArray *overlays, const char *path, bool outside)
{
    g_autofree char *name = g_path_get_basename(path);
    const char *rest;
    CpKeptOverlay overlay = { .outside = outside };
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

GArray *cp_kept_overlays(CpStore *store)
{
    /* If the store is a URL, no such folder exists. */
    g_autofree char *folder = g_build_filename(cp_store_path(store),
                                               CP_OVERLAY_DIR, NULL);
    GArray *overlays = g_array_new(false, false, sizeof(CpKeptOverlay));

    if (!cp_store_in_memory(store)) {
        g_autoptr(GPtrArray) paths = cp_overlay_files(folder);

        FOR_EACH_POINTER(const char, path, paths) {
            cp_kept_overlays_add(overlays, path, false);
        }
    }
    return overlays;
}

CpListing *cp_listing_new(CpStore *store, GArray *overlays, Error **errp)
{
    CpListing listing = {
        .store = store,
        .list = cp_store_list(store, errp),
        .overlays = overlays,
    };

    if (!listing.list) {
        g_array_unref(overlays);
        return NULL;
    }
    listing.shown = g_array_ref(listing.list);
    return g_memdup2(&listing, sizeof(listing));
}

void cp_listing_free(CpListing *listing)
{
    g_array_unref(listing->list);
    g_array_unref(listing->shown);
    g_array_unref(listing->overlays);
    g_clear_pointer(&listing->states, g_hash_table_unref);
    g_free(listing);
}

void cp_listing_narrow(CpListing *listing, int64_t before, uint64_t limit)
{
    const CpListed *all = (CpListed *)listing->list->data;
    unsigned end = listing->list->len, count;

    while (end && all[end - 1].id >= before) {
        end--;
    }
    count = MIN(end, limit);
    g_array_unref(listing->shown);
    listing->shown = g_array_new(false, false, sizeof(CpListed));
    g_array_append_vals(listing->shown, all + end - count, count);
}
