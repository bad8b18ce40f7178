/*
 * What a prune gives back, and what it must leave
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/store/internal.h"
#include "fixture.h"

#define RUN 40

typedef struct FullDisk {
    const char *name;
    bool copy_on_write;
    bool cannot_punch;
    bool no_reserve;
} FullDisk;

static void test_full_disk(const void *opaque)
{
    const FullDisk *kind = opaque;
    g_auto(Fixture) f = fixture_new();
    int64_t ids[20];
    size_t count = 0;
    Error *err = NULL;

    f.disk->copy_on_write = kind->copy_on_write;
    f.disk->cannot_punch = kind->cannot_punch;
    if (kind->no_reserve) {
        inode_truncate(disk_find(f.disk, CP_RESERVE_FILE), 0);
    }
    f.disk->capacity = disk_pages_used(f.disk) + 10 * RUN;
    while (fixture_write(&f, 0, RUN, NOISE(1 + count * RUN), &err)) {
        ids[count] = count;
        count++;
    }
    assert_error(&err, "*No space left on device; free some space*");
    g_assert_cmpuint(count, ==, 9);

    /* Somebody else takes what the failed checkpoint gave back. */
    f.disk->capacity = disk_pages_used(f.disk);
    history_check(f.history, f.store);
    history_prune(f.history, f.store, ids, count - 1, &error_abort);
    history_check(f.history, f.store);
    g_assert_cmpint(cp_store_disk_usage(f.store, &error_abort), ==,
                    disk_pages_used(f.disk) * DISK_PAGE);

    for (int i = 0; i < 6; i++) {
        fixture_write(&f, 0, RUN, NOISE(1 + i * RUN), &error_abort);
    }
    history_check(f.history, f.store);
}

/* Two checkpoints, with no block in common. */
static Fixture two_versions(void)
{
    Fixture f = fixture_new();

    fixture_write(&f, 0, RUN, NOISE(1), &error_abort);
    fixture_write(&f, 0, RUN, NOISE(100), &error_abort);
    return f;
}

static CpCollection collect(Fixture *f, int slack_percent)
{
    CpCollection collection = { .slack_percent = slack_percent };

    history_collect(f->history, f->store, &collection, &error_abort);
    return collection;
}

static void drop_first(Fixture *f)
{
    history_drop(f->history, f->store, &(int64_t) { 0 }, 1, &error_abort);
}

static void test_segment_without_room_is_counted(void)
{
    g_auto(Fixture) f = two_versions();

    f.disk->cannot_punch = true;
    inode_truncate(disk_find(f.disk, CP_RESERVE_FILE), 0);
    f.disk->capacity = disk_pages_used(f.disk);
    drop_first(&f);
    g_assert_cmpuint(collect(&f, 0).stuck_segments, ==, 1);
    history_check(f.history, f.store);
    disk_revive(f.disk);
    g_assert_cmpuint(collect(&f, 0).stuck_segments, ==, 0);
}

static void test_slack_spares_a_rewrite(void)
{
    g_auto(Fixture) f = two_versions();
    uint64_t before = disk_pages_used(f.disk);

    /* The writer would keep the old file open until its next checkpoint. */
    fixture_restart(&f);
    drop_first(&f);
    collect(&f, 60);
    g_assert_cmpuint(disk_pages_used(f.disk), >=, before);
    collect(&f, 40);
    g_assert_cmpuint(disk_pages_used(f.disk), <, before - RUN + 3);
}

static void test_pin_holds_until_it_ends(void)
{
    g_auto(Fixture) f = two_versions();
    CpManifest *pinned = cp_store_get(f.store, 0, &error_abort);
    CpCollection with, without;

    drop_first(&f);
    collect(&f, 0);
    with = collect(&f, 0);
    version_matches(history_find(f.history, 0), f.store, pinned, &error_abort);
    cp_manifest_unref(pinned);
    without = collect(&f, 0);
    g_assert_cmpuint(with.pinned, ==, 1);
    g_assert_cmpuint(without.pinned, ==, 0);
    g_assert_cmpuint(with.live_bytes - without.live_bytes, >,
                     RUN * CP_BLOCK_SIZE);
}

static void test_reader_without_pin_gets_an_error(void)
{
    g_auto(Fixture) f = two_versions();
    g_autoptr(CpManifest) manifest = cp_store_get(f.store, 0, &error_abort);
    Error *err = NULL;

    g_clear_pointer(&manifest->pin, cp_pin_unref);
    fixture_prune(&f, 0);
    fixture_write(&f, 0, RUN, NOISE(200), &error_abort);
    g_assert_false(version_matches(history_find(f.history, 0), f.store,
                                   manifest, &err));
    assert_error(&err, "*has just been pruned");
}

/* cp_store_get() holds such a pin for a moment, if it loses the race. */
static void test_late_pin_is_ignored(void)
{
    g_auto(Fixture) f = two_versions();
    CpPin *pin;

    fixture_prune(&f, 0);
    pin = cp_pin_new(f.store, 0, &error_abort);
    g_assert_cmpuint(collect(&f, 0).pinned, ==, 0);
    cp_pin_unref(pin);
}

static void test_pin_outlasts_its_catalog_entry(void)
{
    g_auto(Fixture) f = two_versions();
    g_autoptr(CpManifest) pinned = cp_store_get(f.store, 1, &error_abort);
    Error *err = NULL;

    inode_truncate(disk_find(f.disk, CP_CATALOG_FILE), sizeof(CpSlot));
    g_assert_false(cp_store_collect(f.store, &(CpCollection) {}, &err));
    assert_error(&err, "*lost a checkpoint that is in use*");
    version_matches(history_find(f.history, 1), f.store, pinned, &error_abort);
}

static void test_drop_outlasts_a_failed_sync(void)
{
    g_auto(Fixture) f = two_versions();

    f.disk->luck = LUCK_LOSE_ALL;
    drop_first(&f);
    inode_fail_sync(f.disk, disk_find(f.disk, CP_CATALOG_FILE));
    collect(&f, 0);
    fixture_stop(&f);
    disk_cut_power(f.disk);
    fixture_start(&f, &error_abort);
    history_check(f.history, f.store);
}

static void test_second_collection_gives_way(void)
{
    g_auto(Fixture) f = two_versions();
    g_autoptr(CpFile) first = cp_lock(f.store, F_WRLCK, CP_LOCK_COLLECT, false,
                                      &error_abort);
    uint64_t before = disk_pages_used(f.disk);

    drop_first(&f);
    g_assert_true(cp_store_collect(f.store, &(CpCollection) {}, &error_abort));
    g_assert_cmpuint(disk_pages_used(f.disk), ==, before);
}

static void test_empty_store_keeps_its_ids(void)
{
    g_auto(Fixture) f = two_versions();

    fixture_stop(&f);
    f.store = disk_open_store(f.disk, &error_abort);
    drop_first(&f);
    fixture_prune(&f, 1);
    g_assert_cmpuint(collect(&f, 0).live_bytes, ==, 0);
    fixture_restart(&f);
    g_assert_cmpint(fixture_write(&f, 0, 1, NOISE(1), &error_abort)->id, ==, 2);
    history_check(f.history, f.store);
}

static void register_tests(void)
{
    static const FullDisk kinds[] = {
        { "/prune/frees-a-full-disk" },
        { "/prune/frees-a-full-disk-that-copies-on-write", true },
        { "/prune/frees-a-full-disk-that-cannot-punch", false, true },
        { "/prune/frees-a-full-disk-without-reserve", false, false, true },
    };

    for (int i = 0; i < ARRAY_SIZE(kinds); i++) {
        g_test_add_data_func(kinds[i].name, &kinds[i], test_full_disk);
    }
    g_test_add_func("/prune/segment-without-room-is-counted",
                    test_segment_without_room_is_counted);
    g_test_add_func("/prune/slack-spares-a-rewrite",
                    test_slack_spares_a_rewrite);
    g_test_add_func("/prune/pin-holds-until-it-ends",
                    test_pin_holds_until_it_ends);
    g_test_add_func("/prune/reader-without-pin-gets-an-error",
                    test_reader_without_pin_gets_an_error);
    g_test_add_func("/prune/late-pin-is-ignored", test_late_pin_is_ignored);
    g_test_add_func("/prune/pin-outlasts-its-catalog-entry",
                    test_pin_outlasts_its_catalog_entry);
    g_test_add_func("/prune/drop-outlasts-a-failed-sync",
                    test_drop_outlasts_a_failed_sync);
    g_test_add_func("/prune/second-collection-gives-way",
                    test_second_collection_gives_way);
    g_test_add_func("/prune/empty-store-keeps-its-ids",
                    test_empty_store_keeps_its_ids);
}
libqos_init(register_tests);
