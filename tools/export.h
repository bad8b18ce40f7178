/*
 * What the files of qemu-cp export share
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef TOOLS_EXPORT_H
#define TOOLS_EXPORT_H

#include "guest.h"
#include "outfile.h"
#include "qemu-cp.h"

/* A range of the guest's address space, and its offset in the file. */
typedef struct Segment {
    uint64_t virtual;
    uint64_t physical;
    uint64_t size;
    uint64_t offset;
} Segment;

/* export-memory.c */

/* Add to the array @segments, joining the last where it can. */
void segments_add(GArray *segments, Segment segment);
/* Each of @segments must consist of whole mappings. */
bool write_memory(const Guest *guest, GArray *segments, OutFile *out,
                  Error **errp);
bool export_ram(const Guest *guest, OutFile *out, Error **errp);

/* export-core.c */

bool export_core(const Guest *guest, bool paging, OutFile *out, Error **errp);

/* export-overlay.c */

/* The overlay, opened twice: a node that shows a snapshot cannot go back. */
typedef struct OverlayViews {
    BlockBackend *now, *past;
} OverlayViews;

/* Open @call's --overlay, and return the checkpoint that it lies on. */
CpManifest *overlay_open(Call *call, OverlayViews *views, Error **errp);
bool overlay_has_snapshots(const OverlayViews *views);
/* Make @disk the backing node of both views. */
bool overlay_put_on(const OverlayViews *views, const Disk *disk, Error **errp);
/* Fill @out's new image with what @views show, snapshots and all. */
bool flatten_overlay(const OverlayViews *views, OutFile *out, Error **errp);

/* vmcoreinfo.c */

/* Add the ELF note that the guest gave to -device vmcoreinfo, if it did. */
bool add_vmcoreinfo(const Guest *guest, GByteArray *notes, Error **errp);

/* export-check.c */

/* Refuses a file that is in a store, or that @store or a VM needs. */
bool export_check(const OutFile *out, CpStore *store, Error **errp);

#endif
