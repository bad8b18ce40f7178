/*
 * Periodic checkpoints on a disk whose syncs the test holds up, or fails
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/engine/internal.h"
#include "cp/checkpoint/store/internal.h"
#include "qapi/error.h"
#include "qemu/main-loop.h"
#include "qemu/module.h"
#include "fake.h"

#define WRITTEN "b.prepare pause a.freeze b.freeze resume a.finish b.finish"
#define ENDED WRITTEN " a.end"
/* No interval ends by itself. */
#define INTERVAL_MS 1000000

static struct {
    CpFsOps ops;
    QemuEvent open;
    int error; /* atomic: of the next sync */
} disk;

static int sync_when_open(void *file)
{
    qemu_event_wait(&disk.open);
    return qatomic_xchg(&disk.error, 0);
}

static void coroutine_fn serve_nothing(CpRequest *req)
{
    g_string_append(fake.steps, "served ");
}

static void ask(CpServeFunc *serve, void *options)
{
    CpRequest req = { .serve = serve, .options = options };

    cp_submit_and_block(&req);
    error_propagate(&error_abort, req.err);
}

static void assert_nothing_happens(void)
{
    for (int i = 0; i < 40; i++) {
        main_loop_wait(true);
        g_usleep(500);
    }
    g_assert_cmpstr(fake_steps(), ==, "");
}

static void interval_ends(void)
{
    fake.value++;
    cp_session()->due = true;
    cp_loop_wake();
}

static void run_until(const char *steps)
{
    g_autofree char *expected = g_strconcat(steps, " ", NULL);

    while (fake.steps->len < strlen(expected)) {
        main_loop_wait(false);
    }
    g_assert_cmpstr(fake_steps(), ==, steps);
}

/* Checkpoint N has the value N.  0 is durable, and 1 waits for the disk. */
static void start(CpStartOptions opts)
{
    g_autofree char *store = g_build_filename(g_get_user_data_dir(), "store",
                                              NULL);

    g_assert_no_errno(g_mkdir_with_parents(g_get_user_data_dir(), 0700));
    fake_reset();
    opts.store = store;
    opts.has_interval = true;
    opts.interval = INTERVAL_MS;
    ask(cp_serve_start, &opts);
    ask(serve_nothing, NULL);
    fake_steps();

    qemu_event_init(&disk.open, false);
    disk.ops = *cp_session()->store->fs->ops;
    disk.ops.sync = sync_when_open;
    cp_session()->store->fs->ops = &disk.ops;
    fake.state = RUN_STATE_RUNNING;
    interval_ends();
    run_until("a.prepare " WRITTEN);
}

/* The one before goes in flight, and so does this one. */
static void take_second(void)
{
    interval_ends();
    run_until("a.end a.prepare " ENDED);
}

static void stop(void)
{
    ask(cp_serve_stop, NULL);
    qemu_event_destroy(&disk.open);
}

static void assert_stored(int64_t id, int64_t parent)
{
    g_autoptr(CpManifest) manifest = cp_store_get(cp_history.store, id,
                                                  &error_abort);
    g_autoptr(GBytes) value = cp_store_read_blob(cp_history.store, manifest,
                                                 "value", sizeof(int),
                                                 &error_abort);

    g_assert_cmpint(manifest->parent, ==, parent);
    g_assert_cmpint(*(int *)g_bytes_get_data(value, NULL), ==, id);
}

static void test_news_waits(void)
{
    CpRequest req = { .serve = serve_nothing, .urgent = true };

    start((CpStartOptions) { .has_keep = true, .keep = 1 });
    take_second();
    cp_submit(&req);
    interval_ends();
    assert_nothing_happens();
    g_assert_cmpint(cp_parent_id(), ==, 0);
    assert_stored(0, CP_NO_ID);

    fake.state = RUN_STATE_PAUSED;
    qemu_event_set(&disk.open);
    run_until("CP_COMPLETED taken-late CP_COMPLETED taken served");
    g_assert_cmpint(cp_session()->base->id, ==, 2);
    g_assert_true(cp_store_was_pruned(cp_history.store, 1));
    assert_stored(2, 1);
    stop();
}

static void test_bound(void)
{
    start((CpStartOptions) {});
    take_second();
    for (int id = 3; id <= 16; id++) {
        interval_ends();
        run_until("a.prepare " ENDED);
    }
    interval_ends();
    assert_nothing_happens();
    fake.state = RUN_STATE_PAUSED;
    qemu_event_set(&disk.open);
    ask(serve_nothing, NULL);
    g_assert_cmpint(cp_session()->status->completed, ==, 17);
    for (int id = 1; id <= 16; id++) {
        assert_stored(id, id - 1);
    }
    stop();
}

static void test_failure(void)
{
    start((CpStartOptions) {});
    take_second();
    qatomic_set(&disk.error, -EIO);
    qemu_event_set(&disk.open);
    run_until("CP_FAILED CP_FAILED");
    g_assert_cmpint(cp_parent_id(), ==, 0);

    fake.value++;
    stop();
    g_assert_true(g_str_has_prefix(fake_steps(), "a.prepare-all "));
    assert_stored(3, 0);
}

static void test_failure_with_none_in_flight(void)
{
    start((CpStartOptions) {});
    qatomic_set(&disk.error, -EIO);
    qemu_event_set(&disk.open);
    run_until("b.abandon a.end-failed CP_FAILED");
    fake.value++;
    stop();
    g_assert_true(g_str_has_prefix(fake_steps(), "a.prepare "));
    assert_stored(2, 0);
}

static void test_loadvm(void)
{
    start((CpStartOptions) {});
    take_second();
    cp_note_replaced();
    interval_ends();
    run_until("replaced a.prepare-all " WRITTEN);
    qemu_event_set(&disk.open);
    run_until("a.end CP_COMPLETED CP_COMPLETED CP_COMPLETED taken");
    assert_stored(2, 1);
    assert_stored(3, CP_NO_ID);
    stop();
}

static void test_count(void)
{
    start((CpStartOptions) { .has_count = true, .count = 3 });
    interval_ends();
    run_until("a.end a.prepare " WRITTEN);
    interval_ends();
    assert_nothing_happens();
    qemu_event_set(&disk.open);
    run_until("a.end CP_COMPLETED taken-late CP_COMPLETED taken");
    g_assert_null(cp_session());
    stop();
}

static void test_forbidden(void)
{
    start((CpStartOptions) {});
    qemu_event_set(&disk.open);
    run_until("a.end CP_COMPLETED taken");
    qemu_event_reset(&disk.open);
    fake.forbid_overlap = true;
    interval_ends();
    run_until("a.prepare " WRITTEN);
    interval_ends();
    assert_nothing_happens();
    qemu_event_set(&disk.open);
    stop();
}

static void register_tests(void)
{
    g_test_add_func("/overlap/news-and-requests-wait-for-the-disk",
                    test_news_waits);
    g_test_add_func("/overlap/only-so-many-are-in-flight", test_bound);
    g_test_add_func("/overlap/failure-drops-the-base", test_failure);
    g_test_add_func("/overlap/failure-with-none-in-flight-keeps-the-base",
                    test_failure_with_none_in_flight);
    g_test_add_func("/overlap/loadvm-ends-the-line", test_loadvm);
    g_test_add_func("/overlap/count-is-not-exceeded", test_count);
    g_test_add_func("/overlap/feature-forbids-it", test_forbidden);
}

libqos_init(register_tests);
