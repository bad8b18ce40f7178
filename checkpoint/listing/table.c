/*
 * The checkpoints as a table, with their branches drawn
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/util/text.h"
#include "qapi/error.h"
#include "qemu/timer.h"
#include "listing.h"

/* Branches that are open at once beyond this many share the last lane. */
#define LANES 12

/*
 * The drawing, oldest first.  A lane runs down from a checkpoint until its last
 * child, which takes the lane over; the earlier ones fork off it.
 *
 *   o
 *   +-*
 *   | *
 *   *
 */
typedef struct Graph {
    GArray *list;
    unsigned *children; /* for each of @list, how many are yet to come */
    const CpListed *lanes[LANES];
} Graph;

static unsigned *children_of(Graph *graph, const CpListed *listed)
{
    return &graph->children[listed - (CpListed *)graph->list->data];
}

/* The lane that runs down from @listed, or a free one for NULL; else LANES. */
static int find_lane(Graph *graph, const CpListed *listed)
{
    int lane = 0;

    while (lane < LANES && graph->lanes[lane] != listed) {
        lane++;
    }
    return lane;
}

static char *draw_row(Graph *graph, const CpListed *listed)
{
    const CpListed *ancestor = cp_listed_find(graph->list, listed->ancestor);
    int from = ancestor ? find_lane(graph, ancestor) : LANES;
    bool last_child = ancestor && --*children_of(graph, ancestor) == 0;
    int lane = last_child && from < LANES ? from : find_lane(graph, NULL);
    char *row = g_strnfill(2 * LANES + 1, ' ');

    if (from < LANES && lane < LANES) {
        memset(row + 2 * MIN(from, lane), '-', 2 * abs(from - lane));
    }
    for (int i = 0; i < LANES; i++) {
        if (graph->lanes[i]) {
            row[2 * i] = i == from && lane < LANES ? '+' : '|';
        }
    }
    row[2 * lane] = listed->ancestor != CP_NO_ID ? '*' : 'o';
    if (lane < LANES) {
        graph->lanes[lane] = *children_of(graph, listed) ? listed : NULL;
    }
    return g_strchomp(row);
}

static void add_row(Table *table, CpListing *listing,
                    const CpManifest *manifest, const CpListed *listed)
{
    CpGuestState state = cp_guest_state(listing, manifest);

    if (manifest->parent == CP_NO_ID) {
        table_add(table, "-");
    } else {
        table_add(table, "%" PRId64, manifest->parent);
    }
    table_take(table, format_local_time(manifest->time_us));
    table_add(table, "%.3f s",
              (double)manifest->guest_ns / NANOSECONDS_PER_SECOND);
    table_add(table, "%.2f ms", manifest->pause_us / 1000.0);
    table_add(table, "%" PRIu64, manifest->dirty_pages);
    table_add(table, "%" PRIu64, manifest->dirty_blocks);
    table_take(table, format_size(manifest->stored_bytes));
    if (state.crash) {
        table_add(table, "crash: %s", state.crash);
    } else {
        table_add(table, "%s", state.powered_off ? "powered-off" : "");
    }
    table_add(table, "%s", listed->labelled ? manifest->label ?: "" : "");
}

void cp_table_of_checkpoints(CpListing *listing, GString *out)
{
    GArray *list = listing->shown;
    g_autofree unsigned *children = g_new0(unsigned, list->len);
    g_autoptr(Table) table = table_new("lrrlrrrrrll");
    Graph graph = { list, children };

    FOR_EACH_ELEMENT(const CpListed, listed, list) {
        const CpListed *ancestor = cp_listed_find(list, listed->ancestor);

        if (ancestor) {
            ++*children_of(&graph, ancestor);
        }
    }

    table_add_list(table, ",ID,PARENT,TIME,GUEST TIME,PAUSE,PAGES,BLOCKS,"
                   "STORED,STATE,LABEL");
    FOR_EACH_ELEMENT(const CpListed, listed, list) {
        g_autoptr(Error) err = NULL;
        g_autoptr(CpManifest) manifest =
            cp_store_get_unless_pruned(listing->store, listed, &err);

        table_take(table, draw_row(&graph, listed));
        table_add(table, "%" PRId64, listed->id);
        if (manifest) {
            add_row(table, listing, manifest, listed);
        } else {
            table_add_list(table, err ? "?,damaged,,,,,,," : "?,pruned,,,,,,,");
        }
        if (err && listing->damaged) {
            listing->damaged(listed->id, error_get_pretty(err));
        }
        if (listing->progress) {
            listing->progress("Listing", listed - (CpListed *)list->data,
                              list->len);
        }
    }
    table_format(table, out);
    if (listing->overlays->len) {
        g_string_append_c(out, '\n');
        cp_table_of_overlays(listing, out);
    }
}

void cp_table_of_overlays(const CpListing *listing, GString *out)
{
    g_autoptr(Table) table = table_new("lrlrl");

    table_add_list(table, "OVERLAY,ON,WRITTEN,SIZE,STATE");
    FOR_EACH_ELEMENT(const CpKeptOverlay, overlay, listing->overlays) {
        bool pruned = !cp_listed_find(listing->list, overlay->id);
        const char *idle = pruned ? "checkpoint pruned" : "";

        table_add(table, "%s", overlay->path);
        table_add(table, "%" PRId64, overlay->id);
        table_take(table, format_local_time(overlay->time_us));
        table_take(table, format_size(overlay->bytes));
        table_add(table, "%s", overlay->in_use ? "in use" : idle);
    }
    table_format(table, out);
}
