/*
 * The files of kept overlays; also part of the tools
 *
 * An overlay is a qcow2 with the writes to one drive since a load.  In the
 * place of a backing file, its header names the checkpoint that it lies on.
 * Where the guest's data is secret, the qcow2 is inside a sealed file.
 *
 * Functions need the BQL, where there is one.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_BLOCK_OVERLAY_FILE_H
#define CP_BLOCK_OVERLAY_FILE_H

#include "cp/checkpoint/format/backing.h"

/* A file is called ID-RANDOM.qcow2, with this added until the first write. */
#define CP_OVERLAY_UNUSED ".new"

typedef struct CpOverlayOrigin {
    int64_t id;
    uint32_t uid; /* as in CpManifest */
    char *member; /* or NULL */
    char *drive; /* NULL after block-stream: then only @id is known */
} CpOverlayOrigin;

void cp_overlay_origin_free(CpOverlayOrigin *origin);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(CpOverlayOrigin, cp_overlay_origin_free)

/* The key for a checkpoint of @store; @secret serves if that is plain. */
GBytes *cp_overlay_key(CpStore *store, GBytes *secret, Error **errp);

/*
 * Make the empty file @path a writable overlay on @image.  @key and @origin may
 * be NULL.  Nothing is synced, and without an @origin nothing ever will be.
 */
BlockDriverState *cp_overlay_file_create(const char *path,
                                         BlockDriverState *image, GBytes *key,
                                         const CpOverlayOrigin *origin,
                                         int flags, Error **errp);
/*
 * Open one read-only, with no backing node, and say what it lies on.  Unless
 * @shared, that fails while a VM runs on it.  @secret may be NULL.
 */
BlockDriverState *cp_overlay_file_open(const char *path, CpStore *store,
                                       GBytes *secret, bool shared,
                                       CpOverlayOrigin **origin, Error **errp);

/* The paths of the written overlays in @folder, sorted. */
GPtrArray *cp_overlay_files(const char *folder);
/* Remove the unused ones that killed VMs have left in @folder. */
void cp_overlay_files_tidy(const char *folder);

#endif
