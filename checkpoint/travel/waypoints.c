/*
 * States since the last checkpoint, kept in memory
 *
 * A waypoint has at least the pages that were written since the one before it.
 * So a page's contents at a waypoint are in the latest one that has the page,
 * or else in the checkpoint.  That stays true when one is put between two.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hooks.h"
#include "cp/target/target.h"
#include "qemu/units.h"
#include "system/runstate.h"
#include "internal.h"

#define MAX_WAYPOINTS 64
/* Besides the largest, which may need as much as the guest has. */
#define MAX_BYTES (512 * MiB)

struct CpWaypoint {
    CpPlace place;
    GHashTable *pages;
    CpDevices devices;
    GBytes *vcpus;
    GBytes *tlbs;
    CpBookmark *bookmark;
    size_t trail_index;
};

static GPtrArray *waypoints; /* in the order of time */
/* RAM is this one's, or else the checkpoint's, but for the written pages. */
static CpWaypoint *base;
static bool restoring; /* its TLBs are still to be put back */

static void waypoint_free(void *opaque)
{
    g_autofree CpWaypoint *w = opaque;

    g_hash_table_unref(w->pages);
    cp_devices_clear(&w->devices);
    g_bytes_unref(w->vcpus);
    g_bytes_unref(w->tlbs);
    g_free(w->bookmark);
}

void cp_waypoints_clear(void)
{
    g_clear_pointer(&waypoints, g_ptr_array_unref);
    waypoints = g_ptr_array_new_with_free_func(waypoint_free);
    base = NULL;
    restoring = false;
}

static CpWaypoint *at(int index)
{
    return index >= 0 && index < waypoints->len ? waypoints->pdata[index]
                                                : NULL;
}

/* Of the latest that is not after @place, or -1. */
static int index_for(CpPlace place)
{
    int index = waypoints->len - 1;

    while (index >= 0 && cp_place_before(place, at(index)->place)) {
        index--;
    }
    return index;
}

CpWaypoint *cp_waypoint_find(CpPlace place)
{
    CpWaypoint *w = at(index_for(place));

    return w && w->place.interval == place.interval ? w : NULL;
}

CpPlace cp_waypoint_place(const CpWaypoint *waypoint)
{
    return waypoint->place;
}

static size_t size_of(const CpWaypoint *w)
{
    return (size_t)g_hash_table_size(w->pages) * CP_BLOCK_SIZE +
           g_bytes_get_size(w->devices.data) + g_bytes_get_size(w->vcpus) +
           g_bytes_get_size(w->tlbs);
}

void cp_waypoints_describe(CpPosition *position)
{
    position->waypoints = waypoints->len;
    FOR_EACH_POINTER(const CpWaypoint, w, waypoints) {
        position->waypoint_bytes += size_of(w);
    }
}

static bool too_many(void)
{
    size_t total = 0, largest = 0;

    FOR_EACH_POINTER(const CpWaypoint, w, waypoints) {
        total += size_of(w);
        largest = MAX(largest, size_of(w));
    }
    return waypoints->len > MAX_WAYPOINTS || total - largest > MAX_BYTES;
}

static gboolean hand_on_page(void *key, void *data, void *set)
{
    return !g_hash_table_contains(set, key) &&
           g_hash_table_insert(set, key, data);
}

/* Drop the one whose gap would be smallest for its distance from the base. */
static void thin_out(void)
{
    double least = G_MAXDOUBLE;
    int victim = -1;

    /* The first spares a load. */
    for (int i = 1; i < waypoints->len; i++) {
        int64_t before = at(i - 1)->place.count;
        int64_t after = (at(i + 1) ? at(i + 1)->place : cp_trail_end()).count;
        double loss = (double)(after - before) /
                      (llabs(at(i)->place.count - base->place.count) + 1);

        if (at(i) != base && loss < least) {
            least = loss;
            victim = i;
        }
    }
    if (at(victim + 1)) {
        g_hash_table_foreach_steal(at(victim)->pages, hand_on_page,
                                   at(victim + 1)->pages);
    }
    g_ptr_array_remove_index(waypoints, victim);
}

void cp_waypoint_add(CpPlace here)
{
    int index = index_for(here);
    CpDevices devices = {};

    if ((at(index) && !cp_place_before(at(index)->place, here)) ||
        cp_replay_has_work() || !cp_pages_usable() ||
        !cp_devices_peek(&devices)) {
        cp_devices_clear(&devices);
        return;
    }
    base = g_new(CpWaypoint, 1);
    *base = (CpWaypoint) {
        .place = here,
        .pages = cp_pages_take(),
        .devices = devices,
        .vcpus = cp_cpu_copy(),
        .tlbs = cp_tlb_copy(),
        .bookmark = cp_bookmark_new(),
        .trail_index = cp_trail_index(),
    };
    g_ptr_array_insert(waypoints, index + 1, base);
    while (waypoints->len > 2 && too_many()) {
        thin_out();
    }
}

/* As in a rollback: RAM first, since devices read it as they load. */
static bool restore_machine(CpWaypoint *w, GPtrArray *sets)
{
    CpDevices now = {};
    bool ok = cp_devices_peek(&now) && cp_pages_revert(sets, NULL);

    if (ok && !cp_devices_roll_back(&now, &w->devices)) {
        cp_load_resetting = true;
        qemu_system_reset(SHUTDOWN_CAUSE_SNAPSHOT_LOAD);
        cp_load_resetting = false;
        ok = cp_devices_load_own(&w->devices, true, NULL) &&
             cp_pages_usable() && cp_pages_revert(sets, NULL) &&
             cp_devices_load_own(&w->devices, false, NULL);
    }
    cp_devices_clear(&now);
    return ok && cp_pages_revert(sets, NULL);
}

bool cp_waypoint_restore(CpWaypoint *w)
{
    g_autoptr(GPtrArray) sets = g_ptr_array_new();
    int from = base ? index_for(base->place) : -1, to = index_for(w->place);
    bool ok;

    if (!cp_pages_usable()) {
        return false;
    }
    for (int i = MIN(from, to) + 1; i <= MAX(from, to); i++) {
        cp_pages_touch(at(i)->pages);
    }
    for (int i = 0; i <= to; i++) {
        g_ptr_array_add(sets, at(i)->pages);
    }
    cp_bookmark_return(w->bookmark);
    cp_rolling_back = true;
    ok = restore_machine(w, sets);
    cp_rolling_back = false;
    cp_cpu_put_back(w->vcpus);
    cp_trail_follow(w->trail_index);
    base = w;
    restoring = true;
    return ok;
}

/* Loading the devices has queued flushes, and so has a stretch's event. */
void cp_waypoint_finish_restore(void)
{
    if (restoring) {
        cp_tlb_put_back(base->tlbs);
        restoring = false;
    }
}
