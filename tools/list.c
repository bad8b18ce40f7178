/*
 * qemu-cp list
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/timer.h"
#include "output.h"
#include "qemu-cp.h"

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
    row[2 * lane] = ancestor ? '*' : 'o';
    if (lane < LANES) {
        graph->lanes[lane] = *children_of(graph, listed) ? listed : NULL;
    }
    return g_strchomp(row);
}

static void add_row(Table *table, CpStore *store, const CpManifest *manifest,
                    const CpListed *listed)
{
    GuestState state = guest_state_of(store, manifest);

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

static void print_table(CpStore *store, GArray *list)
{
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
        g_autoptr(CpManifest) manifest = read_listed(store, listed, &err);

        table_take(table, draw_row(&graph, listed));
        table_add(table, "%" PRId64, listed->id);
        if (manifest) {
            add_row(table, store, manifest, listed);
        } else {
            table_add_list(table, err ? "?,damaged,,,,,,," : "?,pruned,,,,,,,");
        }
        if (err) {
            complain("Checkpoint %" PRId64 ": %s", listed->id,
                     error_get_pretty(err));
        }
        show_progress("Listing", listed - (CpListed *)list->data, list->len);
    }
    table_print(table);
}

static void json_members(JSONWriter *json, const CpGroup *group)
{
    json_writer_start_array(json, "members");
    for (CpMemberList *l = group->members; l; l = l->next) {
        json_writer_start_object(json, NULL);
        json_writer_str(json, "name", l->value->name);
        json_writer_int64(json, "time-us", l->value->time_us);
        json_writer_int64(json, "guest-ns", l->value->guest_ns);
        json_writer_int64(json, "pause-us", l->value->pause_us);
        json_writer_int64(json, "dirty-pages", l->value->dirty_pages);
        json_writer_int64(json, "dirty-blocks", l->value->dirty_blocks);
        json_writer_int64(json, "stored-bytes", l->value->stored_bytes);
        json_writer_end_object(json);
    }
    json_writer_end_array(json);
}

void json_checkpoint(JSONWriter *json, CpStore *store,
                     const CpManifest *manifest, const CpListed *listed)
{
    g_autoptr(CpGroup) group = cp_group_read(store, manifest, NULL);
    g_autofree char *time = format_iso_time(manifest->time_us);
    GuestState state = guest_state_of(store, manifest);

    json_writer_int64(json, "id", manifest->id);
    if (manifest->parent != CP_NO_ID) {
        json_writer_int64(json, "parent", manifest->parent);
    }
    if (manifest->label) {
        json_writer_str(json, listed->labelled ? "label" : "former-label",
                        manifest->label);
    }
    json_writer_uint64(json, "pause-us", manifest->pause_us);
    json_writer_uint64(json, "dirty-pages", manifest->dirty_pages);
    json_writer_uint64(json, "dirty-blocks", manifest->dirty_blocks);
    json_writer_uint64(json, "stored-bytes", manifest->stored_bytes);
    json_writer_uint64(json, "write-us", manifest->write_us);
    json_writer_str(json, "time", time);
    json_writer_int64(json, "time-us", manifest->time_us);
    json_writer_int64(json, "guest-ns", manifest->guest_ns);
    if (manifest->instructions) {
        json_writer_uint64(json, "instructions", manifest->instructions);
    }
    json_writer_bool(json, "exact",
                     cp_manifest_map(manifest, CP_REPLAY_MAP, NULL));
    if (cp_manifest_map(manifest, CP_NATIVE_MAP, NULL)) {
        json_writer_bool(json, "native", true);
    }
    if (listed->ancestor != CP_NO_ID) {
        json_writer_int64(json, "ancestor", listed->ancestor);
    }
    json_writer_bool(json, "standalone", manifest->standalone);
    if (state.powered_off) {
        json_writer_bool(json, "powered-off", true);
    }
    if (state.crash) {
        json_writer_str(json, "crash", state.crash);
    }
    if (group) {
        json_members(json, group);
    }
}

static void print_overlays(GArray *overlays, GArray *list)
{
    g_autoptr(Table) table = table_new("lrlrl");

    table_add_list(table, "OVERLAY,ON,WRITTEN,SIZE,STATE");
    FOR_EACH_ELEMENT(const Overlay, overlay, overlays) {
        bool pruned = !cp_listed_find(list, overlay->id);
        const char *idle = pruned ? "checkpoint pruned" : "";

        table_add(table, "%s", overlay->path);
        table_add(table, "%" PRId64, overlay->id);
        table_take(table, format_local_time(overlay->time_us));
        table_take(table, format_size(overlay->bytes));
        table_add(table, "%s", overlay->in_use ? "in use" : idle);
    }
    table_print(table);
}

static void json_overlay(JSONWriter *json, const Overlay *overlay, GArray *list)
{
    g_autofree char *time = format_iso_time(overlay->time_us);

    json_writer_start_object(json, NULL);
    json_writer_str(json, "file", overlay->path);
    json_writer_int64(json, "checkpoint", overlay->id);
    json_writer_bool(json, "pruned", !cp_listed_find(list, overlay->id));
    json_writer_str(json, "time", time);
    json_writer_uint64(json, "disk-bytes", overlay->bytes);
    json_writer_bool(json, "in-use", overlay->in_use);
    json_writer_end_object(json);
}

static void json_overlays_on(JSONWriter *json, int64_t id, GArray *overlays,
                             GArray *list)
{
    bool any = false;

    FOR_EACH_ELEMENT(const Overlay, overlay, overlays) {
        if (overlay->id != id) {
            continue;
        }
        if (!any) {
            json_writer_start_array(json, "overlays");
        }
        any = true;
        json_overlay(json, overlay, list);
    }
    if (any) {
        json_writer_end_array(json);
    }
}

static void write_json(JSONWriter *json, CpStore *store, GArray *list,
                       GArray *overlays)
{
    json_writer_start_array(json, NULL);
    FOR_EACH_ELEMENT(const CpListed, listed, list) {
        g_autoptr(Error) err = NULL;
        g_autoptr(CpManifest) manifest = read_listed(store, listed, &err);

        if (!manifest && !err) {
            continue;
        }
        json_writer_start_object(json, NULL);
        if (manifest) {
            json_checkpoint(json, store, manifest, listed);
        } else {
            json_writer_int64(json, "id", listed->id);
            json_writer_str(json, "damaged", error_get_pretty(err));
        }
        json_overlays_on(json, listed->id, overlays, list);
        json_writer_end_object(json);
        show_progress("Listing", listed - (CpListed *)list->data, list->len);
    }
    json_writer_end_array(json);
}

bool cmd_list(Call *call, Error **errp)
{
    g_autoptr(GArray) list = cp_store_list(call->store, errp);
    g_autoptr(GArray) overlays = overlays_of(call);

    if (!list) {
        return false;
    }
    if (call->json && call->only_overlays) {
        json_writer_start_array(call->json, NULL);
        FOR_EACH_ELEMENT(const Overlay, overlay, overlays) {
            json_overlay(call->json, overlay, list);
        }
        json_writer_end_array(call->json);
    } else if (call->json) {
        write_json(call->json, call->store, list, overlays);
    } else if (call->only_overlays) {
        print_overlays(overlays, list);
    } else {
        print_table(call->store, list);
        if (overlays->len) {
            putchar('\n');
            print_overlays(overlays, list);
        }
    }
    return true;
}
