/*
 * The checkpoints of a recording, and the instructions between them
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "internal.h"

typedef struct Stop {
    int64_t id;
    int64_t length; /* of the interval that begins here, or -1 */
} Stop;

/* Manifests are read again when needed, so that the route pins none. */
static CpStore *store;
static GArray *stops; /* the last comes first */

static Stop *stop_at(int interval)
{
    return &g_array_index(stops, Stop, cp_route_last() - interval);
}

/* The recording has not counted what ran on the host's CPU. */
static int64_t length_up_to(const CpManifest *manifest)
{
    return cp_manifest_map(manifest, CP_NATIVE_MAP, NULL)
           ? -1 : MIN(manifest->instructions, INT64_MAX / CP_ID_LIMIT);
}

static void add_ancestors(CpManifest *last)
{
    g_autoptr(CpManifest) manifest = cp_manifest_ref(last);
    Stop stop = { .length = 0 };

    while (manifest) {
        g_autoptr(CpManifest) child = g_steal_pointer(&manifest);

        stop.id = child->id;
        g_array_append_val(stops, stop);
        stop.length = length_up_to(child);
        if (child->parent < child->id &&
            cp_manifest_map(child, CP_REPLAY_MAP, NULL)) {
            manifest = cp_store_get(store, child->parent, NULL);
        }
    }
}

int cp_route_open(CpStore *from, int64_t id, int64_t last, Error **errp)
{
    g_autoptr(CpManifest) manifest = cp_store_get(from, last, errp);

    if (!manifest) {
        return -1;
    }
    store = cp_store_ref(from);
    stops = g_array_new(false, false, sizeof(Stop));
    add_ancestors(manifest);
    if (stops->len == 1) {
        error_setg(errp, "No replay log leads to checkpoint %" PRId64 ": it "
                   "was not recorded exactly, or its parent is gone", last);
    } else if (cp_route_index(id) < 0) {
        error_setg(errp, "The recording that ends at checkpoint %" PRId64
                   " begins at %" PRId64 ", and does not pass %" PRId64,
                   last, cp_route_id(0), id);
    } else {
        return cp_route_index(id);
    }
    cp_route_close();
    return -1;
}

void cp_route_close(void)
{
    g_clear_pointer(&stops, g_array_unref);
    g_clear_pointer(&store, cp_store_unref);
}

CpStore *cp_route_store(void)
{
    return store;
}

int cp_route_last(void)
{
    return stops->len - 1;
}

int64_t cp_route_id(int interval)
{
    return stop_at(interval)->id;
}

int cp_route_index(int64_t id)
{
    int index = cp_route_last();

    while (index >= 0 && cp_route_id(index) != id) {
        index--;
    }
    return index;
}

int64_t cp_route_length(int interval)
{
    return stop_at(interval)->length;
}

void cp_route_set_length(int interval, int64_t length)
{
    stop_at(interval)->length = length;
}

int64_t cp_route_count(CpPlace place)
{
    int64_t count = place.count;

    for (int i = 0; i < place.interval; i++) {
        if (cp_route_length(i) < 0) {
            return -1;
        }
        count += cp_route_length(i);
    }
    return count;
}
