/*
 * What the engine finds here in the place of QEMU and of registry.c
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block.h"
#include "checkpoint/exports.h"
#include "cp/checkpoint/engine/internal.h"
#include "migration/global_state.h"
#include "qapi/error.h"
#include "qapi/qapi-events-checkpoint.h"
#include "fake.h"

Fake fake;

void fake_reset(void)
{
    GString *steps = fake.steps ?: g_string_new(NULL);

    fake = (Fake) { RUN_STATE_PAUSED, .steps = g_string_truncate(steps, 0) };
}

const char *fake_steps(void)
{
    static char *last;

    g_free(last);
    last = g_strchomp(g_strdup(fake.steps->str));
    g_string_truncate(fake.steps, 0);
    return last;
}

static bool step(const char *name, Error **errp)
{
    g_string_append_printf(fake.steps, "%s ", name);
    if (!g_strcmp0(fake.act_at, name)) {
        fake.act_at = NULL;
        fake.act();
    }
    if (!g_strcmp0(fake.fail_at, name)) {
        fake.fail_at = NULL;
        error_setg(errp, "%s has failed", name);
        return false;
    }
    return true;
}

/* The VM */

#define FAKE(prototype, ...) prototype { __VA_ARGS__; }

static RunState state_before;

FAKE(RunState runstate_get(void), return fake.state)
FAKE(bool runstate_check(RunState state), return fake.state == state)
FAKE(bool runstate_is_running(void), return fake.state == RUN_STATE_RUNNING)
FAKE(void cp_runstate_force(RunState state), fake.state = state)
FAKE(void qemu_system_reset(ShutdownCause cause), step("reset", NULL))
FAKE(void global_state_store(void))
FAKE(void bdrv_drain_all(void))
FAKE(void bdrv_drain_all_begin(void))
FAKE(void bdrv_drain_all_end(void))
FAKE(void qapi_event_send_cp_completed(CpInfo *arg), step("CP_COMPLETED", NULL))
FAKE(void qapi_event_send_cp_failed(const char *error), step("CP_FAILED", NULL))

FAKE(void cp_vm_follow(void))
FAKE(int cp_vm_spare_cores(void), return 1)
FAKE(bool cp_vm_migrating(void), return fake.migrating)
FAKE(void cp_pause_begin(CpPauseFunc *func), step("pause", NULL))
FAKE(void cp_pause_end(void), step("resume", NULL))
FAKE(void cp_vcpus_unpark(void))
FAKE(bool cp_secret_for_load(const char *id, GBytes **secret, Error **errp),
     return true)
FAKE(bool cp_secret_for_start(const CpStartOptions *opts, GBytes **secret,
                              Error **errp), return true)
FAKE(void cp_secret_plan_load(CpLoad *load, GBytes *used))
FAKE(void cp_secret_note_start(CpSession *session, const CpStartOptions *opts))
FAKE(void cp_secret_note_load(CpStore *store))
FAKE(bool cp_secret_check(Error **errp), return true)

bool cp_vm_check(Error **errp)
{
    if (fake.migrating) {
        error_setg(errp, "it migrates");
    }
    return !fake.migrating;
}

void cp_stop_for_load(bool quiet)
{
    step("stop", NULL);
    state_before = fake.state;
    fake.state = RUN_STATE_RESTORE_VM;
}

void cp_resume_after_load(bool quiet)
{
    step("start", NULL);
    fake.state = state_before;
}

/* Part "a" has the value, and some state for the session. */

static void free_uses(void *state)
{
    g_autofree int *uses = state;

    g_assert_null(cp_session());
    fake.session_uses = *uses;
}

typedef struct A {
    CpCapture *cap;
    int value;
    bool applied;
} A;

static void *a_prepare(CpCapture *cap, Error **errp)
{
    int *uses = cp_session_get("uses") ?:
                cp_session_set("uses", g_new0(int, 1), free_uses);

    ++*uses;
    cap->machine->cpu = g_new0(CpCpu, 1);
    return step(cap->base ? "a.prepare" : "a.prepare-all", errp)
           ? g_memdup2(&(A) { cap }, sizeof(A)) : NULL;
}

static int64_t a_measure(void *opaque)
{
    return fake.measures && *fake.measures ? *fake.measures++ : 0;
}

static bool a_freeze(void *opaque, Error **errp)
{
    ((A *)opaque)->value = fake.value;
    return step("a.freeze", errp);
}

static bool coroutine_fn a_finish(void *opaque, Error **errp)
{
    A *a = opaque;

    cp_capture_put_blob(a->cap, "value", g_bytes_new(&a->value, sizeof(int)));
    return step("a.finish", errp);
}

static void a_end(void *opaque, bool success)
{
    step(success ? "a.end" : "a.end-failed", NULL);
    g_free(opaque);
}

static void *a_check(CpLoad *load, Error **errp)
{
    g_autoptr(GBytes) data = cp_store_read_blob(load->store, load->manifest,
                                                "value", sizeof(int),
                                                &error_abort);
    A a = { .value = *(int *)g_bytes_get_data(data, NULL) };

    fake.kind = load->kind;
    return step(load->again ? "a.check-again" : "a.check", errp)
           ? g_memdup2(&a, sizeof(a)) : NULL;
}

static void a_swap(A *a)
{
    int value = fake.value;

    fake.value = a->value;
    a->value = value;
    a->applied = !a->applied;
}

static bool a_apply(void *opaque, Error **errp)
{
    a_swap(opaque);
    return step("a.apply", errp);
}

static void a_revert(void *opaque)
{
    step("a.revert", NULL);
    if (((A *)opaque)->applied) {
        a_swap(opaque);
    }
}

#define STEP(part, name) \
    static bool part##_##name(void *opaque, Error **errp) \
    { \
        return step(#part "." #name, errp); \
    }

STEP(a, copy_ahead)

static const CpCaptureOps capture_a = {
    .prepare = a_prepare,
    .measure = a_measure,
    .copy_ahead = a_copy_ahead,
    .freeze = a_freeze,
    .finish = a_finish,
    .end = a_end,
};

static const CpLoadOps load_a = {
    .check = a_check,
    .check_while_running = true,
    .apply = a_apply,
    .revert = a_revert,
    .end = a_end,
};

/* Part "b" only has steps. */

STEP(b, freeze)
STEP(b, finish)
STEP(b, repair)
STEP(b, commit)
static FAKE(bool b_outdated(void *opaque), return fake.outdated-- > 0)
static FAKE(void b_abandon(void *opaque), step("b.abandon", NULL))
static FAKE(bool b_skip_reset(void *opaque), return fake.skip_reset)
static FAKE(void b_revert(void *opaque), step("b.revert", NULL))
static FAKE(void *b_prepare(CpCapture *cap, Error **errp),
            return step("b.prepare", errp) ? cap : NULL)
static FAKE(void *b_check(CpLoad *load, Error **errp),
            return step("b.check", errp) ? load : NULL)

static bool b_apply(void *opaque, Error **errp)
{
    ((CpLoad *)opaque)->touched = true;
    return step("b.apply", errp);
}

static const CpCaptureOps capture_b = {
    .prepare = b_prepare,
    .outdated = b_outdated,
    .freeze = b_freeze,
    .finish = b_finish,
    .abandon = b_abandon,
};

static const CpLoadOps load_b = {
    .check = b_check,
    .apply = b_apply,
    .skip_reset = b_skip_reset,
    .repair = b_repair,
    .finish = b_finish,
    .commit = b_commit,
    .revert = b_revert,
};

/* The feature */

static bool check_start(const CpStartOptions *opts, Error **errp)
{
    if (fake.block_start) {
        error_setg(errp, "the feature objects");
    }
    return !fake.block_start;
}

static FAKE(void started(CpSession *session, const CpStartOptions *opts),
            session->protocol = fake.protocol ?: session->protocol)
static FAKE(bool forbids_overlap(void), return fake.forbid_overlap)
static FAKE(void taken(CpManifest *manifest),
            step(cp_overtaken() ? "taken-late" : "taken", NULL))
static FAKE(void loaded(const CpLoad *load), step("loaded", NULL))
static FAKE(void replaced(void), step("replaced", NULL))

static const CpListener feature = {
    .check_start = check_start,
    .forbids_overlap = forbids_overlap,
    .started = started,
    .taken = taken,
    .loaded = loaded,
    .replaced = replaced,
};

const CpCaptureOps *const cp_capture_parts[] = { &capture_a, &capture_b, NULL };
const CpLoadOps *const cp_load_parts[] = { &load_a, &load_b, NULL };
const CpListener *const cp_listeners[] = { &feature, NULL };
