/*
 * Taking one checkpoint: copy passes, the pause, the commit
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/format/format.h"
#include "qapi/error.h"
#include "qemu/timer.h"
#include "trace/trace-cp.h"
#include "capture.h"
#include "internal.h"
#include "vm.h"
#include "worker.h"

/* Passes that gain nothing on the guest before we stop it all the same. */
#define MAX_SETBACKS 2
/* The last passes begin this long before an agreed instant. */
#define LEAD_US 4000
/* A full checkpoint is most of a store, so it gets this long to be small. */
#define FULL_GRACE_US (2 * G_USEC_PER_SEC)
/* How often a capture that is too soon looks again. */
#define PATIENCE_STEP_NS (5 * SCALE_MS)
/* A member's monitor, and the rest of its group, wait as long as it does. */
#define MEMBER_PATIENCE_US (5 * G_USEC_PER_SEC)

/*
 * Devices freeze first, because saving them may write to RAM.  RAM is copied
 * ahead last, because it changes fastest.  The replay log changes the devices
 * once all else is secured.
 */
static const CpCaptureOps *const participants[] = {
    &cp_capture_devices,
    &cp_capture_view,
    &cp_capture_boot,
    &cp_capture_boot_files,
    &cp_capture_boot_images,
    &cp_capture_counter,
    &cp_capture_disks,
    &cp_capture_ram,
    &cp_capture_hold,
    &cp_capture_links,
    &cp_capture_replay,
    &cp_capture_hardware,
    &cp_capture_throttling,
    &cp_capture_secret,
};

typedef struct Run {
    CpCapture *cap;
    void *state[ARRAY_SIZE(participants)];
    Error *err;
    bool outdated;
    bool too_soon;
    int64_t least_left_us;
    int setbacks;
    bool ready; /* to freeze, but for the agreed instant */
    int64_t frozen_at; /* 0 until the pause is over */
    bool committed;
} Run;

typedef struct Blob {
    CpWriter *writer;
    char *name;
    GBytes *data;
} Blob;

/* Visit, as @i, the participants that have @step, up to an error. */
#define FOR_EACH_STEP(run, i, step) \
    for (int i = 0; i < ARRAY_SIZE(participants) && !(run)->err; i++) \
        if (participants[i]->step)

const CpMapRoot *cp_capture_base(CpCapture *cap, const char *name,
                                 uint64_t size)
{
    const CpMapRoot *root = cap->base ? cp_manifest_map(cap->base, name, NULL)
                                      : NULL;

    return root && root->size == size ? root : NULL;
}

static void put_blob_job(void *opaque)
{
    Blob *blob = opaque;

    cp_writer_put_blob(blob->writer, blob->name,
                       g_bytes_get_data(blob->data, NULL),
                       g_bytes_get_size(blob->data));
    g_bytes_unref(blob->data);
    g_free(blob->name);
    g_free(blob);
}

void cp_capture_put_blob(CpCapture *cap, const char *name, GBytes *data)
{
    Blob *blob = g_new(Blob, 1);

    *blob = (Blob) { cap->writer, g_strdup(name), g_bytes_ref(data) };
    cp_worker_submit(cap->worker, put_blob_job, blob, 0);
}

static void set_pace(CpCapture *cap, bool racing)
{
    cap->racing = racing;
    cp_writer_set_deadline(cap->writer,
                           racing ? 0 : MAX(cap->deadline, cap->grace));
}

void cp_capture_hurry(CpCapture *cap)
{
    cap->deadline = 0;
    cap->patient = false;
    set_pace(cap, cap->racing);
}

bool cp_capture_check(Error **errp)
{
    bool ok = cp_machine_ready(errp);

    for (int i = 0; ok && i < ARRAY_SIZE(participants); i++) {
        ok = !participants[i]->check || participants[i]->check(errp);
    }
    return ok;
}

static bool too_soon(const CpCapture *cap)
{
    for (int i = 0; cap->patient && i < ARRAY_SIZE(participants); i++) {
        if (participants[i]->too_soon && participants[i]->too_soon()) {
            return true;
        }
    }
    return false;
}

static void prepare(void *opaque)
{
    Run *run = opaque;

    run->outdated = cp_machine_migrating();
    if (run->outdated || !cp_capture_check(&run->err)) {
        return;
    }
    for (int i = 0; i < ARRAY_SIZE(participants) && !run->err; i++) {
        run->state[i] = participants[i]->prepare
                        ? participants[i]->prepare(run->cap, &run->err)
                        : run->cap;
    }
}

static void freeze(Run *run)
{
    CpManifest *manifest = run->cap->manifest;
    int64_t start;

    /* Not afterwards: the vCPUs need the BQL to get going again. */
    cp_machine_describe(run->cap->machine);
    start = g_get_monotonic_time();
    cp_pause_begin(run->cap->group);
    trace_cp_freeze_step(-1, g_get_monotonic_time() - start);
    manifest->time_us = g_get_real_time();
    manifest->guest_ns = qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL);
    /* A vCPU may have finished an unplug on its way to the stop. */
    run->outdated = run->cap->machine->cpus != cp_machine_cpus() ||
                    run->cap->cancelled;
    FOR_EACH_STEP(run, i, outdated) {
        run->outdated |= participants[i]->outdated(run->state[i]);
    }
    FOR_EACH_STEP(run, i, freeze) {
        if (!run->outdated) {
            participants[i]->freeze(run->state[i], &run->err);
            trace_cp_freeze_step(i, g_get_monotonic_time() - start);
        }
    }
    cp_pause_end();

    run->frozen_at = g_get_monotonic_time();
    manifest->pause_us = run->frozen_at - start;
    for (int i = 0; i < ARRAY_SIZE(participants); i++) {
        if (participants[i]->thaw) {
            participants[i]->thaw(run->state[i]);
        }
    }
}

/* Freeze, unless another pass is both needed and likely to help. */
static void consider_freezing(void *opaque)
{
    Run *run = opaque;
    int64_t left_us = 0;

    run->outdated = run->cap->outdated || run->cap->cancelled ||
                    cp_machine_migrating();
    if (run->outdated || !cp_writer_check(run->cap->writer, &run->err) ||
        !cp_machine_ready(&run->err)) {
        return;
    }
    run->too_soon = too_soon(run->cap);
    if (run->too_soon) {
        return;
    }
    FOR_EACH_STEP(run, i, measure) {
        left_us += participants[i]->measure(run->state[i]);
    }
    trace_cp_measure(left_us);

    if (left_us < run->least_left_us - run->least_left_us / 8) {
        run->least_left_us = left_us;
    } else {
        run->setbacks++;
    }
    /* The other half is for stopping, devices, and what comes meanwhile. */
    if (left_us <= run->cap->max_pause_us / 2 || run->setbacks > MAX_SETBACKS) {
        run->ready = true;
    }
    if (run->ready && g_get_real_time() >= run->cap->instant_us) {
        freeze(run);
    }
}

static void begin_job(void *opaque)
{
    CpCapture *cap = opaque;

    cp_writer_begin(cap->writer);
    if (cap->group) {
        cp_writer_catch_up(cap->writer);
    }
}

static void new_id_job(void *opaque)
{
    Run *run = opaque;

    run->cap->manifest->id = cp_writer_new_id(run->cap->writer);
    cp_writer_check(run->cap->writer, &run->err);
}

static void commit_job(void *opaque)
{
    Run *run = opaque;

    run->committed = cp_writer_commit(run->cap->writer, run->cap->manifest,
                                      run->frozen_at, &run->err);
}

static void abort_job(void *opaque)
{
    cp_writer_abort(opaque);
}

static void end(void *opaque)
{
    Run *run = opaque;

    for (int i = 0; i < ARRAY_SIZE(participants) && run->state[i]; i++) {
        if (participants[i]->end) {
            participants[i]->end(run->state[i], run->committed);
        }
    }
}

static void measure(void *opaque)
{
    Run *run = opaque;

    FOR_EACH_STEP(run, i, measure) {
        participants[i]->measure(run->state[i]);
    }
}

static void coroutine_fn copy_ahead(Run *run, bool racing)
{
    set_pace(run->cap, racing);
    FOR_EACH_STEP(run, i, copy_ahead) {
        participants[i]->copy_ahead(run->state[i], &run->err);
    }
}

static void coroutine_fn sleep_until(int64_t real_us)
{
    int64_t us = real_us - g_get_real_time();

    if (us > 0) {
        qemu_co_sleep_ns(QEMU_CLOCK_REALTIME, us * SCALE_US);
    }
}

static void look_again(void *opaque)
{
    Run *run = opaque;

    run->too_soon = too_soon(run->cap);
}

/* The guest runs meanwhile. */
static void coroutine_fn bide_time(Run *run)
{
    int64_t limit = run->cap->group
                    ? g_get_monotonic_time() + MEMBER_PATIENCE_US : INT64_MAX;

    while (run->too_soon && g_get_monotonic_time() < limit) {
        qemu_co_sleep_ns(QEMU_CLOCK_REALTIME, PATIENCE_STEP_NS);
        cp_co_call(look_again, run);
    }
}

/* The first pass may be long, so it comes before an instant is agreed. */
static void coroutine_fn arm(Run *run)
{
    cp_co_call(measure, run);
    copy_ahead(run, false);
    if (!run->err && run->cap->group->armed(run->cap, &run->err)) {
        sleep_until(run->cap->instant_us - LEAD_US);
    }
}

static void coroutine_fn reach_instant(Run *run)
{
    /* This comes first, since a writer that has begun keeps a prune waiting. */
    cp_co_call(look_again, run);
    bide_time(run);
    /* A member has to freeze at the instant that its group agrees on. */
    run->cap->patient &= !run->cap->group;
    /* Any wait for a prune must not fall in the pause. */
    cp_worker_co_run(run->cap->worker, begin_job, run->cap);
    cp_co_call(prepare, run);
    if (run->cap->group && !run->err && !run->outdated) {
        arm(run);
    }
    for (int pass = 0; !run->err && !run->outdated; pass++) {
        cp_worker_co_wait(run->cap->worker);
        cp_co_call(consider_freezing, run);
        if (run->outdated || run->frozen_at) {
            return;
        }
        if (run->too_soon) {
            bide_time(run);
        } else if (run->ready) {
            sleep_until(run->cap->instant_us);
        } else {
            copy_ahead(run, pass > 0);
        }
    }
}

static void coroutine_fn write_out(Run *run)
{
    CpCapture *cap = run->cap;
    g_autoptr(GBytes) description = NULL;

    set_pace(cap, false);
    if (cap->group) {
        cap->group->frozen(cap, &run->err);
    } else {
        cp_worker_co_run(cap->worker, new_id_job, run);
        if (!run->err) {
            cap->captured(cap->manifest->id);
        }
    }

    FOR_EACH_STEP(run, i, finish) {
        participants[i]->finish(run->state[i], &run->err);
    }
    if (run->err) {
        return;
    }
    description = cp_machine_encode(cap->machine);
    cp_capture_put_blob(cap, CP_MACHINE_MAP, description);
    if (cap->group) {
        run->committed = cap->group->commit(cap, run->frozen_at, &run->err);
    } else {
        cp_worker_co_run(cap->worker, commit_job, run);
    }
}

CpCaptureResult coroutine_fn cp_capture(CpCapture *cap, Error **errp)
{
    g_autoptr(CpMachine) machine = g_new0(CpMachine, 1);
    Run run = { .cap = cap, .least_left_us = INT64_MAX };

    cap->machine = machine;
    cap->grace = cap->base || cp_store_in_memory(cap->store)
                 ? 0 : g_get_monotonic_time() + FULL_GRACE_US;
    set_pace(cap, false);
    reach_instant(&run);
    if (!run.err && !run.outdated) {
        write_out(&run);
    }
    if (!run.committed) {
        for (int i = 0; i < ARRAY_SIZE(participants) && run.state[i]; i++) {
            if (participants[i]->abandon) {
                participants[i]->abandon(run.state[i]);
            }
        }
        cp_worker_co_run(cap->worker, abort_job, cap->writer);
    }
    cp_co_call(end, &run);

    if (run.err) {
        error_propagate(errp, run.err);
        return CP_CAPTURE_FAILED;
    }
    return run.committed ? CP_CAPTURE_DONE : CP_CAPTURE_OUTDATED;
}

void cp_capture_stop(void)
{
    for (int i = 0; i < ARRAY_SIZE(participants); i++) {
        if (participants[i]->stop) {
            participants[i]->stop();
        }
    }
}
