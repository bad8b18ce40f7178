/*
 * Which checkpoint a recovery goes back to
 *
 * Checkpoint N is taken at 100 * N of the guest's time.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/recovery/internal.h"
#include "cp/checkpoint/store/maintenance.h"
#include "qapi/error.h"
#include "qemu/module.h"

typedef struct Rig {
    CpStore *store;
    CpWriter *writer;
    CpChooser *chooser;
    int64_t parent;
} Rig;

static void take(Rig *rig, int64_t now)
{
    g_autoptr(CpManifest) m = cp_manifest_new();

    m->id = cp_writer_new_id(rig->writer);
    m->parent = rig->parent;
    m->guest_ns = now;
    cp_writer_commit(rig->writer, m, 0, &error_abort);
    cp_chooser_taken(rig->chooser, m, now);
    rig->parent = m->id;
}

static int64_t crash(Rig *rig, CpCrash kind, int64_t floor, int64_t now)
{
    g_autoptr(CpManifest) m = cp_chooser_choose(rig->chooser, kind, floor, now);

    rig->parent = m ? m->id : rig->parent;
    return m ? m->id : CP_NO_ID;
}

static int64_t panic(Rig *rig, int64_t now)
{
    return crash(rig, CP_CRASH_PANIC, 0, now);
}

/* Checkpoints 0 to 5, of which it remembers four */
static void set_up(Rig *rig, const void *unused)
{
    rig->store = cp_store_create(NULL, NULL, &error_abort);
    rig->writer = cp_writer_new(rig->store);
    rig->parent = CP_NO_ID;
    rig->chooser = cp_chooser_new(rig->store, 4);
    for (int i = 0; i < 6; i++) {
        take(rig, 100 * i);
    }
}

static void tear_down(Rig *rig, const void *unused)
{
    cp_chooser_free(rig->chooser);
    cp_writer_free(rig->writer);
    cp_store_unref(rig->store);
}

static void test_further_back(Rig *rig, const void *unused)
{
    /* The last two are no longer remembered, but still in the store. */
    for (int id = 4; id >= 0; id--) {
        g_assert_cmpint(panic(rig, 550), ==, id);
    }
    g_assert_cmpint(panic(rig, 550), ==, CP_NO_ID);
}

static void test_retry_window(Rig *rig, const void *unused)
{
    g_assert_cmpint(panic(rig, 600), ==, 4);
    g_assert_true(cp_chooser_in_retry_window(rig->chooser, 699));
    g_assert_false(cp_chooser_in_retry_window(rig->chooser, 700));

    /* One that is taken within the window is as suspect as checkpoint 5. */
    take(rig, 450);
    g_assert_cmpint(panic(rig, 460), ==, 3);
    /* An earlier crash does not shorten the window. */
    g_assert_true(cp_chooser_in_retry_window(rig->chooser, 699));

    take(rig, 700);
    take(rig, 800);
    g_assert_cmpint(panic(rig, 850), ==, 7);
}

static void test_heartbeat(Rig *rig, const void *unused)
{
    cp_chooser_heartbeat(rig->chooser);
    take(rig, 600);
    take(rig, 700);
    take(rig, 800);
    g_assert_cmpint(crash(rig, CP_CRASH_HEARTBEAT, 0, 850), ==, 4);
}

static void test_heartbeat_below_floor(Rig *rig, const void *unused)
{
    cp_chooser_heartbeat(rig->chooser);
    take(rig, 600);
    take(rig, 700);
    g_assert_cmpint(crash(rig, CP_CRASH_HEARTBEAT, 6, 750), ==, 6);
}

static void test_floor(Rig *rig, const void *unused)
{
    g_assert_cmpint(crash(rig, CP_CRASH_PANIC, 6, 550), ==, CP_NO_ID);
    g_assert_cmpint(crash(rig, CP_CRASH_PANIC, 5, 550), ==, 5);
    g_assert_cmpint(crash(rig, CP_CRASH_PANIC, 5, 550), ==, CP_NO_ID);
}

static void test_load(Rig *rig, const void *unused)
{
    g_autoptr(CpManifest) m = cp_store_get(rig->store, 2, &error_abort);

    g_assert_cmpint(panic(rig, 550), ==, 4);
    cp_chooser_restart(rig->chooser, m);
    g_assert_false(cp_chooser_in_retry_window(rig->chooser, 200));
    g_assert_cmpint(panic(rig, 250), ==, 1);
    cp_chooser_restart(rig->chooser, NULL);
    g_assert_cmpint(panic(rig, 250), ==, CP_NO_ID);
}

static void test_gaps(Rig *rig, const void *unused)
{
    g_autoptr(CpManifest) m = cp_store_get(rig->store, 5, &error_abort);

    cp_store_drop(rig->store, (int64_t[]) { 1, 3, 4 }, 3, &error_abort);
    cp_chooser_restart(rig->chooser, m);
    /* What lies before a gap may be days older, so it is only a last resort. */
    g_assert_cmpint(panic(rig, 550), ==, 5);
    g_assert_cmpint(panic(rig, 550), ==, 2);
    g_assert_cmpint(crash(rig, CP_CRASH_PANIC, 1, 550), ==, CP_NO_ID);
    g_assert_cmpint(panic(rig, 550), ==, 0);
    g_assert_cmpint(panic(rig, 550), ==, CP_NO_ID);
}

#define ADD(path, test) \
    g_test_add("/choice/" path, Rig, NULL, set_up, test, tear_down)

static void register_tests(void)
{
    ADD("each-crash-goes-further-back", test_further_back);
    ADD("retry-window", test_retry_window);
    ADD("hang-goes-back-before-the-heartbeat", test_heartbeat);
    ADD("hang-stays-above-the-floor", test_heartbeat_below_floor);
    ADD("nothing-below-the-floor", test_floor);
    ADD("only-a-retry-crosses-a-gap", test_gaps);
    ADD("load-forgets-the-past", test_load);
}

libqos_init(register_tests);
