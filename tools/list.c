/*
 * qemu-cp list
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "output.h"
#include "qemu-cp.h"

static void write_json(JSONWriter *json, CpListing *listing, bool only_overlays)
{
    GArray *list = listing->list;

    json_writer_start_array(json, NULL);
    if (only_overlays) {
        FOR_EACH_ELEMENT(const CpKeptOverlay, overlay, listing->overlays) {
            cp_json_overlay(json, listing, overlay);
        }
    } else {
        for (unsigned i = 0; i < list->len; i++) {
            cp_json_listed(json, listing, &g_array_index(list, CpListed, i));
            show_progress("Listing", i, list->len);
        }
    }
    json_writer_end_array(json);
}

static void complain_of_damage(int64_t id, const char *why)
{
    complain("Checkpoint %" PRId64 ": %s", id, why);
}

static void print_tables(CpListing *listing, bool only_overlays)
{
    g_autoptr(GString) text = g_string_new(NULL);

    listing->progress = show_progress;
    listing->damaged = complain_of_damage;
    if (only_overlays) {
        cp_table_of_overlays(listing, text);
    } else {
        cp_table_of_checkpoints(listing, text);
    }
    clear_progress();
    fputs(text->str, stdout);
}

bool cmd_list(Call *call, Error **errp)
{
    g_autoptr(CpListing) listing = cp_listing_new(call->store,
                                                  overlays_of(call), errp);

    if (listing && call->json) {
        write_json(call->json, listing, call->only_overlays);
    } else if (listing) {
        print_tables(listing, call->only_overlays);
    }
    return listing;
}
