/*
 * The overlays that loaded VMs have left, with writes that no checkpoint has
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef TOOLS_OVERLAYS_H
#define TOOLS_OVERLAYS_H

#include "qemu-cp.h"

typedef struct Overlay {
    char *path;
    int64_t id; /* of the checkpoint that it lies on */
    uint64_t bytes; /* on disk */
    int64_t time_us; /* of the last write */
    bool in_use;
    bool outside; /* the store does not know of it */
} Overlay;

/* An array of those in @store's folder.  They are known by their names only. */
GArray *overlays_in(CpStore *store);
/* The same, and those that this user's VMs could not put there. */
GArray *overlays_of(Call *call);
/* Remove the unwritten ones that killed VMs have left in @store. */
void overlays_tidy(CpStore *store);

#define FOR_EACH_OVERLAY(overlay, array) \
    for (const Overlay *overlay = (Overlay *)(array)->data; \
         overlay < (Overlay *)(array)->data + (array)->len; overlay++)

#endif
