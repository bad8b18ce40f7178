/*
 * query-cp-list, and HMP's "info cp-list"
 *
 * A thread reads the store.  The monitor then needs the BQL for a time that
 * grows with the answer, so neither command gives a long one unasked.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hmp.h"
#include "cp/checkpoint/engine/background.h"
#include "cp/checkpoint/engine/engine.h"
#include "cp/checkpoint/listing/listing.h"
#include "monitor/hmp.h"
#include "monitor/monitor.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-checkpoint.h"
#include "qapi/qapi-visit-checkpoint.h"
#include "qapi/qobject-input-visitor.h"
#include "qobject/qdict.h"

#define QMP_MOST_UNASKED 10000
#define HMP_DEFAULT_ROWS 1000

typedef struct Query {
    CpStore *store;
    const CpListOptions *opts;
    CpListEntryList *entries;
    Error *err;
} Query;

typedef struct Info {
    CpStore *store;
    int64_t rows;
    Monitor *mon;
    bool suspended;
    GString *text;
    Error *err;
} Info;

/* NULL without an error if it has been pruned meanwhile. */
static CpListEntry *read_entry(CpListing *listing, const CpListed *listed,
                               Error **errp)
{
    g_autoptr(JSONWriter) json = json_writer_new(false);
    CpListEntry *entry = NULL;
    Visitor *v = cp_json_listed(json, listing, listed)
        ? qobject_input_visitor_new_str(json_writer_get(json), NULL, errp)
        : NULL;

    if (v) {
        visit_type_CpListEntry(v, NULL, &entry, errp);
        visit_free(v);
    }
    return entry;
}

static void run_query(void *opaque)
{
    Query *q = opaque;
    const CpListOptions *opts = q->opts;
    g_autoptr(CpListing) listing =
        cp_listing_new(q->store, cp_kept_overlays(q->store), &q->err);
    CpListEntryList **tail = &q->entries;

    if (!listing) {
        return;
    }
    cp_listing_narrow(listing, opts->has_before ? opts->before : CP_ID_LIMIT,
                      opts->has_limit ? opts->limit : CP_ID_LIMIT);
    if (!opts->has_limit && listing->shown->len > QMP_MOST_UNASKED) {
        error_setg(&q->err, "Listing %u checkpoints at once would hold up the "
                   "guest; give a limit, and page back with before",
                   listing->shown->len);
        return;
    }
    FOR_EACH_ELEMENT(const CpListed, listed, listing->shown) {
        CpListEntry *entry = read_entry(listing, listed, &q->err);

        if (entry) {
            QAPI_LIST_APPEND(tail, entry);
        } else if (q->err) {
            g_clear_pointer(&q->entries, qapi_free_CpListEntryList);
            return;
        }
    }
}

CpListEntryList *coroutine_fn qmp_query_cp_list(CpListOptions *opts,
                                                Error **errp)
{
    g_autoptr(CpStore) store = cp_history.store ? cp_store_ref(cp_history.store)
                                                : NULL;
    Query q = { store, opts };

    if (opts->has_limit && opts->limit < 1) {
        error_setg(errp, "limit must be at least 1");
    } else if (store && cp_co_background(run_query, &q, errp)) {
        error_propagate(errp, q.err);
    }
    return q.entries;
}

static void format_info(void *opaque)
{
    Info *info = opaque;
    g_autoptr(CpListing) listing =
        cp_listing_new(info->store, cp_kept_overlays(info->store), &info->err);

    if (!listing) {
        return;
    }
    cp_listing_narrow(listing, CP_ID_LIMIT, info->rows);
    cp_table_of_checkpoints(listing, info->text);
    if (listing->shown->len < listing->list->len) {
        g_string_append_printf(info->text, "These are the newest %u of %u; "
                               "'info cp-list %u' shows all\n",
                               listing->shown->len, listing->list->len,
                               listing->list->len);
    }
}

static void print_info(void *opaque)
{
    g_autofree Info *info = opaque;

    if (info->err) {
        monitor_printf(info->mon, "Error: %s\n", error_get_pretty(info->err));
        error_free(info->err);
    }
    monitor_puts(info->mon, info->text->str);
    if (info->suspended) {
        monitor_resume(info->mon);
    }
    g_string_free(info->text, true);
    cp_store_unref(info->store);
}

void hmp_info_cp_list(Monitor *mon, const QDict *qdict)
{
    int64_t rows = qdict_get_try_int(qdict, "count", HMP_DEFAULT_ROWS);
    Info *info;

    if (rows < 1) {
        monitor_printf(mon, "Error: count must be at least 1\n");
        return;
    }
    if (!cp_history.store) {
        monitor_printf(mon, "There is no current store\n");
        return;
    }
    info = g_new(Info, 1);
    *info = (Info) {
        .store = cp_store_ref(cp_history.store),
        .rows = rows,
        .mon = mon,
        .suspended = monitor_suspend(mon) == 0,
        .text = g_string_new(NULL),
    };
    if (!cp_background(format_info, print_info, info, &info->err)) {
        print_info(info);
    } else if (!info->suspended) {
        /* human-monitor-command wants the output when we return. */
        cp_background_drain();
    }
}
