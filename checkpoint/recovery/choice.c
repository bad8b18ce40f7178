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
#include "cp/checkpoint/store/maintenance.h"
#include "internal.h"

#define ANCESTORS_MAX 8

/* Some ancestors of the VM, the newest first, and NULL after the last. */
typedef struct Ancestors {
    CpManifest *at[ANCESTORS_MAX]; /* their pins outlast the keep option */
} Ancestors;

struct CpChooser {
    CpStore *store;
    int depth; /* how many ancestors it remembers */
    Ancestors present;
    /* As of the last heartbeat: any later one may show a guest that hangs. */
    Ancestors at_heartbeat;

    /* From the checkpoint that was last chosen on; none if that has worked */
    Ancestors tried;
    bool taken_since;
    int64_t retry_until_ns;
};

/* Make @list be @first, unless that is NULL, and then @rest from @skip on. */
static void assign(CpChooser *c, Ancestors *list, CpManifest *first,
                   const Ancestors *rest, int skip)
{
    Ancestors next = { .at[0] = cp_manifest_ref(first) };

    for (int i = first ? 1 : 0;
         rest && i < c->depth && skip < ANCESTORS_MAX; i++, skip++) {
        next.at[i] = cp_manifest_ref(rest->at[skip]);
    }
    for (int i = 0; i < ANCESTORS_MAX; i++) {
        cp_manifest_unref(list->at[i]);
    }
    *list = next;
}

/* If the list has only one entry, look for that one's parent in the store. */
static CpManifest *second_of(CpChooser *c, Ancestors *list)
{
    if (list->at[0] && !list->at[1] && list->at[0]->parent != CP_NO_ID) {
        list->at[1] = cp_store_get(c->store, list->at[0]->parent, NULL);
    }
    return list->at[1];
}

/* The same, but across the gaps that thinning out has left. */
static CpManifest *second_across_gaps(CpChooser *c, Ancestors *list)
{
    g_autoptr(GArray) line = second_of(c, list) ? NULL :
        cp_store_list_ancestry(c->store, list->at[0]->parent, NULL);

    for (unsigned i = 0; line && i < line->len && !list->at[1]; i++) {
        list->at[1] = cp_store_get(c->store,
                                   g_array_index(line, CpListed, i).id, NULL);
    }
    return list->at[1];
}

CpChooser *cp_chooser_new(CpStore *store, int64_t keep)
{
    CpChooser *c = g_new0(CpChooser, 1);

    c->store = store;
    c->depth = CLAMP(keep, 2, ANCESTORS_MAX);
    return c;
}

void cp_chooser_free(CpChooser *c)
{
    cp_chooser_restart(c, NULL);
    g_free(c);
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
    Ancestors *list = &c->present;
    int64_t until_ns;
    int index = 1;

    if (again) {
        list = &c->tried;
    } else if (crash == CP_CRASH_HEARTBEAT &&
               allowed(c->at_heartbeat.at[0], floor)) {
        list = &c->at_heartbeat;
    }
    /* With no usable second, take the newest, unless this is a retry. */
    if (!allowed(again ? second_across_gaps(c, list) : second_of(c, list),
                 floor)) {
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
