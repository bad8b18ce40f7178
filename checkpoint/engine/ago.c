/*
 * load-cp's ago: finding the newest ancestor that is old enough
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/store/maintenance.h"
#include "cp/util/duration.h"
#include "qapi/error.h"
#include "background.h"
#include "internal.h"

typedef struct Search {
    CpStore *store;
    int64_t from; /* the VM's parent; CP_NO_ID for the store's newest */
    int64_t now_us;
    int64_t age_us;

    CpManifest *found;
    Error *err;
} Search;

/* @oldest is the one that came closest, or NULL. */
static void explain(Search *s, const CpManifest *oldest)
{
    g_autofree char *wanted = cp_duration_format(s->age_us);
    g_autofree char *age = NULL;

    if (!oldest) {
        error_setg(&s->err, "Checkpoint %" PRId64 " of '%s' has been dropped "
                   "or is of a crash, and no ancestor of it is left", s->from,
                   cp_store_path(s->store));
        return;
    }
    age = cp_duration_format(s->now_us - MIN(oldest->time_us, s->now_us));
    error_setg(&s->err, "Neither checkpoint %" PRId64 " of '%s' nor an "
               "ancestor of it is %s old; the oldest is checkpoint %" PRId64
               ", from %s ago", s->from, cp_store_path(s->store), wanted,
               oldest->id, age);
}

/* A clock may have been set back, so no bisection would do. */
static void walk(Search *s, GArray *ancestry)
{
    g_autoptr(CpManifest) oldest = NULL;

    FOR_EACH_ELEMENT(const CpListed, listed, ancestry) {
        g_autoptr(CpManifest) manifest =
            cp_store_get_unless_pruned(s->store, listed, &s->err);

        if (s->err) {
            error_prepend(&s->err, "Checkpoint %" PRId64 " may be the one, but "
                          "cannot be read; name another by its id: ",
                          listed->id);
            return;
        }
        if (!manifest || cp_shows_crash(s->store, manifest)) {
            continue;
        }
        if (manifest->time_us <= s->now_us - s->age_us) {
            s->found = cp_store_get(s->store, listed->id, &s->err);
            if (s->found || !cp_store_was_pruned(s->store, listed->id)) {
                return;
            }
            g_clear_pointer(&s->err, error_free);
        } else if (!oldest || manifest->time_us <= oldest->time_us) {
            cp_manifest_unref(oldest);
            oldest = g_steal_pointer(&manifest);
        }
    }
    explain(s, oldest);
}

static void search(void *opaque)
{
    Search *s = opaque;
    g_autoptr(GArray) ancestry = NULL;

    if (s->from == CP_NO_ID) {
        g_autoptr(CpManifest) newest = cp_find_newest(s->store, &s->err);

        if (!newest) {
            return;
        }
        s->from = newest->id;
    }
    ancestry = cp_store_list_ancestry(s->store, s->from, &s->err);
    if (ancestry) {
        walk(s, ancestry);
    }
}

CpManifest *coroutine_fn cp_co_find_ago(CpStore *store, int64_t age_us,
                                        Error **errp)
{
    Search s = {
        .store = store,
        .from = cp_store_same(store, cp_history.parent_store)
                ? cp_history.parent : CP_NO_ID,
        .now_us = g_get_real_time(),
        .age_us = age_us,
    };

    if (cp_co_background(search, &s, errp)) {
        error_propagate(errp, s.err);
    }
    return s.found;
}
