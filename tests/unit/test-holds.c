/*
 * Overlay files keep the checkpoint that they lie on
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/store/format.h"
#include "fixture.h"

/* Checkpoint 0 has segment 1 to itself, and nothing pins it. */
static Fixture two_checkpoints(void)
{
    Fixture f = fixture_new();

    fixture_write(&f, 0, 8, NOISE(1), &error_abort);
    fixture_restart(&f);
    history_commit(f.history, draft_new(f.writer, NULL, NULL), &error_abort);
    disk_create(f.disk, CP_OVERLAY_DIR);
    return f;
}

/* Returns how many checkpoints were held. */
static uint64_t prune_first(Fixture *f)
{
    CpCollection collection = {};

    cp_store_drop(f->store, &(int64_t) { 0 }, 1, &error_abort);
    cp_store_collect(f->store, &collection, &error_abort);
    return collection.held;
}

static void assert_gone(Fixture *f)
{
    Error *err = NULL;

    g_assert_null(cp_store_get_held(f->store, 0, &err));
    assert_error(&err, "*it was pruned");
}

static void test_overlay_keeps_its_checkpoint(void)
{
    g_auto(Fixture) f = two_checkpoints();
    CpManifest *held;

    disk_create(f.disk, CP_OVERLAY_DIR "/0-a.qcow2");
    g_assert_cmpuint(prune_first(&f), ==, 1);
    g_assert_cmpuint(prune_first(&f), ==, 1);
    g_assert_null(cp_store_get(f.store, 0, NULL));
    held = cp_store_get_held(f.store, 0, &error_abort);

    /* Its pin takes over. */
    disk_rename(f.disk, CP_OVERLAY_DIR "/0-a.qcow2", NULL);
    g_assert_cmpuint(prune_first(&f), ==, 0);
    version_matches(history_find(f.history, 0), f.store, held, &error_abort);
    cp_manifest_unref(held);
    prune_first(&f);
    assert_gone(&f);
}

static void test_other_files_keep_nothing(void)
{
    static const char *const names[] = {
        "0-a.qcow2.new", "0", "0a-b", "-0-a", "77-a", "99999999999999999999-a",
    };
    g_auto(Fixture) f = two_checkpoints();

    for (int i = 0; i < ARRAY_SIZE(names); i++) {
        g_autofree char *name = g_build_filename(CP_OVERLAY_DIR, names[i],
                                                 NULL);

        disk_create(f.disk, name);
    }
    g_assert_cmpuint(prune_first(&f), ==, 0);
    assert_gone(&f);

    /* Nor does one that comes too late. */
    disk_create(f.disk, CP_OVERLAY_DIR "/0-a.qcow2");
    g_assert_cmpuint(prune_first(&f), ==, 0);
    assert_gone(&f);
}

static void count_damage(void *count, int64_t id, const char *why)
{
    g_assert_nonnull(strstr(why, "lies on the pruned checkpoint 0"));
    ++*(int *)count;
}

static void test_held_checkpoint_is_verified_and_counted(void)
{
    g_auto(Fixture) f = two_checkpoints();
    int64_t usage = cp_store_disk_usage(f.store, &error_abort);
    CpVerified verified;
    int damage = 0;

    inode_write(disk_create(f.disk, CP_OVERLAY_DIR "/0-a.qcow2"), "x", 1, 0);
    g_assert_cmpint(cp_store_disk_usage(f.store, &error_abort), ==,
                    usage + DISK_PAGE);
    prune_first(&f);
    cp_store_verify(f.store, count_damage, &damage, NULL, &verified,
                    &error_abort);
    g_assert_cmpuint(verified.held, ==, 1);
    g_assert_cmpint(damage, ==, 0);

    inode_write(disk_find(f.disk, CP_SEGMENT_DIR "/00000001"), "spoiled", 7,
                CP_ENTRY_OFFSET(0));
    cp_store_verify(f.store, count_damage, &damage, NULL, &verified,
                    &error_abort);
    g_assert_cmpint(damage, ==, 1);
}

static void register_tests(void)
{
    g_test_add_func("/holds/overlay-keeps-its-checkpoint",
                    test_overlay_keeps_its_checkpoint);
    g_test_add_func("/holds/other-files-keep-nothing",
                    test_other_files_keep_nothing);
    g_test_add_func("/holds/held-checkpoint-is-verified-and-counted",
                    test_held_checkpoint_is_verified_and_counted);
}
libqos_init(register_tests);
