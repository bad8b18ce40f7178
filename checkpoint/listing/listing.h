/*
 * Describing a store's checkpoints, for qemu-cp list and for QEMU's monitors
 *
 * Nothing here needs a VM or the BQL.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_LISTING_LISTING_H
#define CP_LISTING_LISTING_H

#include "cp/checkpoint/format/format.h"
#include "cp/checkpoint/store/maintenance.h"
#include "qobject/json-writer.h"

/* What a loaded VM has written, and no checkpoint has */
typedef struct CpKeptOverlay {
    const char *path; /* interned */
    int64_t id; /* of the checkpoint that it lies on */
    uint64_t bytes; /* on disk */
    int64_t time_us; /* of the last write */
    bool in_use;
    bool outside; /* in the user's state folder, and not in the store */
} CpKeptOverlay;

/* An array of those in @store's folder, going by the files' names alone. */
GArray *cp_kept_overlays(CpStore *store);
/* Add the file @path, if it is there and has an overlay's name. */
void cp_kept_overlays_add(GArray *overlays, const char *path, bool outside);

typedef struct CpListing {
    CpStore *store; /* which outlives it */
    GArray *list; /* of CpListed */
    GArray *shown; /* all of those, or some in a row */
    GArray *overlays; /* of CpKeptOverlay */

    /* Both optional, for a table */
    CpProgressFunc *progress;
    void (*damaged)(int64_t id, const char *why);

    GHashTable *states; /* private */
} CpListing;

/* Takes @overlays, even if it fails. */
CpListing *cp_listing_new(CpStore *store, GArray *overlays, Error **errp);
void cp_listing_free(CpListing *listing);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(CpListing, cp_listing_free)
/* Show only the newest @limit of those with an id below @before. */
void cp_listing_narrow(CpListing *listing, int64_t before, uint64_t limit);

/* guest-state.c */

/* A group is powered off if every member is, and has crashed if any has. */
typedef struct CpGuestState {
    bool powered_off;
    const char *crash; /* or NULL; never freed */
} CpGuestState;

/* If the description cannot be read, it counts as neither. */
CpGuestState cp_guest_state(CpListing *listing, const CpManifest *manifest);

/* json.c, which writes a CpListEntry or a CpListedOverlay of QAPI's */

/* False, with nothing written, if it has been pruned meanwhile. */
bool cp_json_listed(JSONWriter *json, CpListing *listing,
                    const CpListed *listed);
/* Only the members of such an object, and not its overlays. */
void cp_json_checkpoint(JSONWriter *json, CpStore *store,
                        const CpManifest *manifest, const CpListed *listed);
void cp_json_overlay(JSONWriter *json, const CpListing *listing,
                     const CpKeptOverlay *overlay);

/* table.c: append lines for people to @out */

/* The overlays follow, if there are any. */
void cp_table_of_checkpoints(CpListing *listing, GString *out);
void cp_table_of_overlays(const CpListing *listing, GString *out);

#endif
