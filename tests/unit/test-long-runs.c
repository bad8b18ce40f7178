/*
 * A writer that drops and collects as it goes, for a long time
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/store/internal.h"
#include "fixture.h"

#define ROUND 10

static int64_t commit_empty(CpWriter *writer, int64_t parent)
{
    g_autoptr(CpManifest) manifest = cp_manifest_new();

    manifest->id = cp_writer_new_id(writer);
    manifest->parent = parent;
    cp_writer_commit(writer, manifest, 0, &error_abort);
    return manifest->id;
}

static uint64_t slots_read_by_collection(CpStore *store)
{
    CpCollection collection = {};

    cp_store_collect(store, &collection, &error_abort);
    return collection.catalog_bytes / sizeof(CpSlot);
}

static void test_collection_skips_old_slots(void)
{
    g_auto(Fixture) f = fixture_new();
    int64_t last = commit_empty(f.writer, CP_NO_ID);

    for (int round = 0; round < 20; round++) {
        for (int i = 0; i < ROUND; i++) {
            int64_t parent = last;

            last = commit_empty(f.writer, parent);
            cp_store_drop(f.store, &parent, 1, &error_abort);
        }
        g_assert_cmpuint(slots_read_by_collection(f.store), <=, 2 * ROUND + 1);
    }
    fixture_restart(&f);
    g_assert_cmpuint(slots_read_by_collection(f.store), ==, last + 1);
}

static void copy_first(CpStore *source, CpStore *dest)
{
    CpCopy copy = { .source = source, .dest = dest };

    cp_store_copy(&copy, &(int64_t) { 0 }, 1, &error_abort);
    g_assert_cmpuint(copy.copied, ==, 1);
}

static void test_copy_brings_one_back(const void *by_another)
{
    g_auto(Fixture) f = fixture_new();
    g_auto(Fixture) spare = fixture_new();
    g_autoptr(CpStore) other = disk_open_store(f.disk, &error_abort);
    Version *first = fixture_write(&f, 0, 40, NOISE(1), &error_abort);

    copy_first(f.store, spare.store);
    fixture_write(&f, 0, 40, NOISE(100), &error_abort);
    cp_store_drop(f.store, &first->id, 1, &error_abort);
    slots_read_by_collection(f.store);
    slots_read_by_collection(f.store);
    g_assert_cmpuint(slots_read_by_collection(f.store), ==, 1);

    /* These two are settled, and our own copy must leave them so. */
    for (int i = 0; i < 2; i++) {
        int64_t id = commit_empty(f.writer, CP_NO_ID);

        cp_store_drop(f.store, &id, 1, &error_abort);
    }
    fixture_write(&f, 0, 40, NOISE(200), &error_abort);
    slots_read_by_collection(f.store);
    slots_read_by_collection(f.store);

    copy_first(spare.store, by_another ? other : f.store);
    for (int i = 0; i < 3; i++) {
        g_assert_cmpuint(slots_read_by_collection(f.store), ==,
                         by_another && !i ? 5 : 3);
        history_check(f.history, f.store);
    }
}

/* The number of a segment that an abort has removed goes to the next writer. */
static void test_copy_into_an_aborted_segment(void)
{
    g_auto(Fixture) f = fixture_new();
    g_auto(Fixture) spare = fixture_new();
    g_autoptr(CpStore) other = disk_open_store(f.disk, &error_abort);
    Version *first = fixture_write(&f, 0, 40, NOISE(1), &error_abort);
    Draft *draft;

    copy_first(f.store, spare.store);
    fixture_write(&f, 0, 40, NOISE(100), &error_abort);
    cp_store_drop(f.store, &first->id, 1, &error_abort);
    slots_read_by_collection(f.store);
    slots_read_by_collection(f.store);

    draft = fixture_draft(&f);
    draft_put_run(draft, 0, 1, NOISE(200));
    draft_abort(draft);
    copy_first(spare.store, other);
    slots_read_by_collection(f.store);
    history_check(f.history, f.store);
}

static void test_late_pin_on_a_skipped_slot(void)
{
    g_auto(Fixture) f = fixture_new();
    int64_t first = commit_empty(f.writer, CP_NO_ID);
    CpPin *pin;

    commit_empty(f.writer, first);
    cp_store_drop(f.store, &first, 1, &error_abort);
    slots_read_by_collection(f.store);
    slots_read_by_collection(f.store);
    pin = cp_pin_new(f.store, first, &error_abort);
    g_assert_cmpuint(slots_read_by_collection(f.store), ==, 1);
    cp_pin_unref(pin);
}

static void assert_ancestry(CpStore *store, int id, const int64_t *parents,
                            const bool *dropped)
{
    g_autoptr(GArray) line = cp_store_list_ancestry(store, id, &error_abort);
    unsigned found = 0;

    for (; id != CP_NO_ID; id = parents[id]) {
        if (!dropped[id]) {
            g_assert_cmpuint(found, <, line->len);
            g_assert_cmpint(g_array_index(line, CpListed, found).id, ==, id);
            found++;
        }
    }
    g_assert_cmpuint(found, ==, line->len);
}

static int any_kept(const bool *dropped, int count)
{
    int id = g_test_rand_int_range(0, count);

    while (dropped[id]) {
        id++;
    }
    return id;
}

static void test_ancestry_outlasts_drops(const void *in_memory)
{
    enum { COUNT = 400 };
    g_autofree char *path = in_memory ? NULL : folder_for_store();
    g_autoptr(CpStore) store = cp_store_create(path, NULL, &error_abort);
    CpWriter *writer = cp_writer_new(store);
    int64_t parents[COUNT] = { CP_NO_ID };
    bool dropped[COUNT] = {};

    commit_empty(writer, CP_NO_ID);
    for (int id = 1; id < COUNT; id++) {
        int64_t victim = any_kept(dropped, id);

        parents[id] = id % 7 ? id - 1 : any_kept(dropped, id);
        commit_empty(writer, parents[id]);
        if (id % 5 && victim) {
            dropped[victim] = true;
            cp_store_drop(store, &victim, 1, &error_abort);
            assert_ancestry(store, victim, parents, dropped);
        }
        if (id % ROUND == 0) {
            slots_read_by_collection(store);
        }
        assert_ancestry(store, any_kept(dropped, id + 1), parents, dropped);
    }
    cp_writer_free(writer);
}

static void register_tests(void)
{
    g_test_add_func("/long-runs/collection-skips-old-slots",
                    test_collection_skips_old_slots);
    g_test_add_data_func("/long-runs/own-copy-brings-one-back", NULL,
                         test_copy_brings_one_back);
    g_test_add_data_func("/long-runs/other-copy-brings-one-back", "",
                         test_copy_brings_one_back);
    g_test_add_func("/long-runs/copy-into-an-aborted-segment",
                    test_copy_into_an_aborted_segment);
    g_test_add_func("/long-runs/late-pin-on-a-skipped-slot",
                    test_late_pin_on_a_skipped_slot);
    g_test_add_data_func("/long-runs/ancestry-in-a-folder", NULL,
                         test_ancestry_outlasts_drops);
    g_test_add_data_func("/long-runs/ancestry-in-memory", "",
                         test_ancestry_outlasts_drops);
}
libqos_init(register_tests);
