/*
 * From start-cp to stop-cp: keeping to the interval, and taking checkpoints
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/recovery.h"
#include "cp/block/disks.h"
#include "cp/checkpoint/format/format.h"
#include "cp/target/target.h"
#include "qapi/error.h"
#include "qapi/qapi-events-checkpoint.h"
#include "qemu/error-report.h"
#include "system/runstate.h"
#include "internal.h"
#include "load.h"
#include "worker.h"

#define DEFAULT_INTERVAL_MS 2000
#define DEFAULT_MAX_PAUSE_MS 2
#define DEFAULT_KEEP_IN_MEMORY 8
#define MEMBER_DEADLINE_US 200000
#define LIMIT_MS INT32_MAX

static void start_interval_at(int64_t start_ns)
{
    cp_engine.due = false;
    cp_engine.due_ns = start_ns + cp_engine.status.interval * SCALE_MS;
    if (cp_engine.writer && cp_engine.status.interval) {
        timer_mod(cp_engine.timer, cp_engine.due_ns);
    }
}

void cp_restart_interval(void)
{
    start_interval_at(qemu_clock_get_ns(QEMU_CLOCK_REALTIME));
}

/* Being a little late does not add up, and being very late causes no burst. */
static void next_interval(void)
{
    start_interval_at(MAX(cp_engine.due_ns,
                          qemu_clock_get_ns(QEMU_CLOCK_REALTIME) -
                          cp_engine.status.interval * SCALE_MS));
}

void cp_interval_over(void *opaque)
{
    if (cp_machine_migrating() || cp_recovery_on_probation()) {
        cp_restart_interval();
    } else {
        cp_engine.due = true;
        cp_loop_wake();
    }
}

static void coroutine_fn end_session(void)
{
    timer_del(cp_engine.timer);
    cp_engine.due = false;
    cp_capture_stop();
    cp_recovery_stop();
    g_clear_pointer(&cp_engine.member, g_free);
    g_clear_pointer(&cp_engine.lost, g_hash_table_unref);
    cp_load_forget();
    g_clear_pointer(&cp_engine.worker, cp_worker_free);
    g_clear_pointer(&cp_engine.writer, cp_writer_free);
    g_clear_pointer(&cp_engine.announced, cp_pin_unref);
    g_clear_pointer(&cp_engine.base, cp_manifest_unref);
    if (cp_engine.keep) {
        cp_keep_end(g_steal_pointer(&cp_engine.keep));
    }
}

static void report_completed(const CpManifest *m)
{
    CpStatus *status = &cp_engine.status;

    qapi_free_CpInfo(status->last);
    status->last = g_new(CpInfo, 1);
    *status->last = (CpInfo) {
        .id = m->id,
        .has_parent = m->parent != CP_NO_ID,
        .parent = m->parent,
        .label = g_strdup(m->label),
        .pause_us = m->pause_us,
        .dirty_pages = m->dirty_pages,
        .dirty_blocks = m->dirty_blocks,
        .stored_bytes = m->stored_bytes,
        .write_us = m->write_us,
    };
    /* A mean that follows the last eight or so. */
    if (status->completed++) {
        int64_t us = m->time_us - cp_engine.last_time_us;

        status->interval_us += status->has_interval_us
                               ? (us - status->interval_us) / 8 : us;
        status->has_interval_us = true;
    }
    cp_engine.last_time_us = m->time_us;
    status->stored_bytes += m->stored_bytes;
    status->longest_pause_us = MAX(status->longest_pause_us, m->pause_us);
    g_clear_pointer(&status->error, g_free);
    qapi_event_send_cp_completed(status->last);
}

static void report_failed(const Error *err)
{
    CpStatus *status = &cp_engine.status;

    /* People at HMP get no events.  Tell them, but not at every interval. */
    if (!status->error && !cp_engine.serving && !cp_engine.member) {
        warn_report("Checkpoint failed: %s", error_get_pretty(err));
    }
    status->failed++;
    g_free(status->error);
    status->error = g_strdup(error_get_pretty(err));
    qapi_event_send_cp_failed(status->error);
}

bool cp_was_lost(const char *label)
{
    return cp_engine.lost && g_hash_table_contains(cp_engine.lost, label ?: "");
}

void cp_note_lost(const char *label, bool lost)
{
    if (cp_engine.lost && lost) {
        g_hash_table_add(cp_engine.lost, g_strdup(label ?: ""));
    } else if (cp_engine.lost) {
        g_hash_table_remove(cp_engine.lost, label ?: "");
    }
}

static void captured(int64_t id)
{
    /* Whoever gets this id will count on it, though it may yet fail. */
    if (cp_engine.serving && cp_engine.serving->type == CP_REQUEST_TAKE) {
        cp_note_lost(cp_engine.capture->manifest->label, true);
        cp_note_lost(NULL, true);
    }
    /* Only stop-cp waits for more. */
    if (cp_engine.serving && cp_engine.serving->type != CP_REQUEST_STOP) {
        cp_answer(id, NULL);
    }
}

static void captured_crash(int64_t id)
{
    cp_engine.capture->machine->crash = g_strdup(CpCrash_str(cp_engine.crash));
}

/*
 * The last quarter of the interval is left for syncing.  A periodic checkpoint
 * that begins late has that much less time, so that the next is on time again.
 */
static int64_t deadline(void)
{
    int64_t interval_us = cp_engine.status.interval * 1000;

    /* In memory, it is the time of a rollback that counts. */
    if (!QSIMPLEQ_EMPTY(&cp_engine.requests) || cp_engine.crashed_at ||
        cp_store_in_memory(cp_engine.store)) {
        return 0;
    }
    /* The other members wait for this one. */
    if (cp_engine.member) {
        return g_get_monotonic_time() + MEMBER_DEADLINE_US;
    }
    if (!interval_us) {
        return CP_NO_DEADLINE;
    }
    return (cp_engine.serving ? g_get_monotonic_time() + interval_us
                              : cp_engine.due_ns / SCALE_US) - interval_us / 4;
}

/* Once it is done, the VM descends from @manifest. */
static CpCaptureResult coroutine_fn capture(CpManifest *manifest, bool of_crash,
                                            Error **errp)
{
    CpCapture cap = {
        .store = cp_engine.store,
        .writer = cp_engine.writer,
        .worker = cp_engine.worker,
        .base = cp_engine.base,
        .continuous = cp_engine.base && cp_engine.continuous,
        .max_pause_us = cp_engine.status.max_pause * 1000,
        .interval_us = cp_engine.status.interval * 1000,
        .deadline = deadline(),
        .patient = !of_crash && QSIMPLEQ_EMPTY(&cp_engine.requests) &&
                   (!cp_engine.serving || cp_engine.serving->from_guest ||
                    cp_engine.member),
        .cancelled = cp_engine.crashed_at && !of_crash,
        .captured = of_crash ? captured_crash : captured,
        .group = cp_engine.member ? &cp_member_ops : NULL,
        .manifest = manifest,
    };
    CpCaptureResult result;

    cp_engine.base = NULL;
    manifest->parent = cp_parent_id();
    cp_engine.unsaved = runstate_is_running();
    cp_engine.capture = &cap;
    result = cp_journal_check(errp) ? cp_capture(&cap, errp)
                                    : CP_CAPTURE_FAILED;
    if (cp_engine.keep && result == CP_CAPTURE_DONE) {
        cp_keep_add(cp_engine.keep, manifest, !of_crash, cp_engine.worker);
    } else if (cp_engine.keep && result == CP_CAPTURE_FAILED) {
        cp_keep_make_room(cp_engine.keep);
    }
    cp_engine.capture = NULL;
    cp_engine.base = (CpManifest *)cap.base;

    if (result == CP_CAPTURE_DONE) {
        /* It may have been stopped between the beginning and the instant. */
        if (!runstate_is_live(runstate_get()) &&
            qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL) == manifest->guest_ns) {
            cp_engine.unsaved = false;
        }
        if (!of_crash) {
            cp_recovery_note_taken(manifest);
        }
        cp_note_lost(manifest->label, false);
        cp_note_lost(NULL, false);
        cp_descend_from(cp_engine.store, cp_manifest_ref(manifest));
        cp_engine.continuous = true;
    } else {
        cp_engine.unsaved = true;
    }
    if (cap.outdated) {
        cp_descend_from(NULL, NULL);
        cp_recovery_note_loaded(NULL);
        cp_engine.unsaved = true;
    }
    return result;
}

static void note_durable(void *unused)
{
    cp_overlays_note_saved(cp_engine.store);
}

static CpCaptureResult coroutine_fn try_capture(const char *label, Error **errp)
{
    g_autoptr(CpManifest) manifest = cp_manifest_new();
    CpCaptureResult result;

    manifest->label = g_strdup(label);
    result = capture(manifest, false, errp);
    if (result == CP_CAPTURE_DONE) {
        report_completed(manifest);
    }
    if (cp_engine.continuous && result == CP_CAPTURE_DONE &&
        !cp_store_in_memory(cp_engine.store) && cp_overlays_exist()) {
        cp_co_call(note_durable, NULL);
    }
    return result;
}

int64_t coroutine_fn cp_take_crashed(void)
{
    g_autoptr(CpManifest) manifest = cp_manifest_new();
    Error *err = NULL;

    if (!cp_engine.writer || cp_store_in_memory(cp_engine.store)) {
        return CP_NO_ID;
    }
    manifest->label = g_strdup(CP_CRASH_LABEL);
    if (capture(manifest, true, &err) == CP_CAPTURE_DONE) {
        return manifest->id;
    }
    if (err) {
        warn_reportf_err(err, "The crashed guest's state cannot be kept: ");
    }
    return CP_NO_ID;
}

void coroutine_fn cp_take(const char *label)
{
    g_autofree char *label_copy = g_strdup(label);
    CpCaptureResult result;
    Error *err = NULL;

    do {
        result = try_capture(label_copy, &err);
    } while (result == CP_CAPTURE_OUTDATED && !cp_machine_migrating() &&
             !cp_engine.crashed_at && !cp_engine.member);

    if (result == CP_CAPTURE_OUTDATED && cp_engine.member) {
        error_setg(&err, "The VM changed, or began to migrate, meanwhile");
        result = CP_CAPTURE_FAILED;
    }
    if (result == CP_CAPTURE_OUTDATED && cp_engine.crashed_at) {
        if (cp_engine.serving && cp_engine.serving->type != CP_REQUEST_START) {
            QSIMPLEQ_INSERT_HEAD(&cp_engine.requests, cp_engine.serving, next);
            cp_engine.serving = NULL;
        }
        cp_answer(CP_NO_ID, NULL);
        return;
    }

    /* A periodic checkpoint gives way to a migration in silence. */
    if (result == CP_CAPTURE_OUTDATED) {
        if (!cp_engine.serving) {
            return;
        }
        cp_machine_ready(&err);
        result = CP_CAPTURE_FAILED;
    }
    if (result == CP_CAPTURE_FAILED) {
        /* start-cp has succeeded even so. */
        if (cp_engine.serving && cp_engine.serving->type == CP_REQUEST_START) {
            cp_answer(CP_NO_ID, NULL);
        }
        report_failed(err);
    }
    if ((cp_engine.serving && cp_engine.serving->type == CP_REQUEST_STOP) ||
        (cp_engine.status.has_count &&
         cp_engine.status.completed == cp_engine.status.count)) {
        end_session();
    }
    cp_answer(cp_parent_id(), err);
}

void coroutine_fn cp_take_periodic(void)
{
    next_interval();
    if (!cp_machine_migrating()) {
        cp_take(NULL);
    }
}

static void check_vm_call(void *errp)
{
    if (cp_journal_check(errp)) {
        cp_capture_check(errp);
    }
}

static bool coroutine_fn check_vm(Error **errp)
{
    ERRP_GUARD();

    cp_co_call(check_vm_call, errp);
    return !*errp;
}

static bool check_interval(int64_t ms, Error **errp)
{
    if (ms < 0 || ms > LIMIT_MS) {
        error_setg(errp, "interval must be 0 to %d milliseconds", LIMIT_MS);
        return false;
    }
    return true;
}

static bool coroutine_fn check_start(const CpStartOptions *opts, Error **errp)
{
    if (cp_engine.writer) {
        error_setg(errp, "Checkpoints already go to '%s'; use stop-cp first",
                   cp_store_path(cp_engine.store));
    } else if (opts->has_interval && !check_interval(opts->interval, errp)) {
        return false;
    } else if (opts->has_count && opts->count < 1) {
        error_setg(errp, "count must be at least 1");
    } else if (opts->has_keep && opts->keep < 1) {
        error_setg(errp, "keep must be at least 1");
    } else if (opts->has_max_pause &&
               !(opts->max_pause >= 0 && opts->max_pause <= LIMIT_MS)) {
        error_setg(errp, "max-pause must be 0 to %d milliseconds", LIMIT_MS);
    } else if (opts->member &&
               (!opts->store || opts->interval || opts->has_count ||
                opts->has_keep || opts->recover || opts->hold_output)) {
        error_setg(errp, "A member needs a store, and takes no interval, "
                   "count, keep, recover or hold-output");
    } else if (!opts->member || cp_member_name_check(opts->member, errp)) {
        return (!opts->hold_output || cp_hold_check(errp)) && check_vm(errp);
    }
    return false;
}

typedef struct SecretCall {
    const CpStartOptions *opts;
    GBytes **secret;
    Error **errp;
} SecretCall;

static void find_secret_call(void *opaque)
{
    SecretCall *call = opaque;

    cp_secret_for_start(call->opts, call->secret, call->errp);
}

static bool coroutine_fn find_secret(const CpStartOptions *opts,
                                     GBytes **secret, Error **errp)
{
    ERRP_GUARD();

    cp_co_call(find_secret_call, &(SecretCall) { opts, secret, errp });
    return !*errp;
}

void coroutine_fn cp_serve_start(const CpStartOptions *opts)
{
    Error *err = NULL;
    g_autoptr(GBytes) secret = NULL;
    g_autoptr(CpStore) store = check_start(opts, &err) &&
                               find_secret(opts, &secret, &err)
                               ? cp_store_create(opts->store, secret, &err)
                               : NULL;
    int64_t keep = opts->has_keep ? opts->keep :
                   opts->store ? 0 : DEFAULT_KEEP_IN_MEMORY;

    if (!store) {
        cp_answer(CP_NO_ID, err);
        return;
    }
    cp_set_store(&cp_engine.store, store);
    cp_secret_note_start(opts, store);
    cp_engine.lost = g_hash_table_new_full(g_str_hash, g_str_equal, g_free,
                                           NULL);
    cp_engine.writer = cp_writer_new(store);
    cp_engine.announced = cp_store_announce_writer(store);
    if (!opts->has_compare_bytes || opts->compare_bytes) {
        cp_writer_compare_bytes(cp_engine.writer);
    }
    cp_engine.worker = cp_worker_new();
    cp_engine.keep = keep ? cp_keep_new(store, keep) : NULL;
    if (opts->recover) {
        cp_recovery_start(store, keep ?: INT64_MAX);
    }
    if (opts->hold_output) {
        cp_hold_start();
    }

    qapi_free_CpInfo(cp_engine.status.last);
    g_free(cp_engine.status.error);
    cp_engine.status = (CpStatus) {
        .has_interval = true,
        .interval = opts->has_interval ? opts->interval : DEFAULT_INTERVAL_MS,
        .has_max_pause = true,
        .max_pause = opts->has_max_pause ? opts->max_pause
                                         : DEFAULT_MAX_PAUSE_MS,
        .has_count = opts->has_count,
        .count = opts->count,
        .has_keep = keep,
        .keep = keep,
        .has_recoveries = opts->recover,
    };
    cp_cpu_warn_unportable();
    if (opts->member) {
        cp_engine.member = g_strdup(opts->member);
        cp_engine.status.interval = 0;
        cp_writer_be_member(cp_engine.writer);
        cp_answer(CP_NO_ID, NULL);
        return;
    }

    /* Whoever starts on a paused VM wants that state, even if cont follows. */
    if (runstate_is_running()) {
        cp_answer(CP_NO_ID, NULL);
    }
    cp_restart_interval();
    cp_take(NULL);
}

static bool check_on(Error **errp)
{
    if (!cp_engine.writer) {
        error_setg(errp, "Checkpointing is off; use start-cp first");
    } else if (cp_engine.member) {
        error_setg(errp, "This VM is in a group; ask its coordinator");
    }
    return cp_active();
}

void coroutine_fn cp_serve_take(const CpTakeOptions *opts)
{
    Error *err = NULL;

    if (check_on(&err) &&
        (!opts->label || cp_label_check(opts->label, &err)) && check_vm(&err)) {
        cp_take(opts->label);
        return;
    }
    cp_answer(CP_NO_ID, err);
}

void cp_serve_set(const CpSetOptions *opts)
{
    Error *err = NULL;

    if (check_interval(opts->interval, &err) && check_on(&err)) {
        cp_engine.status.interval = opts->interval;
        timer_del(cp_engine.timer);
        cp_restart_interval();
    }
    cp_answer(CP_NO_ID, err);
}

/* Then no state is saved, and the closing checkpoint's failure will say so. */
static bool store_is_gone(void)
{
    return !cp_store_in_memory(cp_engine.store) &&
           !cp_store_exists(cp_store_path(cp_engine.store));
}

void coroutine_fn cp_serve_stop(void)
{
    /* Being off already is no error: a count may just have run out. */
    if (cp_active() && (cp_engine.unsaved || store_is_gone()) &&
        !runstate_check(RUN_STATE_POSTMIGRATE)) {
        cp_take(NULL);
        return;
    }
    if (cp_engine.writer) {
        end_session();
    }
    cp_answer(CP_NO_ID, NULL);
}
