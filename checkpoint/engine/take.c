/*
 * The occasions for a checkpoint, and what follows from its result
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qapi/qapi-events-checkpoint.h"
#include "qemu/error-report.h"
#include "qemu/timer.h"
#include "system/runstate.h"
#include "internal.h"

/* The interval that query-cp reports follows about this many checkpoints. */
#define MEAN_OF 8

static void report_completed(CpSession *session, const CpManifest *m)
{
    CpStatus *status = session->status;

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
    if (status->completed++) {
        int64_t us = m->time_us - session->last_time_us;

        status->interval_us += status->has_interval_us
                               ? (us - status->interval_us) / MEAN_OF : us;
        status->has_interval_us = true;
    }
    session->last_time_us = m->time_us;
    status->stored_bytes += m->stored_bytes;
    status->longest_pause_us = MAX(status->longest_pause_us, m->pause_us);
    g_clear_pointer(&status->error, g_free);
    qapi_event_send_cp_completed(status->last);
}

void cp_report_failed(const Error *err)
{
    CpStatus *status = cp_session()->status;

    /* People at HMP get no events.  Tell them, but not at every interval. */
    if (!status->error && !cp_serving && cp_active()) {
        warn_report("Checkpoint failed: %s", error_get_pretty(err));
    }
    status->failed++;
    g_free(status->error);
    status->error = g_strdup(error_get_pretty(err));
    qapi_event_send_cp_failed(status->error);
}

bool cp_was_lost(const char *label)
{
    return cp_session() &&
           g_hash_table_contains(cp_session()->lost, label ?: "");
}

void cp_note_lost(const char *label, bool lost)
{
    if (lost) {
        g_hash_table_add(cp_session()->lost, g_strdup(label ?: ""));
    } else {
        g_hash_table_remove(cp_session()->lost, label ?: "");
    }
}

/*
 * The last quarter of the interval is left for syncing.  A periodic checkpoint
 * that begins late has that much less time, so that the next is on time again.
 */
static int64_t deadline(const CpSession *session, const CpCapture *cap)
{
    int64_t next_us = cp_serving ? g_get_monotonic_time() + cap->interval_us
                                 : session->due_ns / SCALE_US;

    /* In memory, it is the time of a rollback that counts, and not space. */
    if (cp_next_request() || cap->for_inspection ||
        cp_store_in_memory(session->store)) {
        return 0;
    }
    return cap->interval_us ? next_us - cap->interval_us / 4 : CP_NO_DEADLINE;
}

void coroutine_fn cp_note_durable(CpManifest *manifest, bool counts,
                                  const bool *replaced)
{
    CpSession *session = cp_session();

    if (session->keep) {
        cp_keep_add(session->keep, manifest, counts, session->worker);
    }
    cp_note_lost(manifest->label, false);
    cp_note_lost(NULL, false);
    if (*replaced) {
        session->unsaved = true;
        return;
    }
    /* The VM may have been stopped between the beginning and the instant. */
    if (!runstate_is_live(runstate_get()) &&
        qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL) == manifest->guest_ns) {
        session->unsaved = false;
    }
    cp_descend_from(session->store, manifest);
    session->continuous = true;
}

void coroutine_fn cp_announce(CpManifest *manifest, bool replaced)
{
    if (cp_session()->keep) {
        cp_keep_collect(cp_session()->keep, manifest);
    }
    report_completed(cp_session(), manifest);
    if (!replaced) {
        NOTIFY_LISTENERS(taken, manifest);
    }
}

/* The caller has set @cap's manifest and machine, and what it is for. */
static CpCaptureResult coroutine_fn capture(CpCapture *cap, Error **errp)
{
    CpSession *session = cp_session();
    CpManifest *in_flight = cp_overlap_base();
    g_autoptr(CpManifest) base = cp_manifest_ref(in_flight ?: session->base);
    bool awaited = cap->for_inspection || cp_next_request() ||
                   (cp_serving && !cp_serving->from_guest);
    CpCaptureResult result;

    cap->store = session->store;
    cap->writer = session->writer;
    cap->worker = session->worker;
    cap->protocol = session->protocol;
    cap->base = base;
    cap->origin = cp_manifest_ref(base);
    FOR_EACH_LISTENER(l, find_origin) {
        cap->origin = cap->origin ?: l->find_origin(cap->store);
    }
    cap->continuous = in_flight || (base && session->continuous);
    cap->max_pause_us = session->status->max_pause * 1000;
    cap->interval_us = session->status->interval * 1000;
    cap->deadline = deadline(session, cap);
    cap->wait_until = awaited ? 0 : INT64_MAX;
    cap->cancelled = cp_urgent_request_waits();
    cap->manifest->parent = in_flight ? in_flight->id : cp_parent_id();

    session->unsaved = runstate_is_running();
    cp_share_cores(runstate_is_running());
    session->capture = cap;
    result = cp_capture(cap, errp);
    /* Its pin would keep it from being collected. */
    g_clear_pointer(&base, cp_manifest_unref);
    g_clear_pointer(&cap->origin, cp_manifest_unref);
    cap->base = NULL;
    if (!cp_in_flight(cap->manifest)) {
        cp_overlap_wait(false);
        if (result == CP_CAPTURE_DONE) {
            cp_note_durable(cap->manifest, !cap->for_inspection,
                            &cap->replaced);
        } else {
            session->unsaved = true;
        }
    }
    if (session->keep && result == CP_CAPTURE_FAILED) {
        cp_keep_make_room(session->keep);
    }
    session->capture = NULL;
    return result;
}

int64_t coroutine_fn cp_take_for_inspection(const char *label,
                                            CpMachine *machine, Error **errp)
{
    g_autoptr(CpManifest) manifest = cp_manifest_new();
    CpCapture cap = {
        .manifest = manifest, .machine = machine, .for_inspection = true,
    };

    manifest->label = g_strdup(label);
    return capture(&cap, errp) == CP_CAPTURE_DONE ? manifest->id : CP_NO_ID;
}

static CpCaptureResult coroutine_fn
try_once(const char *label, void (*captured)(CpCapture *), Error **errp)
{
    g_autoptr(CpManifest) manifest = cp_manifest_new();
    g_autoptr(CpMachine) machine = g_new0(CpMachine, 1);
    CpCapture cap = {
        .manifest = manifest, .machine = machine, .captured = captured,
    };
    CpCaptureResult result;

    manifest->label = g_strdup(label);
    result = capture(&cap, errp);
    if (result == CP_CAPTURE_DONE && !cp_in_flight(manifest)) {
        cp_announce(manifest, cap.replaced);
    }
    return result;
}

/* False, with no error, if it has given way to an urgent request. */
static bool coroutine_fn
take(const char *label, void (*captured)(CpCapture *), Error **errp)
{
    while (try_once(label, captured, errp) == CP_CAPTURE_ABANDONED) {
        if (!cp_active()) {
            error_setg(errp, "The VM changed, or began to migrate, meanwhile");
            break;
        }
        if (cp_urgent_request_waits()) {
            return false;
        }
        if (cp_vm_migrating()) {
            /* A periodic checkpoint gives way to a migration in silence. */
            cp_vm_check(cp_serving ? errp : NULL);
            break;
        }
    }
    return true;
}

/* Takes @err. */
static void coroutine_fn conclude(Error *err, bool last)
{
    CpStatus *status = cp_session()->status;

    if (err) {
        cp_report_failed(err);
    }
    if (last || (status->has_count && status->completed == status->count)) {
        cp_session_end();
    }
    cp_answer(cp_parent_id(), err);
}

static void coroutine_fn
take_and_answer(const char *label, void (*captured)(CpCapture *), bool last)
{
    Error *err = NULL;

    if (take(label, captured, &err)) {
        conclude(err, last);
    } else {
        cp_serve_again_later();
    }
}

void coroutine_fn cp_take_and_answer(void)
{
    take_and_answer(NULL, NULL, false);
}

/* It ends with none in flight, so no request ever meets such a checkpoint. */
void coroutine_fn cp_take_periodic(void)
{
    do {
        cp_next_interval();
        if (!cp_vm_migrating()) {
            cp_session()->periodic = true;
            cp_take_and_answer();
        }
        if (cp_session()) {
            cp_session()->periodic = false;
        }
    } while (cp_session() && cp_overlap_wait(true));
}

static void answer_early(CpCapture *cap)
{
    cp_answer(cap->manifest->id, NULL);
}

void coroutine_fn cp_take_first(void)
{
    Error *err = NULL;

    /* Whoever starts on a paused VM wants that state, even if cont follows. */
    if (runstate_is_running()) {
        cp_answer(CP_NO_ID, NULL);
    }
    cp_restart_interval();
    take(NULL, answer_early, &err);
    /* start-cp has succeeded, whatever became of this checkpoint. */
    cp_answer(CP_NO_ID, NULL);
    conclude(err, false);
}

/* Whoever gets the id will count on it, though the checkpoint may yet fail. */
static void promise_id(CpCapture *cap)
{
    cp_note_lost(cap->manifest->label, true);
    cp_note_lost(NULL, true);
    answer_early(cap);
}

void coroutine_fn cp_serve_take(CpRequest *req)
{
    const CpTakeOptions *opts = req->options;

    if (cp_check_active(&req->err) &&
        (!opts->label || cp_label_check(opts->label, &req->err)) &&
        cp_capture_co_check(&req->err)) {
        take_and_answer(opts->label, promise_id, false);
    }
}

/* A closing checkpoint is tried even then, so that stop-cp reports the loss. */
static bool is_deleted(CpStore *store)
{
    return !cp_store_in_memory(store) && !cp_store_exists(cp_store_path(store));
}

void coroutine_fn cp_serve_stop(CpRequest *req)
{
    CpSession *session = cp_session();

    if (cp_active() && (session->unsaved || is_deleted(session->store)) &&
        !runstate_check(RUN_STATE_POSTMIGRATE)) {
        take_and_answer(NULL, NULL, true);
    } else if (session) {
        /* Being off already is no error: a count may just have run out. */
        cp_session_end();
    }
}
