/*
 * The engine: serves requests, and keeps to the interval
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/capture.h"
#include "checkpoint/engine.h"
#include "checkpoint/hold.h"
#include "checkpoint/hooks.h"
#include "checkpoint/keep.h"
#include "checkpoint/lazy.h"
#include "checkpoint/load.h"
#include "checkpoint/loop.h"
#include "checkpoint/machine.h"
#include "checkpoint/pause.h"
#include "checkpoint/port.h"
#include "checkpoint/recovery.h"
#include "checkpoint/sim.h"
#include "checkpoint/x86.h"
#include "migration/register.h"
#include "qapi/clone-visitor.h"
#include "qapi/error.h"
#include "qapi/qapi-events-checkpoint.h"
#include "qapi/qapi-visit-checkpoint.h"
#include "qemu/error-report.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "system/runstate.h"

#define DEFAULT_INTERVAL_MS 2000
#define DEFAULT_MAX_PAUSE_MS 2
#define DEFAULT_KEEP_IN_MEMORY 8
#define LIMIT_MS INT32_MAX

static struct {
    /* From the first request on */
    QEMUTimer *timer;
    QSIMPLEQ_HEAD(, CpRequest) requests;
    CpRequest *serving; /* until it has its answer */
    CpRequest power_off;
    bool exiting;
    CpStatus status; /* but for what cp_status() adds */
    CpLoadInfo *load; /* the latest that succeeded, or NULL */

    /* The store last written or loaded from, and where the VM came from */
    CpStore *store;
    CpStore *parent_store;
    int64_t parent;

    /* While checkpointing is on */
    CpWriter *writer;
    CpPin *announced;
    CpWorker *worker;
    CpKeep *keep; /* or NULL for all */
    CpManifest *base; /* see CpCapture */
    bool continuous; /* likewise */
    CpCapture *capture; /* the one in progress */
    bool due; /* the interval is over */
    int64_t due_ns;
    int64_t last_time_us; /* the instant of the latest */
    bool unsaved; /* the guest has run since it was saved or loaded */
    int64_t crashed_at; /* 0 unless a recovery is due */
    CpCrash crash;
} engine = {
    .requests = QSIMPLEQ_HEAD_INITIALIZER(engine.requests),
    .power_off = { .done = true },
};

static void set_store(CpStore **where, CpStore *store)
{
    CpStore *old = *where;

    *where = store ? cp_store_ref(store) : NULL;
    cp_store_unref(old);
}

static int64_t parent_id(void)
{
    return cp_store_same(engine.store, engine.parent_store) ? engine.parent
                                                            : CP_NO_ID;
}

/* The VM's state is that of @manifest, which this takes, or else unknown. */
static void descend_from(CpStore *store, CpManifest *manifest)
{
    set_store(&engine.parent_store, store);
    engine.continuous = false;
    engine.parent = manifest ? manifest->id : CP_NO_ID;
    g_clear_pointer(&engine.base, cp_manifest_unref);
    /* Without a pin, a prune could take its chunks from under the next. */
    if (engine.writer && manifest && manifest->pin &&
        cp_store_same(store, engine.store)) {
        engine.base = manifest;
    } else {
        cp_manifest_unref(manifest);
    }
}

/* Answer the request being served, if it still waits.  Takes @err. */
static void answer(int64_t id, Error *err)
{
    CpRequest *req = g_steal_pointer(&engine.serving);

    if (!req) {
        error_free(err);
        return;
    }
    req->id = id;
    req->err = err;
    req->done = true;
    if (req->complete) {
        req->complete(req);
    }
}

static void start_interval_at(int64_t start_ns)
{
    engine.due = false;
    engine.due_ns = start_ns + engine.status.interval * SCALE_MS;
    if (engine.writer && engine.status.interval) {
        timer_mod(engine.timer, engine.due_ns);
    }
}

static void restart_interval(void)
{
    start_interval_at(qemu_clock_get_ns(QEMU_CLOCK_REALTIME));
}

/* Being a little late does not add up, and being very late causes no burst. */
static void next_interval(void)
{
    start_interval_at(MAX(engine.due_ns,
                          qemu_clock_get_ns(QEMU_CLOCK_REALTIME) -
                          engine.status.interval * SCALE_MS));
}

static void interval_over(void *opaque)
{
    if (cp_machine_migrating() || cp_recovery_on_probation()) {
        restart_interval();
    } else {
        engine.due = true;
        cp_loop_wake();
    }
}

static void coroutine_fn end_session(void)
{
    timer_del(engine.timer);
    engine.due = false;
    cp_capture_stop();
    cp_recovery_stop();
    cp_load_forget();
    g_clear_pointer(&engine.worker, cp_worker_free);
    g_clear_pointer(&engine.writer, cp_writer_free);
    g_clear_pointer(&engine.announced, cp_pin_unref);
    g_clear_pointer(&engine.base, cp_manifest_unref);
    if (engine.keep) {
        cp_keep_end(g_steal_pointer(&engine.keep));
    }
}

static void report_completed(const CpManifest *m)
{
    CpStatus *status = &engine.status;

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
        int64_t us = m->time_us - engine.last_time_us;

        status->interval_us += status->has_interval_us
                               ? (us - status->interval_us) / 8 : us;
        status->has_interval_us = true;
    }
    engine.last_time_us = m->time_us;
    status->stored_bytes += m->stored_bytes;
    status->longest_pause_us = MAX(status->longest_pause_us, m->pause_us);
    g_clear_pointer(&status->error, g_free);
    qapi_event_send_cp_completed(status->last);
}

static void report_failed(const Error *err)
{
    CpStatus *status = &engine.status;

    /* People at HMP get no events.  Tell them, but not at every interval. */
    if (!status->error && !engine.serving) {
        warn_report("Checkpoint failed: %s", error_get_pretty(err));
    }
    status->failed++;
    g_free(status->error);
    status->error = g_strdup(error_get_pretty(err));
    qapi_event_send_cp_failed(status->error);
}

static void captured(int64_t id)
{
    /* Only stop-cp waits for more. */
    if (engine.serving && engine.serving->type != CP_REQUEST_STOP) {
        answer(id, NULL);
    }
}

/*
 * The last quarter of the interval is left for syncing.  A periodic checkpoint
 * that begins late has that much less time, so that the next is on time again.
 */
static int64_t deadline(void)
{
    int64_t interval_us = engine.status.interval * 1000;

    /* In memory, it is the time of a rollback that counts. */
    if (!QSIMPLEQ_EMPTY(&engine.requests) || cp_store_in_memory(engine.store)) {
        return 0;
    }
    if (!interval_us) {
        return CP_NO_DEADLINE;
    }
    return (engine.serving ? g_get_monotonic_time() + interval_us
                           : engine.due_ns / SCALE_US) - interval_us / 4;
}

static CpCaptureResult coroutine_fn try_capture(const char *label, Error **errp)
{
    g_autoptr(CpManifest) manifest = cp_manifest_new();
    CpCapture cap = {
        .store = engine.store,
        .writer = engine.writer,
        .worker = engine.worker,
        .base = engine.base,
        .continuous = engine.base && engine.continuous,
        .max_pause_us = engine.status.max_pause * 1000,
        .interval_us = engine.status.interval * 1000,
        .deadline = deadline(),
        .cancelled = engine.crashed_at,
        .captured = captured,
        .manifest = manifest,
    };
    CpCaptureResult result;

    engine.base = NULL;
    manifest->parent = parent_id();
    manifest->label = g_strdup(label);
    engine.unsaved = runstate_is_running();
    engine.capture = &cap;
    result = cp_capture(&cap, errp);
    if (engine.keep && result == CP_CAPTURE_DONE) {
        cp_keep_add(engine.keep, manifest, engine.worker);
    } else if (engine.keep && result == CP_CAPTURE_FAILED) {
        cp_keep_make_room(engine.keep);
    }
    engine.capture = NULL;
    engine.base = (CpManifest *)cap.base;

    if (result == CP_CAPTURE_DONE) {
        /* It may have been stopped between the beginning and the instant. */
        if (!runstate_is_live(runstate_get()) &&
            qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL) == manifest->guest_ns) {
            engine.unsaved = false;
        }
        report_completed(manifest);
        cp_recovery_note_taken(manifest);
        descend_from(engine.store, g_steal_pointer(&manifest));
        engine.continuous = true;
    } else {
        engine.unsaved = true;
    }
    if (cap.outdated) {
        descend_from(NULL, NULL);
        cp_recovery_note_loaded(NULL);
        engine.unsaved = true;
    }
    return result;
}

/* Take a checkpoint, and see to the answer of the request being served. */
static void coroutine_fn take(const char *label)
{
    g_autofree char *label_copy = g_strdup(label);
    CpCaptureResult result;
    Error *err = NULL;

    do {
        result = try_capture(label_copy, &err);
    } while (result == CP_CAPTURE_OUTDATED && !cp_machine_migrating() &&
             !engine.crashed_at);

    if (result == CP_CAPTURE_OUTDATED && engine.crashed_at) {
        if (engine.serving && engine.serving->type != CP_REQUEST_START) {
            QSIMPLEQ_INSERT_HEAD(&engine.requests, engine.serving, next);
            engine.serving = NULL;
        }
        answer(CP_NO_ID, NULL);
        return;
    }

    /* A periodic checkpoint gives way to a migration in silence. */
    if (result == CP_CAPTURE_OUTDATED) {
        if (!engine.serving) {
            return;
        }
        cp_machine_ready(&err);
        result = CP_CAPTURE_FAILED;
    }
    if (result == CP_CAPTURE_FAILED) {
        /* start-cp has succeeded even so. */
        if (engine.serving && engine.serving->type == CP_REQUEST_START) {
            answer(CP_NO_ID, NULL);
        }
        report_failed(err);
    }
    if ((engine.serving && engine.serving->type == CP_REQUEST_STOP) ||
        (engine.status.has_count &&
         engine.status.completed == engine.status.count)) {
        end_session();
    }
    answer(CP_NO_ID, err);
}

static void check_vm_call(void *errp)
{
    cp_capture_check(errp);
}

static bool coroutine_fn check_vm(Error **errp)
{
    ERRP_GUARD();

    cp_co_call(check_vm_call, errp);
    return !*errp;
}

static bool coroutine_fn check_start(const CpStartOptions *opts, Error **errp)
{
    if (engine.writer) {
        error_setg(errp, "Checkpoints already go to '%s'; use stop-cp first",
                   cp_store_path(engine.store));
    } else if (opts->has_interval &&
               (opts->interval < 0 || opts->interval > LIMIT_MS)) {
        error_setg(errp, "interval must be 0 to %d milliseconds", LIMIT_MS);
    } else if (opts->has_count && opts->count < 1) {
        error_setg(errp, "count must be at least 1");
    } else if (opts->has_keep && opts->keep < 1) {
        error_setg(errp, "keep must be at least 1");
    } else if (opts->has_max_pause &&
               !(opts->max_pause >= 0 && opts->max_pause <= LIMIT_MS)) {
        error_setg(errp, "max-pause must be 0 to %d milliseconds", LIMIT_MS);
    } else {
        return (!opts->hold_output || cp_hold_check(errp)) && check_vm(errp);
    }
    return false;
}

static void coroutine_fn serve_start(const CpStartOptions *opts)
{
    Error *err = NULL;
    g_autoptr(CpStore) store = check_start(opts, &err)
                               ? cp_store_create(opts->store, &err) : NULL;
    int64_t keep = opts->has_keep ? opts->keep :
                   opts->store ? 0 : DEFAULT_KEEP_IN_MEMORY;

    if (!store) {
        answer(CP_NO_ID, err);
        return;
    }
    set_store(&engine.store, store);
    engine.writer = cp_writer_new(store);
    engine.announced = cp_store_announce_writer(store);
    if (opts->compare_bytes) {
        cp_writer_compare_bytes(engine.writer);
    }
    engine.worker = cp_worker_new();
    engine.keep = keep ? cp_keep_new(store, keep) : NULL;
    if (opts->recover) {
        cp_recovery_start(store, keep ?: INT64_MAX);
    }
    if (opts->hold_output) {
        cp_hold_start();
    }

    qapi_free_CpInfo(engine.status.last);
    g_free(engine.status.error);
    engine.status = (CpStatus) {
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

    /* Whoever starts on a paused VM wants that state, even if cont follows. */
    if (runstate_is_running()) {
        answer(CP_NO_ID, NULL);
    }
    restart_interval();
    take(NULL);
}

static void coroutine_fn serve_take(const CpTakeOptions *opts)
{
    Error *err = NULL;

    if (!engine.writer) {
        error_setg(&err, "Checkpointing is off; use start-cp first");
    } else if ((!opts->label || cp_label_check(opts->label, &err)) &&
               check_vm(&err)) {
        take(opts->label);
        return;
    }
    answer(CP_NO_ID, err);
}

static void serve_set(const CpSetOptions *opts)
{
    Error *err = NULL;

    if (!engine.writer) {
        error_setg(&err, "Checkpointing is off; use start-cp first");
    } else if (opts->interval < 0 || opts->interval > LIMIT_MS) {
        error_setg(&err, "interval must be 0 to %d milliseconds", LIMIT_MS);
    } else {
        engine.status.interval = opts->interval;
        timer_del(engine.timer);
        restart_interval();
    }
    answer(CP_NO_ID, err);
}

static void coroutine_fn serve_stop(void)
{
    /* Being off already is no error: a count may just have run out. */
    if (engine.writer && engine.unsaved &&
        !runstate_check(RUN_STATE_POSTMIGRATE)) {
        take(NULL);
        return;
    }
    if (engine.writer) {
        end_session();
    }
    answer(CP_NO_ID, NULL);
}

static CpManifest *find_checkpoint(const CpLoadOptions *opts, CpStore **store,
                                   Error **errp)
{
    if (opts->has_id && opts->label) {
        error_setg(errp, "Give an id or a label, not both");
        return NULL;
    }
    if (opts->store) {
        *store = cp_store_open(opts->store, errp);
    } else if (engine.store) {
        *store = cp_store_ref(engine.store);
    } else {
        error_setg(errp, "There is no current store; name one with store=");
    }
    if (!*store) {
        return NULL;
    }
    return opts->has_id ? cp_store_get(*store, opts->id, errp)
                        : cp_store_find(*store, opts->label, errp);
}

static bool load(CpLoad *load, CpManifest *manifest, Error **errp)
{
    ERRP_GUARD();
    bool same_store = cp_store_same(load->store, engine.store);

    load->manifest = manifest;
    if (same_store && !runstate_check(RUN_STATE_PRELAUNCH)) {
        load->base = engine.base;
    }
    if (!cp_load(load, errp)) {
        if (load->touched) {
            g_clear_pointer(&engine.base, cp_manifest_unref);
        }
        g_free(load->eager_reason);
        error_prepend(errp, "Cannot load checkpoint %" PRId64 " of '%s': ",
                      manifest->id, cp_store_path(load->store));
        return false;
    }

    qapi_free_CpLoadInfo(engine.load);
    engine.load = g_new(CpLoadInfo, 1);
    *engine.load = (CpLoadInfo) {
        .lazy = !load->base && !load->eager_reason,
        .reason = load->base ? g_strdup("the VM had run already")
                             : load->eager_reason,
        .has_pages = load->base,
        .pages = load->pages,
        .reset = load->reset,
    };
    if (!engine.writer) {
        set_store(&engine.store, load->store);
    }
    descend_from(load->store, cp_manifest_ref(manifest));
    engine.unsaved = runstate_is_running();
    engine.crashed_at = 0;
    cp_port_loaded();
    cp_pause_release();
    restart_interval();
    return true;
}

static void serve_load(void *opaque)
{
    const CpRequest *req = opaque;
    CpLoadOptions opts = *req->load;
    Error *err = NULL;
    g_autoptr(CpStore) store = NULL;
    g_autoptr(CpManifest) manifest = NULL;

    /* The store's newest may be another VM's. */
    if (req->from_guest && !opts.label) {
        opts.has_id = true;
        opts.id = parent_id();
    }
    if (req->from_guest && engine.base && !opts.label) {
        store = cp_store_ref(engine.store);
        manifest = cp_manifest_ref(engine.base);
    } else {
        manifest = find_checkpoint(&opts, &store, &err);
    }
    if (manifest && load(&(CpLoad) {
                             .store = store,
                             .backing_dir = opts.backing_dir,
                             .lazy = !opts.has_lazy || opts.lazy,
                             .quiet = req->from_guest,
                         }, manifest, &err)) {
        cp_recovery_note_loaded(engine.base);
        cp_hold_loaded(parent_id());
    }
    answer(manifest ? manifest->id : CP_NO_ID, err);
}

static void recover(void *unused)
{
    int64_t crashed_at = engine.crashed_at;
    CpCrash crash = engine.crash;

    while (cp_recovery_on() && !cp_machine_migrating()) {
        g_autoptr(CpManifest) manifest = cp_recovery_choose(crash,
                                                            cp_hold_floor());
        Error *err = NULL;

        if (!manifest) {
            break;
        }
        if (load(&(CpLoad) { .store = engine.store, .quiet = true }, manifest,
                 &err)) {
            cp_hold_recovered(manifest->id);
            engine.status.recoveries++;
            qapi_event_send_cp_recovered(manifest->id, crash,
                                         g_get_monotonic_time() - crashed_at);
            return;
        }
        warn_report_err(err);
    }
    vm_stop(RUN_STATE_PAUSED);
    cp_pause_release();
    engine.crashed_at = 0;
    error_report("The guest has crashed (%s) and is paused: no checkpoint is "
                 "left to recover from", CpCrash_str(crash));
    qapi_event_send_cp_recovery_failed(crash);
}

bool cp_guest_crashed(CpCrash crash)
{
    CPUState *cpu;

    BQL_LOCK_GUARD();
    if (!cp_recovery_on() || engine.exiting) {
        return false;
    }
    if (!engine.crashed_at) {
        engine.crashed_at = g_get_monotonic_time();
        engine.crash = crash;
    }
    CPU_FOREACH(cpu) {
        cp_pause_hold(cpu);
    }
    if (engine.capture) {
        engine.capture->cancelled = true;
        cp_capture_hurry(engine.capture);
    }
    cp_loop_wake();
    return true;
}

static void arrived(int64_t id)
{
    engine.parent = id;
}

static void serve_run_to(void *opaque)
{
    Error *err = NULL;

    if (engine.writer) {
        error_setg(&err, "Checkpointing is on; use stop-cp first");
    } else if (parent_id() == CP_NO_ID) {
        error_setg(&err, "The VM is at no checkpoint; use load-cp first");
    } else if (cp_machine_ready(&err)) {
        cp_sim_start(engine.store, engine.parent, opaque, arrived, &err);
    }
    answer(CP_NO_ID, err);
}

static void coroutine_fn serve(CpRequest *req)
{
    engine.serving = req;
    switch (req->type) {
    case CP_REQUEST_START:
        serve_start(req->start);
        break;
    case CP_REQUEST_TAKE:
        serve_take(req->take);
        break;
    case CP_REQUEST_STOP:
        serve_stop();
        break;
    case CP_REQUEST_LOAD:
        cp_co_call(serve_load, req);
        break;
    case CP_REQUEST_SET:
        serve_set(req->set);
        break;
    case CP_REQUEST_RUN_TO:
        cp_co_call(serve_run_to, req->run_to);
        break;
    }
}

static void coroutine_fn engine_main(void *unused)
{
    for (;;) {
        CpRequest *req = QSIMPLEQ_FIRST(&engine.requests);

        if (engine.crashed_at) {
            cp_co_call(recover, NULL);
        } else if (req) {
            QSIMPLEQ_REMOVE_HEAD(&engine.requests, next);
            serve(req);
        } else if (engine.due && runstate_is_running()) {
            next_interval();
            if (!cp_machine_migrating()) {
                take(NULL);
            }
        } else {
            cp_co_wait();
        }
    }
}

static void report_error(CpRequest *req)
{
    if (req->err) {
        error_reportf_err(req->err, "The closing checkpoint failed: ");
    }
}

static void vm_state_changed(void *opaque, bool running, RunState state)
{
    if (cp_in_pause() || !engine.writer) {
        return;
    }
    if (running) {
        engine.unsaved = true;
        engine.due_ns = MAX(engine.due_ns,
                            qemu_clock_get_ns(QEMU_CLOCK_REALTIME));
        cp_loop_wake();
    } else if (state == RUN_STATE_SHUTDOWN && engine.power_off.done) {
        engine.power_off = (CpRequest) {
            .type = CP_REQUEST_STOP,
            .complete = report_error,
        };
        cp_submit(&engine.power_off);
    }
}

/* A wakeup sets the run state without telling the handlers. */
static void woke_up(Notifier *notifier, void *data)
{
    vm_state_changed(NULL, true, RUN_STATE_RUNNING);
}

/* loadvm replaces RAM without a trace in the dirty log. */
static int loadvm_begins(QEMUFile *f, void *opaque, Error **errp)
{
    if (engine.capture) {
        engine.capture->outdated = true;
    }
    descend_from(NULL, NULL);
    cp_recovery_note_loaded(NULL);
    engine.unsaved = true;
    return 0;
}

static void engine_init(void)
{
    static const SaveVMHandlers handlers = { .load_setup = loadvm_begins };
    static Notifier wakeup = { .notify = woke_up };

    engine.timer = timer_new_ns(QEMU_CLOCK_REALTIME, interval_over, NULL);
    qemu_add_vm_change_state_handler(vm_state_changed, NULL);
    qemu_register_wakeup_notifier(&wakeup);
    register_savevm_live("checkpoint", 0, 1, &handlers, NULL);
    cp_loop_start(engine_main);
}

void cp_submit(CpRequest *req)
{
    if (engine.exiting) {
        Error *err = NULL;

        error_setg(&err, "QEMU is exiting");
        engine.serving = req;
        answer(CP_NO_ID, err);
        return;
    }
    if (!engine.timer) {
        engine_init();
    }
    QSIMPLEQ_INSERT_TAIL(&engine.requests, req, next);
    if (engine.capture) {
        cp_capture_hurry(engine.capture);
    }
    cp_loop_wake();
}

bool cp_withdraw(CpRequest *req)
{
    CpRequest *waiting;

    QSIMPLEQ_FOREACH(waiting, &engine.requests, next) {
        if (waiting == req) {
            QSIMPLEQ_REMOVE(&engine.requests, req, CpRequest, next);
            return true;
        }
    }
    return false;
}

static void wake_waiter(CpRequest *req)
{
    if (req->opaque != qemu_coroutine_self()) {
        /* Not at once: the engine may be in the middle of a step. */
        aio_co_schedule(qemu_get_aio_context(), req->opaque);
    }
}

bool coroutine_fn cp_co_submit_and_wait(CpRequest *req, Error **errp)
{
    req->complete = wake_waiter;
    req->opaque = qemu_coroutine_self();
    cp_submit(req);
    if (!req->done) {
        qemu_coroutine_yield();
    }
    error_propagate(errp, req->err);
    return !req->err;
}

void cp_submit_and_block(CpRequest *req)
{
    cp_submit(req);
    cp_loop_run_until(&req->done);
}

void cp_shutdown(void)
{
    CpRequest req = { .type = CP_REQUEST_STOP, .complete = report_error };

    if (engine.timer) {
        cp_submit_and_block(&req);
    }
    engine.exiting = true;
}

bool cp_active(void)
{
    return engine.writer;
}

CpStatus *cp_status(void)
{
    CpStatus *status = QAPI_CLONE(CpStatus, &engine.status);

    status->active = engine.writer;
    status->in_memory = engine.store && cp_store_in_memory(engine.store);
    if (engine.store && !status->in_memory) {
        status->store = g_strdup(cp_store_path(engine.store));
    }
    status->held = cp_hold_info();
    status->parent = parent_id();
    status->has_parent = status->parent != CP_NO_ID;
    status->has_io_uring = status->active;
    status->io_uring = status->active && cp_writer_uses_io_uring(engine.writer);
    status->has_instructions = cp_sim_running();
    status->instructions = cp_sim_instructions();
    status->reached = QAPI_CLONE(CpReached, cp_sim_reached());
    if (engine.load) {
        status->load = QAPI_CLONE(CpLoadInfo, engine.load);
        status->load->pending = cp_lazy_pending();
    }
    return status;
}
