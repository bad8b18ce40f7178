/*
 * Choosing the checkpoint to go back to after a crash
 *
 * The newest is too likely to have the error in it already, so the one before
 * comes first.  If the guest crashes again within the retry window, before it
 * is well past the point of the crash, the next is one further back.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "internal.h"

/* Make @list be @first, unless that is NULL, and then @rest from @skip on. */
static void assign(CpChooser *c, CpAncestors *list, CpManifest *first,
                   const CpAncestors *rest, int skip)
{
    CpAncestors next = { .at[0] = cp_manifest_ref(first) };

    for (int i = first ? 1 : 0;
         rest && i < c->depth && skip < CP_ANCESTORS_MAX; i++, skip++) {
        next.at[i] = cp_manifest_ref(rest->at[skip]);
    }
    for (int i = 0; i < CP_ANCESTORS_MAX; i++) {
        cp_manifest_unref(list->at[i]);
    }
    *list = next;
}

/* If the list has only one entry, look for that one's parent in the store. */
static CpManifest *second_of(CpChooser *c, CpAncestors *list)
{
    if (list->at[0] && !list->at[1] && list->at[0]->parent != CP_NO_ID) {
        list->at[1] = cp_store_get(c->store, list->at[0]->parent, NULL);
    }
    return list->at[1];
}

void cp_chooser_init(CpChooser *c, CpStore *store, int64_t keep)
{
    *c = (CpChooser) {
        .store = store,
        .depth = CLAMP(keep, 2, CP_ANCESTORS_MAX),
    };
}

bool cp_chooser_in_retry_window(const CpChooser *c, int64_t now_ns)
{
    return c->tried.at[0] && now_ns < c->retry_until_ns;
}

void cp_chooser_taken(CpChooser *c, CpManifest *manifest, int64_t now_ns)
{
    assign(c, &c->present, manifest, &c->present, 0);
    c->taken_since = true;
    if (!cp_chooser_in_retry_window(c, now_ns)) {
        assign(c, &c->tried, NULL, NULL, 0);
    }
}

void cp_chooser_restart(CpChooser *c, CpManifest *manifest)
{
    assign(c, &c->present, manifest, NULL, 0);
    assign(c, &c->at_heartbeat, NULL, NULL, 0);
    assign(c, &c->tried, NULL, NULL, 0);
}

void cp_chooser_heartbeat(CpChooser *c)
{
    if (c->at_heartbeat.at[0] != c->present.at[0]) {
        assign(c, &c->at_heartbeat, NULL, &c->present, 0);
    }
}

static bool allowed(const CpManifest *manifest, int64_t floor)
{
    return manifest && manifest->id >= floor;
}

CpManifest *cp_chooser_choose(CpChooser *c, CpCrash crash, int64_t floor,
                              int64_t now_ns)
{
    bool again = c->tried.at[0] &&
                 (!c->taken_since || cp_chooser_in_retry_window(c, now_ns));
    CpAncestors *list = &c->present;
    int64_t until_ns;
    int index = 1;

    if (again) {
        list = &c->tried;
    } else if (crash == CP_CRASH_HEARTBEAT &&
               allowed(c->at_heartbeat.at[0], floor)) {
        list = &c->at_heartbeat;
    }
    /* With no usable second, take the newest, unless this is a retry. */
    if (!allowed(second_of(c, list), floor)) {
        if (again || !allowed(list->at[0], floor)) {
            return NULL;
        }
        index = 0;
    }
    assign(c, &c->tried, NULL, list, index);
    assign(c, &c->present, NULL, &c->tried, 0);
    assign(c, &c->at_heartbeat, NULL, &c->tried, 0);
    c->taken_since = false;

    /* A second run may be slower, so allow half as long again as the first. */
    until_ns = now_ns + (now_ns - c->tried.at[0]->guest_ns) / 2;
    c->retry_until_ns = again ? MAX(c->retry_until_ns, until_ns) : until_ns;
    return cp_manifest_ref(c->tried.at[0]);
}
