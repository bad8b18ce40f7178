/*
 * Around a load: finding the checkpoint, planning, and the aftermath
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/util/duration.h"
#include "qapi/error.h"
#include "system/runstate.h"
#include "internal.h"

/* An image that keeps changing must not hold up a load for ever. */
#define MAX_SLOW_WORK 256

CpLoadOptions *cp_startup_load;

/* One load, which may take several turns of the main loop */
typedef struct Attempt {
    const CpRequest *req;
    CpStore *store;
    CpManifest *manifest;
    GBytes *secret;
    int64_t age_us; /* for ago */
    Error *err;

    /* The work that the next turn waits for, if any, and whose it is */
    void *slow_work;
    const CpLoadOps *slow_part;
    int slow_work_left;
} Attempt;

static bool open_store(Attempt *a, Error **errp)
{
    const CpLoadOptions *opts = a->req->options;

    if (opts->has_id && opts->label) {
        error_setg(errp, "Give an id or a label, not both");
        return false;
    }
    if (opts->ago && (opts->has_id || opts->label)) {
        error_setg(errp, "Give ago or %s, not both",
                   opts->label ? "a label" : "an id");
        return false;
    }
    if (opts->ago &&
        !cp_duration_parse("ago", opts->ago, true, &a->age_us, errp)) {
        return false;
    }
    if (a->req->from_guest && cp_was_lost(opts->label)) {
        error_setg(errp, "That checkpoint could not be written");
        return false;
    }
    if (!cp_secret_for_load(opts->key_secret, &a->secret, errp)) {
        return false;
    }
    if (opts->store) {
        a->store = cp_store_open(opts->store, a->secret, errp);
    } else if (cp_history.store) {
        a->store = cp_store_ref(cp_history.store);
    } else {
        error_setg(errp, "There is no current store; name one with store=");
    }
    return a->store;
}

static CpManifest *find_checkpoint(Attempt *a, Error **errp)
{
    const CpLoadOptions *opts = a->req->options;

    if (opts->label) {
        return cp_store_find(a->store, opts->label, errp);
    }
    /* A guest means its own latest; the store's newest may be another VM's. */
    if (a->req->from_guest) {
        return cp_session() && cp_session()->base
               ? cp_manifest_ref(cp_session()->base)
               : cp_store_get(a->store, cp_parent_id(), errp);
    }
    return opts->has_id ? cp_store_get(a->store, opts->id, errp)
                        : cp_find_newest(a->store, errp);
}

static bool plan(CpLoad *load, GBytes *secret, Error **errp)
{
    CpSession *session = cp_session();
    bool same_store = session && cp_store_same(load->store, session->store);

    cp_secret_plan_load(load, secret);
    load->going_back = same_store || cp_store_in_memory(load->store);
    if (same_store && !runstate_check(RUN_STATE_PRELAUNCH)) {
        load->base = session->base;
    }
    return LISTENERS_AGREE(plan_load, load, errp);
}

static bool find_slow_work(Attempt *a, const CpLoad *load)
{
    if (!runstate_is_running() || a->slow_work_left-- <= 0) {
        return false;
    }
    for (int i = 0; cp_load_parts[i] && !a->slow_work; i++) {
        a->slow_part = cp_load_parts[i];
        if (a->slow_part->find_slow_work) {
            a->slow_work = a->slow_part->find_slow_work(load);
        }
    }
    return a->slow_work;
}

static void load_planned(CpLoad *load, Error **errp)
{
    CpSession *session = cp_session();
    g_autoptr(CpLoadInfo) info = g_new0(CpLoadInfo, 1);
    bool rebooted;

    load->info = info;
    if (!cp_load(load, &rebooted, errp)) {
        if (session && load->touched) {
            g_clear_pointer(&session->base, cp_manifest_unref);
        }
        error_prepend(errp, "Cannot load checkpoint %" PRId64 " of '%s': ",
                      load->manifest->id, cp_store_path(load->store));
        return;
    }

    qapi_free_CpLoadInfo(cp_history.load);
    cp_history.load = g_steal_pointer(&info);
    if (!load->going_back) {
        cp_secret_note_load(load->store);
    }
    load->base = load->ram_base = NULL;
    cp_descend_from(load->store, load->manifest);
    if (session) {
        session->unsaved = runstate_is_running() || rebooted;
        cp_note_lost(NULL, false);
        cp_restart_interval();
    }
    NOTIFY_LISTENERS(loaded, load);
    cp_vcpus_unpark();
}

/* Each turn plans anew, since other commands have run since the last. */
static void take_turn(Attempt *a)
{
    CpLoad load = {
        .req = a->req,
        .opts = a->req->options,
        .store = a->store,
        .manifest = cp_manifest_ref(a->manifest),
    };

    if (plan(&load, a->secret, &a->err) && !find_slow_work(a, &load)) {
        load_planned(&load, &a->err);
    }
    cp_manifest_unref(load.manifest);
}

/* Not in the coroutine, since finding the secret walks the block graph. */
static void open_for_ago(void *opaque)
{
    Attempt *a = opaque;

    open_store(a, &a->err);
}

static void find_and_load(void *opaque)
{
    Attempt *a = opaque;

    if (!a->manifest && !a->err && open_store(a, &a->err)) {
        a->manifest = find_checkpoint(a, &a->err);
    }
    if (a->manifest) {
        take_turn(a);
    }
    if (!a->slow_work) {
        cp_answer(a->manifest ? a->manifest->id : CP_NO_ID, a->err);
    }
}

void coroutine_fn cp_serve_load(CpRequest *req)
{
    const CpLoadOptions *opts = req->options;
    Attempt a = { .req = req, .slow_work_left = MAX_SLOW_WORK };

    if (opts->ago) {
        cp_co_call(open_for_ago, &a);
        a.manifest = a.err ? NULL : cp_co_find_ago(a.store, a.age_us, &a.err);
    }
    for (cp_co_call(find_and_load, &a); a.slow_work;
         cp_co_call(find_and_load, &a)) {
        /* After a failure, the load itself meets the error, and reports it. */
        if (!a.slow_part->do_slow_work(g_steal_pointer(&a.slow_work))) {
            a.slow_work_left = 0;
        }
    }
    cp_manifest_unref(a.manifest);
    cp_store_unref(a.store);
    g_bytes_unref(a.secret);
}

bool cp_load_manifest(const CpRequest *req, CpManifest *manifest, Error **errp)
{
    Attempt a = {
        .req = req, .store = cp_history.store, .manifest = manifest,
    };

    cp_secret_for_load(NULL, &a.secret, &error_abort);
    take_turn(&a);
    g_bytes_unref(a.secret);
    error_propagate(errp, a.err);
    return !a.err;
}
