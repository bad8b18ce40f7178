/*
 * The engine, with fake parts and a store in memory
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/engine/internal.h"
#include "qapi/error.h"
#include "qemu/module.h"
#include "fake.h"

#define CAPTURE_STEPS "b.prepare pause a.freeze b.freeze resume a.finish " \
                      "b.finish a.end CP_COMPLETED taken"

static void coroutine_fn serve_nothing(CpRequest *req)
{
}

/* Returns once the engine has done all that the request leads to. */
static int64_t ask(CpServeFunc *serve, void *options, const char *error)
{
    CpRequest req = { .serve = serve, .options = options };

    cp_submit_and_block(&req);
    cp_submit_and_block(&(CpRequest) { .serve = serve_nothing });
    if (error) {
        g_assert_nonnull(req.err);
        g_assert_nonnull(strstr(error_get_pretty(req.err), error));
        error_free(req.err);
    } else {
        error_propagate(&error_abort, req.err);
    }
    return req.id;
}

static void start(void)
{
    ask(cp_serve_start, &(CpStartOptions) { .has_interval = true }, NULL);
}

static int64_t take(const char *error)
{
    return ask(cp_serve_take, &(CpTakeOptions) {}, error);
}

static void load(int64_t id, const char *error)
{
    ask(cp_serve_load, &(CpLoadOptions) { .has_id = true, .id = id }, error);
}

static void stop(void)
{
    ask(cp_serve_stop, NULL, NULL);
}

/* A running VM whose checkpoint 0 has the value 10 */
static void set_up(void *unused, const void *data)
{
    fake_reset();
    fake.value = 10;
    start();
    g_assert_cmpstr(fake_steps(), ==, "a.prepare-all " CAPTURE_STEPS);
    fake.state = RUN_STATE_RUNNING;
}

static void tear_down(void *unused, const void *data)
{
    fake_reset();
    stop();
    g_assert_null(cp_session());
}

static void test_take(void *unused, const void *data)
{
    g_assert_cmpint(take(NULL), ==, 1);
    g_assert_cmpstr(fake_steps(), ==, "a.prepare " CAPTURE_STEPS);
    g_assert_cmpint(cp_session()->status->last->parent, ==, 0);
    g_assert_cmpint(cp_parent_id(), ==, 1);
}

static int passes_for(const int64_t *measures)
{
    g_auto(GStrv) pieces = NULL;

    fake.measures = measures;
    take(NULL);
    pieces = g_strsplit(fake_steps(), "copy_ahead", 0);
    return g_strv_length(pieces) - 1;
}

/* max-pause is 2 ms. */
static void test_passes(void *unused, const void *data)
{
    g_assert_cmpint(passes_for((int64_t[]) { 1000, 0 }), ==, 0);
    g_assert_cmpint(passes_for((int64_t[]) { 9000, 4000, 1001, 1000, 0 }), ==,
                    3);
    g_assert_cmpint(passes_for((int64_t[]) { 9000, 8900, 9500, 8000, 5000, 0 }),
                    ==, 3);
}

static void test_capture_fails(void *unused, const void *name)
{
    g_autoptr(CpStatus) status = NULL;

    fake.fail_at = name;
    fake.measures = (int64_t[]) { 9000, 0 };
    /* From the pause on, take-cp has had its answer. */
    take(g_str_has_suffix(name, "finish") ? NULL : name);
    g_assert_true(g_str_has_suffix(fake_steps(), "a.end-failed CP_FAILED"));
    g_assert_true(cp_was_lost(NULL) == g_str_has_suffix(name, "finish"));
    status = cp_status();
    g_assert_cmpint(status->failed, ==, 1);
    g_assert_cmpint(status->completed, ==, 1);
    g_assert_cmpint(status->parent, ==, 0);

    fake.measures = NULL;
    take(NULL);
    g_assert_cmpstr(fake_steps(), ==, "a.prepare " CAPTURE_STEPS);
    g_assert_false(cp_was_lost(NULL));
}

static void test_outdated(void *unused, const void *data)
{
    fake.outdated = 1;
    g_assert_cmpint(take(NULL), ==, 1);
    g_assert_cmpstr(fake_steps(), ==, "a.prepare b.prepare pause resume "
                    "b.abandon a.end-failed a.prepare " CAPTURE_STEPS);
}

static void begin_migration(void)
{
    fake.migrating = true;
}

static void test_migration(void *unused, const void *data)
{
    fake.act_at = "b.prepare";
    fake.act = begin_migration;
    take("it migrates");
    g_assert_null(strstr(fake_steps(), "pause"));
}

static void test_loadvm(void *unused, const void *when)
{
    fake.act_at = when;
    fake.act = cp_note_replaced;
    take(NULL);
    if (g_str_equal(when, "b.finish")) {
        /* That one is of the time before, so the VM does not descend from it */
        g_assert_null(strstr(fake_steps(), "taken"));
        g_assert_cmpint(cp_parent_id(), ==, CP_NO_ID);
        take(NULL);
    }
    g_assert_true(g_str_has_suffix(fake_steps(),
                                   "a.prepare-all " CAPTURE_STEPS));
    g_assert_false(cp_session()->status->last->has_parent);
}

static void coroutine_fn serve_urgent(CpRequest *req)
{
    g_string_append(fake.steps, "urgent ");
}

static void submit_urgent(void)
{
    static CpRequest req = { .serve = serve_urgent, .urgent = true };

    cp_submit(&req);
}

static void test_urgent(void *unused, const void *data)
{
    fake.act_at = "b.prepare";
    fake.act = submit_urgent;
    g_assert_cmpint(take(NULL), ==, 1);
    g_assert_cmpstr(fake_steps(), ==, "a.prepare b.prepare b.abandon "
                    "a.end-failed urgent a.prepare " CAPTURE_STEPS);
}

static void test_kinds(void *unused, const void *data)
{
    fake.value = 11;
    fake.skip_reset = true;
    load(0, NULL);
    g_assert_cmpint(fake.kind, ==, CP_LOAD_ROLLBACK);
    g_assert_cmpint(fake.value, ==, 10);
    g_assert_cmpstr(fake_steps(), ==, "a.check stop b.check a.apply b.apply "
                    "b.commit a.end start loaded");
    load(0, NULL);
    g_assert_true(g_str_has_prefix(fake_steps(), "a.check-again "));

    stop();
    fake_steps();
    fake.skip_reset = false;
    load(0, NULL);
    g_assert_cmpint(fake.kind, ==, CP_LOAD_FULL);
    g_assert_cmpstr(fake_steps(), ==, "a.check b.check stop a.apply b.apply "
                    "reset b.repair b.finish b.commit a.end start loaded");

    fake.state = RUN_STATE_PRELAUNCH;
    load(0, NULL);
    g_assert_cmpint(fake.kind, ==, CP_LOAD_FRESH);
    g_assert_cmpint(fake.state, ==, RUN_STATE_PAUSED);
}

static void test_load_fails(void *unused, const void *name)
{
    bool touched = !g_str_has_suffix(name, "check") && strcmp(name, "a.apply");
    const char *steps;

    fake.value = 11;
    take(NULL);
    fake_steps();
    fake.value = 12;
    fake.fail_at = name;
    load(0, name);
    steps = fake_steps();
    g_assert_cmpint(fake.value, ==, 12);
    g_assert_cmpint(cp_parent_id(), ==, 1);
    g_assert_null(strstr(steps, "loaded"));
    g_assert_true((strstr(steps, "b.revert a.revert") == NULL) ==
                  g_str_has_suffix(name, "check"));
    g_assert_cmpint(fake.state, ==, g_str_equal(name, "b.commit")
                    ? RUN_STATE_INTERNAL_ERROR : RUN_STATE_RUNNING);

    load(0, NULL);
    g_assert_cmpint(fake.value, ==, 10);
    g_assert_cmpint(fake.kind, ==, touched ? CP_LOAD_FULL : CP_LOAD_ROLLBACK);
}

static void test_session_state(void *unused, const void *data)
{
    take(NULL);
    take(NULL);
    /* The guest has run since, so this takes a closing checkpoint. */
    stop();
    g_assert_cmpint(fake.session_uses, ==, 4);
    take("Checkpointing is off");

    fake_reset();
    start();
    g_assert_cmpstr(fake_steps(), ==, "a.prepare-all " CAPTURE_STEPS);
    g_assert_cmpint(cp_session()->status->completed, ==, 1);
    stop();
    g_assert_cmpstr(fake_steps(), ==, "");
    g_assert_cmpint(fake.session_uses, ==, 1);
}

static void test_count(void *unused, const void *data)
{
    tear_down(NULL, NULL);
    ask(cp_serve_start, &(CpStartOptions) { .has_count = true, .count = 2 },
        NULL);
    g_assert_nonnull(cp_session());
    take(NULL);
    g_assert_null(cp_session());
}

static void test_blocker(void *unused, const void *data)
{
    tear_down(NULL, NULL);
    fake.block_start = true;
    ask(cp_serve_start, &(CpStartOptions) {}, "the feature objects");
    g_assert_null(cp_session());
}

static bool coroutine_fn choose_instant(CpCapture *cap, Error **errp)
{
    cap->instant_us = g_get_real_time() + 20000;
    return cp_capture_pass(cap, errp);
}

static bool coroutine_fn commit(CpCapture *cap, int64_t since, Error **errp)
{
    g_assert_cmpint(cap->manifest->time_us, >=, cap->instant_us);
    return cp_solo_protocol.commit(cap, since, errp);
}

static void coroutine_fn serve_protocol(CpRequest *req)
{
    cp_take_and_answer();
}

static void test_protocol(void *unused, const void *data)
{
    static CpProtocol protocol = {
        .refusal = "ask the other one",
        .choose_instant = choose_instant,
        .commit = commit,
    };

    tear_down(NULL, NULL);
    fake_steps();
    protocol.frozen = cp_solo_protocol.frozen;
    fake.protocol = &protocol;
    start();
    take("ask the other one");
    g_assert_cmpstr(fake_steps(), ==, "");
    g_assert_cmpint(ask(serve_protocol, NULL, NULL), ==, 0);
    g_assert_true(g_str_has_prefix(fake_steps(), "a.prepare-all b.prepare "
                                   "a.copy_ahead pause"));
    fake.outdated = 1;
    ask(serve_protocol, NULL, "The VM changed");
}

static void add(const char *name, void (*test)(void *, const void *),
                const char *step)
{
    g_autofree char *path = g_strjoin("/", "/engine", name, step, NULL);

    g_test_add_vtable(path, 0, step, set_up, test, tear_down);
}

static void register_tests(void)
{
    static const char *const capture_steps[] = {
        "b.prepare", "a.copy_ahead", "a.freeze", "b.freeze", "a.finish",
        "b.finish",
    };
    static const char *const load_steps[] = {
        "a.check", "b.check", "a.apply", "b.apply", "b.repair", "b.finish",
        "b.commit",
    };

    add("steps-come-in-order", test_take, NULL);
    add("passes-end-when-the-rest-fits-or-gains-nothing", test_passes, NULL);
    for (int i = 0; i < ARRAY_SIZE(capture_steps); i++) {
        add("failed-capture-leaves-the-base", test_capture_fails,
            capture_steps[i]);
    }
    add("outdated-capture-starts-again", test_outdated, NULL);
    add("capture-gives-way-to-migration", test_migration, NULL);
    add("loadvm-drops-the-base", test_loadvm, "b.prepare");
    add("loadvm-drops-the-base", test_loadvm, "b.finish");
    add("urgent-request-goes-first", test_urgent, NULL);
    add("kinds-of-load", test_kinds, NULL);
    for (int i = 0; i < ARRAY_SIZE(load_steps); i++) {
        add("failed-load-changes-nothing", test_load_fails, load_steps[i]);
    }
    add("state-ends-with-the-session", test_session_state, NULL);
    add("count-ends-the-session", test_count, NULL);
    add("blocker-refuses-a-start", test_blocker, NULL);
    add("protocol-chooses-the-instant", test_protocol, NULL);
}

libqos_init(register_tests);
