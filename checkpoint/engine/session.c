/*
 * The session: its start and end, its interval, and where the VM comes from
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/util/duration.h"
#include "qapi/clone-visitor.h"
#include "qapi/error.h"
#include "qapi/qapi-visit-checkpoint.h"
#include "qemu/timer.h"
#include "internal.h"

#define DEFAULT_INTERVAL_MS 2000
#define DEFAULT_MAX_PAUSE_MS 2
#define DEFAULT_KEEP_IN_MEMORY 8
/* Indexing so many chunks of a store takes a few dozen milliseconds. */
#define INDEXED_AT_FIRST (1 << 20)
#define LIMIT_MS INT32_MAX

CpHistory cp_history;
static CpSession *current;

CpSession *cp_session(void)
{
    return current;
}

bool cp_active(void)
{
    return current && !current->protocol->refusal;
}

bool cp_check_active(Error **errp)
{
    if (!cp_active()) {
        error_setg(errp, "%s", current ? current->protocol->refusal :
                               "Checkpointing is off; use start-cp first");
    }
    return cp_active();
}

void *cp_session_set(const char *key, void *state, GDestroyNotify destroy)
{
    g_datalist_set_data_full(&current->states, key, state, destroy);
    return state;
}

void *cp_session_get(const char *key)
{
    return current ? g_datalist_get_data(&current->states, key) : NULL;
}

static void replace_store(CpStore **where, CpStore *store)
{
    g_autoptr(CpStore) old = *where;

    *where = store ? cp_store_ref(store) : NULL;
}

int64_t cp_parent_id(void)
{
    return cp_store_same(cp_history.store, cp_history.parent_store)
           ? cp_history.parent : CP_NO_ID;
}

void cp_descend_from(CpStore *store, CpManifest *manifest)
{
    replace_store(&cp_history.parent_store, store);
    cp_history.parent = manifest ? manifest->id : CP_NO_ID;
    g_clear_pointer(&cp_history.parent_maps, g_hash_table_unref);
    cp_history.parent_maps = manifest ? g_hash_table_ref(manifest->maps) : NULL;
    if (current) {
        g_autoptr(CpManifest) old = g_steal_pointer(&current->base);

        current->continuous = false;
        /* Without a pin, a prune could take chunks that the next one reuses. */
        if (manifest && manifest->pin && current->tracking &&
            cp_store_same(store, current->store)) {
            current->base = cp_manifest_ref(manifest);
        }
    } else if (store) {
        replace_store(&cp_history.store, store);
    }
}

void cp_note_replaced(void)
{
    cp_descend_from(NULL, NULL);
    if (current) {
        current->unsaved = true;
        if (current->capture) {
            current->capture->replaced = true;
        }
        cp_overlap_note_replaced();
    }
    NOTIFY_LISTENERS(replaced);
}

void cp_share_cores(bool running)
{
    int threads = MIN(running ? cp_vm_spare_cores() : cp_host_cores(),
                      CP_WRITER_THREADS_MAX);

    if (threads > current->threads) {
        current->threads += cp_room_threads(threads - current->threads);
    }
    cp_writer_set_threads(current->writer, MIN(threads, current->threads));
}

void cp_note_running(void)
{
    NOTIFY_LISTENERS(running);
    if (current && current->capture) {
        cp_share_cores(true);
    }
    if (cp_active()) {
        current->unsaved = true;
        current->due_ns = MAX(current->due_ns,
                              qemu_clock_get_ns(QEMU_CLOCK_REALTIME));
        cp_loop_wake();
    }
}

static void start_interval_at(int64_t start_ns)
{
    current->due = false;
    current->due_ns = start_ns + current->status->interval * SCALE_MS;
    if (current->status->interval) {
        timer_mod(current->timer, current->due_ns);
    } else {
        timer_del(current->timer);
    }
}

void cp_restart_interval(void)
{
    start_interval_at(qemu_clock_get_ns(QEMU_CLOCK_REALTIME));
}

void cp_next_interval(void)
{
    start_interval_at(MAX(current->due_ns,
                          qemu_clock_get_ns(QEMU_CLOCK_REALTIME) -
                          current->status->interval * SCALE_MS));
}

static void interval_over(void *unused)
{
    bool skip = cp_vm_migrating();

    FOR_EACH_LISTENER(l, skips_periodic) {
        skip |= l->skips_periodic();
    }
    if (skip) {
        cp_restart_interval();
    } else {
        current->due = true;
        cp_loop_wake();
    }
}

static bool check_interval(int64_t ms, Error **errp)
{
    if (ms < 0 || ms > LIMIT_MS) {
        error_setg(errp, "interval must be 0 to %d milliseconds", LIMIT_MS);
        return false;
    }
    return true;
}

static bool check_count(const char *name, bool given, int64_t count,
                        Error **errp)
{
    if (given && count < 1) {
        error_setg(errp, "%s must be at least 1", name);
        return false;
    }
    return true;
}

static bool read_rules(const CpStartOptions *opts, CpRules *rules, Error **errp)
{
    *rules = (CpRules) {
        .last = opts->keep,
        .periods[CP_MINUTE] = opts->keep_minutely,
        .periods[CP_HOUR] = opts->keep_hourly,
        .periods[CP_DAY] = opts->keep_daily,
    };
    if (!check_count("keep", opts->has_keep, opts->keep, errp) ||
        !check_count("keep-minutely", opts->has_keep_minutely,
                     opts->keep_minutely, errp) ||
        !check_count("keep-hourly", opts->has_keep_hourly, opts->keep_hourly,
                     errp) ||
        !check_count("keep-daily", opts->has_keep_daily, opts->keep_daily,
                     errp) ||
        (opts->keep_within &&
         !cp_duration_parse("keep-within", opts->keep_within, false,
                            &rules->within_us, errp))) {
        return false;
    }
    if (!opts->store && !rules->last && !cp_rules_by_age(rules)) {
        rules->last = DEFAULT_KEEP_IN_MEMORY;
    }
    return true;
}

static bool check_options(const CpStartOptions *opts, Error **errp)
{
    CpRules rules;

    if (current) {
        error_setg(errp, "Checkpoints already go to '%s'; use stop-cp first",
                   cp_store_path(current->store));
    } else if (opts->has_interval && !check_interval(opts->interval, errp)) {
        return false;
    } else if (!check_count("count", opts->has_count, opts->count, errp) ||
               !read_rules(opts, &rules, errp)) {
        return false;
    } else if (opts->has_max_pause &&
               !(opts->max_pause >= 0 && opts->max_pause <= LIMIT_MS)) {
        error_setg(errp, "max-pause must be 0 to %d milliseconds", LIMIT_MS);
    } else {
        return LISTENERS_AGREE(check_start, opts, errp);
    }
    return false;
}

static CpStatus *reset_status(const CpStartOptions *opts, const CpRules *rules)
{
    CpStatus *status = &cp_history.status;

    qapi_free_CpInfo(status->last);
    g_free(status->error);
    g_free(status->keep_within);
    *status = (CpStatus) {
        .has_interval = true,
        .interval = opts->has_interval ? opts->interval : DEFAULT_INTERVAL_MS,
        .has_max_pause = opts->has_max_pause,
        .max_pause = opts->has_max_pause ? opts->max_pause
                                         : DEFAULT_MAX_PAUSE_MS,
        .has_count = opts->has_count,
        .count = opts->count,
        .has_keep = rules->last > 0,
        .keep = rules->last,
        .keep_within = g_strdup(opts->keep_within),
        .has_keep_minutely = opts->has_keep_minutely,
        .keep_minutely = opts->keep_minutely,
        .has_keep_hourly = opts->has_keep_hourly,
        .keep_hourly = opts->keep_hourly,
        .has_keep_daily = opts->has_keep_daily,
        .keep_daily = opts->keep_daily,
    };
    return status;
}

/* Takes the reference to @store. */
static void session_begin(CpStore *store, const CpStartOptions *opts)
{
    CpRules rules;

    read_rules(opts, &rules, &error_abort);
    replace_store(&cp_history.store, store);
    current = g_new0(CpSession, 1);
    current->store = store;
    current->writer = cp_writer_new(store);
    cp_writer_index_gradually(current->writer, INDEXED_AT_FIRST);
    if (cp_history.parent_maps && cp_parent_id() != CP_NO_ID) {
        cp_writer_set_parent(current->writer, cp_history.parent_maps);
    }
    current->threads = 1;
    current->announced = cp_store_announce_writer(store);
    current->worker = cp_worker_new();
    current->protocol = &cp_solo_protocol;
    current->status = reset_status(opts, &rules);
    current->lost = g_hash_table_new_full(g_str_hash, g_str_equal, g_free,
                                          NULL);
    current->timer = timer_new_ns(QEMU_CLOCK_REALTIME, interval_over, NULL);
    if (rules.last || cp_rules_by_age(&rules)) {
        current->keep = cp_keep_new(store, &rules);
    }
    if (!opts->has_compare_bytes || opts->compare_bytes) {
        cp_writer_compare_bytes(current->writer);
    }
    cp_secret_note_start(current, opts);
    NOTIFY_LISTENERS(started, current, opts);
}

void coroutine_fn cp_session_end(void)
{
    g_autofree CpSession *session = g_steal_pointer(&current);

    timer_free(session->timer);
    g_datalist_clear(&session->states);
    qapi_free_CpMachine(session->rolled_back_to);
    g_hash_table_unref(session->lost);
    cp_worker_free(session->worker);
    g_clear_pointer(&session->syncer, cp_worker_free);
    cp_writer_free(session->writer);
    cp_pin_unref(session->announced);
    cp_manifest_unref(session->base);
    /* Last, since a checkpoint that is still pinned would keep its space. */
    if (session->keep) {
        cp_keep_end(session->keep);
    }
    cp_store_unref(session->store);
}

/* Not in the coroutine, since finding the secret walks the block graph. */
static void open_session(void *opaque)
{
    CpRequest *req = opaque;
    const CpStartOptions *opts = req->options;
    g_autoptr(GBytes) secret = NULL;
    CpStore *store = cp_secret_for_start(opts, &secret, &req->err)
                     ? cp_store_create(opts->store, secret, &req->err) : NULL;

    if (store) {
        session_begin(store, opts);
    }
}

void coroutine_fn cp_serve_start(CpRequest *req)
{
    if (check_options(req->options, &req->err) &&
        cp_capture_co_check(&req->err)) {
        cp_co_call(open_session, req);
    }
    if (!req->err && cp_active()) {
        cp_take_first();
    }
}

void coroutine_fn cp_serve_set(CpRequest *req)
{
    const CpSetOptions *opts = req->options;

    if (check_interval(opts->interval, &req->err) &&
        cp_check_active(&req->err)) {
        current->status->interval = opts->interval;
        cp_restart_interval();
    }
}

CpStatus *cp_status(void)
{
    CpStatus *status = QAPI_CLONE(CpStatus, &cp_history.status);
    CpStore *store = cp_history.store;

    status->active = status->has_io_uring = current;
    status->io_uring = current && cp_writer_uses_io_uring(current->writer);
    status->in_memory = store && cp_store_in_memory(store);
    status->encrypted = store && cp_store_is_encrypted(store);
    if (store && !status->in_memory) {
        status->store = g_strdup(cp_store_path(store));
    }
    status->parent = cp_parent_id();
    status->has_parent = status->parent != CP_NO_ID;
    status->load = QAPI_CLONE(CpLoadInfo, cp_history.load);
    NOTIFY_LISTENERS(status, status);
    return status;
}
