/*
 * Taking one checkpoint: copy passes, the pause, the commit
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/main-loop.h"
#include "trace/trace-cp.h"
#include "internal.h"

#define PARTS cp_capture_parts

/* A pass has gained on the guest if it leaves this fraction less to do. */
#define GAIN_DIVISOR 8
/* Passes that gain nothing, before we stop the guest all the same. */
#define MAX_SETBACKS 2
/* A full checkpoint is most of a store, so it may compress well this long. */
#define FULL_GRACE_US (2 * G_USEC_PER_SEC)
/* How often a capture asks again whether it is too soon for a pause. */
#define TOO_SOON_POLL_NS (5 * SCALE_MS)

typedef struct Run {
    CpCapture *cap;
    Error *err;
    bool outdated;
    bool too_soon;
    int64_t least_left_us;
    int setbacks;
    bool ready; /* to freeze, once the instant has come */
    int64_t frozen_at; /* 0 until the pause is over */
    bool committed;
} Run;

static const CpMapRoot *map_of(const CpManifest *manifest, const char *name,
                               uint64_t size)
{
    const CpMapRoot *root = manifest ? cp_manifest_map(manifest, name, NULL)
                                     : NULL;

    return root && root->size == size ? root : NULL;
}

const CpMapRoot *cp_capture_base(CpCapture *cap, const char *name,
                                 uint64_t size)
{
    return map_of(cap->base, name, size);
}

const CpMapRoot *cp_capture_origin(CpCapture *cap, const char *name,
                                   uint64_t size)
{
    return map_of(cap->origin, name, size);
}

void cp_capture_put_blob(CpCapture *cap, const char *name, GBytes *data)
{
    g_hash_table_insert(cap->blobs, g_strdup(name), data);
}

static void set_pace(CpCapture *cap, bool racing)
{
    cap->racing = racing;
    cp_writer_set_deadline(cap->writer,
                           racing ? 0 : MAX(cap->deadline, cap->grace));
    /* It may not wait once a request is waiting for it, such as a load. */
    cp_writer_set_periodic(cap->writer,
                           cp_session()->periodic && cap->wait_until);
}

void cp_capture_hurry(CpCapture *cap)
{
    cap->deadline = cap->wait_until = 0;
    set_pace(cap, cap->racing);
}

static void check(void *errp)
{
    bool ok = cp_vm_check(errp);

    for (int i = 0; ok && cp_capture_parts[i]; i++) {
        ok = !cp_capture_parts[i]->check || cp_capture_parts[i]->check(errp);
    }
    if (ok) {
        cp_secret_check(errp);
    }
}

bool coroutine_fn cp_capture_co_check(Error **errp)
{
    ERRP_GUARD();

    cp_co_call(check, errp);
    return !*errp;
}

static void ask_if_too_soon(void *opaque)
{
    Run *run = opaque;

    run->too_soon = false;
    if (g_get_monotonic_time() < run->cap->wait_until) {
        for (int i = 0; cp_capture_parts[i]; i++) {
            run->too_soon |= cp_capture_parts[i]->too_soon &&
                             cp_capture_parts[i]->too_soon();
        }
    }
}

static void prepare(void *opaque)
{
    Run *run = opaque;
    CpCapture *cap = run->cap;

    run->outdated = cp_vm_migrating();
    if (run->outdated) {
        return;
    }
    check(&run->err);
    for (int i = 0; cp_capture_parts[i] && !run->err; i++) {
        const CpCaptureOps *part = cp_capture_parts[i];
        void *state = part->prepare ? part->prepare(cap, &run->err) : cap;

        assert(state || run->err);
        if (state) {
            g_ptr_array_add(cap->states, state);
        }
    }
    cp_session()->tracking |= !run->err;
}

static void freeze(Run *run)
{
    CpCapture *cap = run->cap;
    int64_t start;

    /* After the pause, this work would keep the BQL from the vCPUs. */
    FOR_EACH_PART(cap->states, i, before_pause) {
        CALL(cap->states, i, before_pause);
    }
    start = g_get_monotonic_time();
    cp_pause_begin(cap->protocol->pause_step);
    trace_cp_freeze_step(-1, g_get_monotonic_time() - start);
    cap->manifest->time_us = g_get_real_time();
    cap->manifest->guest_ns = qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL);
    run->outdated = cap->cancelled;
    FOR_EACH_PART(cap->states, i, outdated) {
        run->outdated |= CALL(cap->states, i, outdated);
    }
    FOR_EACH_PART(cap->states, i, freeze) {
        if (run->outdated || !CALL(cap->states, i, freeze, &run->err)) {
            assert(run->outdated || run->err);
            break;
        }
        trace_cp_freeze_step(i, g_get_monotonic_time() - start);
    }
    cp_pause_end();

    run->frozen_at = g_get_monotonic_time();
    cap->manifest->pause_us = run->frozen_at - start;
    cp_budget_note_pause(cap);
    FOR_EACH_PART(cap->states, i, thaw) {
        CALL(cap->states, i, thaw);
    }
}

static int64_t measure(CpCapture *cap)
{
    int64_t us = 0;

    FOR_EACH_PART(cap->states, i, measure) {
        us += CALL(cap->states, i, measure);
    }
    trace_cp_measure(us);
    return us;
}

/* Freeze, unless another pass is both needed and likely to help. */
static void consider_freezing(void *opaque)
{
    Run *run = opaque;
    CpCapture *cap = run->cap;
    int64_t left_us;

    run->outdated = cap->replaced || cap->cancelled || cp_vm_migrating();
    if (run->outdated || !cp_writer_check(cap->writer, &run->err) ||
        !cp_vm_check(&run->err)) {
        return;
    }
    ask_if_too_soon(run);
    if (run->too_soon) {
        return;
    }
    left_us = measure(cap);
    if (left_us < run->least_left_us - run->least_left_us / GAIN_DIVISOR) {
        run->least_left_us = left_us;
    } else {
        run->setbacks++;
    }
    if (left_us <= cap->freeze_us || run->setbacks > MAX_SETBACKS) {
        run->ready = true;
    }
    if (run->ready && g_get_real_time() >= cap->instant_us) {
        freeze(run);
    }
}

static bool coroutine_fn copy_ahead(CpCapture *cap, bool racing, Error **errp)
{
    set_pace(cap, racing);
    return CALL_ALL(cap->states, copy_ahead, errp);
}

static void find_dirty(void *cap)
{
    measure(cap);
}

bool coroutine_fn cp_capture_pass(CpCapture *cap, Error **errp)
{
    cp_co_call(find_dirty, cap);
    return copy_ahead(cap, false, errp);
}

void coroutine_fn cp_capture_await_instant(CpCapture *cap, int64_t early_us)
{
    int64_t us = cap->instant_us - early_us - g_get_real_time();

    if (us > 0) {
        qemu_co_sleep_ns(QEMU_CLOCK_REALTIME, us * SCALE_US);
    }
}

static void coroutine_fn wait_while_too_soon(Run *run)
{
    while (run->too_soon) {
        qemu_co_sleep_ns(QEMU_CLOCK_REALTIME, TOO_SOON_POLL_NS);
        cp_co_call(ask_if_too_soon, run);
    }
}

/* A collection may itself be waiting for a checkpoint in flight. */
static void coroutine_fn wait_for_space(CpCapture *cap)
{
    CpSession *session = cp_session();

    while (session->keep && cp_keep_is_behind(session->keep) &&
           !session->in_flight.length &&
           g_get_monotonic_time() < cap->wait_until) {
        qemu_co_sleep_ns(QEMU_CLOCK_REALTIME, TOO_SOON_POLL_NS);
    }
}

static void begin_job(void *writer)
{
    cp_writer_begin(writer);
}

static void coroutine_fn reach_instant(Run *run)
{
    CpCapture *cap = run->cap;

    wait_for_space(cap);
    /* This comes first, since a writer that has begun keeps a prune waiting. */
    cp_co_call(ask_if_too_soon, run);
    wait_while_too_soon(run);
    /* Any wait for a prune must not fall in the pause. */
    cp_worker_co_run(cap->worker, begin_job, cap->writer);
    cp_co_call(prepare, run);
    if (cap->protocol->choose_instant && !run->err && !run->outdated) {
        cap->protocol->choose_instant(cap, &run->err);
    }
    for (int pass = 0; !run->err && !run->outdated; pass++) {
        cp_worker_co_wait(cap->worker);
        cp_co_call(consider_freezing, run);
        if (run->err || run->outdated || run->frozen_at) {
            return;
        }
        if (run->too_soon) {
            wait_while_too_soon(run);
        } else if (run->ready) {
            cp_capture_await_instant(cap, 0);
        } else {
            copy_ahead(cap, pass > 0, &run->err);
        }
    }
}

static void write_blob(void *name, void *data, void *writer)
{
    cp_writer_put_blob(writer, name, g_bytes_get_data(data, NULL),
                       g_bytes_get_size(data));
}

static void blobs_job(void *opaque)
{
    CpCapture *cap = opaque;

    g_hash_table_foreach(cap->blobs, write_blob, cap->writer);
}

static bool coroutine_fn write_out(CpCapture *cap, int64_t since, Error **errp)
{
    set_pace(cap, false);
    if (!cap->protocol->frozen(cap, errp) ||
        !CALL_ALL(cap->states, finish, errp)) {
        return false;
    }
    cp_capture_put_blob(cap, CP_MACHINE_MAP, cp_machine_encode(cap->machine));
    cp_worker_submit(cap->worker, blobs_job, cap, 0);
    return cap->protocol->commit(cap, since, errp);
}

static void abort_job(void *writer)
{
    cp_writer_abort(writer);
}

void coroutine_fn cp_co_abort_writer(void)
{
    cp_worker_co_run(cp_session()->worker, abort_job, cp_session()->writer);
}

static void end(void *opaque)
{
    Run *run = opaque;

    FOR_EACH_PART(run->cap->states, i, end) {
        CALL(run->cap->states, i, end, run->committed);
    }
}

CpCaptureResult coroutine_fn cp_capture(CpCapture *cap, Error **errp)
{
    g_autoptr(GPtrArray) states = g_ptr_array_new();
    g_autoptr(GHashTable) blobs = g_hash_table_new_full(
        g_str_hash, g_str_equal, g_free, (GDestroyNotify)g_bytes_unref);
    Run run = { .cap = cap, .least_left_us = INT64_MAX };

    GLOBAL_STATE_CODE();
    cap->states = states;
    cap->blobs = blobs;
    cp_budget_plan(cap);
    if (!cap->origin && !cp_store_in_memory(cap->store)) {
        cap->grace = g_get_monotonic_time() + FULL_GRACE_US;
    }
    if (cap->protocol->begin) {
        cap->protocol->begin(cap);
    }
    set_pace(cap, false);
    reach_instant(&run);
    run.committed = !run.err && !run.outdated &&
                    write_out(cap, run.frozen_at, &run.err);
    if (!run.committed) {
        assert(run.outdated || run.err);
        FOR_EACH_PART(cap->states, i, abandon) {
            CALL(cap->states, i, abandon);
        }
        cp_co_abort_writer();
    }
    cp_co_call(end, &run);

    if (run.err) {
        error_propagate(errp, run.err);
        return CP_CAPTURE_FAILED;
    }
    return run.committed ? CP_CAPTURE_DONE : CP_CAPTURE_ABANDONED;
}
