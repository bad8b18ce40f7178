/*
 * At and past the limits of the format
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/store/internal.h"
#include "qemu/bswap.h"
#include "fixture.h"

static bool commit(Fixture *f, const char *label, int64_t parent, Error **errp)
{
    g_autoptr(CpManifest) manifest = cp_manifest_new();

    manifest->id = cp_writer_new_id(f->writer);
    manifest->label = g_strdup(label);
    manifest->parent = parent;
    return cp_writer_commit(f->writer, manifest, 0, errp);
}

/* The commit fails, and leaves the store and the writer in good order. */
static void assert_refused(Fixture *f, const char *label, int64_t parent,
                           const char *pattern)
{
    Error *err = NULL;

    g_assert_false(commit(f, label, parent, &err));
    assert_error(&err, pattern);
    fixture_write(f, 0, 1, TEXT(1), &error_abort);
    history_check(f->history, f->store);
}

static void test_label_at_the_limit_is_kept(void)
{
    g_auto(Fixture) f = fixture_new();
    g_autofree char *label = g_strnfill(CP_LABEL_MAX, 'x');

    commit(&f, label, CP_NO_ID, &error_abort);
    cp_manifest_unref(cp_store_find(f.store, label, &error_abort));
}

static void test_what_could_not_be_read_is_refused(void)
{
    g_auto(Fixture) f = fixture_new();
    g_autofree char *label = g_strnfill(CP_LABEL_MAX + 1, 'x');

    assert_refused(&f, label, CP_NO_ID, "*1 to 255 bytes");
    assert_refused(&f, "", CP_NO_ID, "*1 to 255 bytes");
    assert_refused(&f, "123", CP_NO_ID, "*all digits*");
    assert_refused(&f, "\xff", CP_NO_ID, "*UTF-8*");
    assert_refused(&f, NULL, 1000, "*cannot follow checkpoint 1000*");
    cp_writer_put_blob(f.writer, "\xff", "x", 1);
    assert_refused(&f, NULL, CP_NO_ID, "*UTF-8*");
}

static void test_too_many_maps_are_refused(void)
{
    g_auto(Fixture) f = fixture_new();

    for (int i = 0; i < 2000; i++) {
        g_autofree char *name = g_strdup_printf("%d", i);

        cp_writer_map(f.writer, name, (CpMapRoot) {});
    }
    assert_refused(&f, NULL, CP_NO_ID, "*too many parts*");
}

static void test_map_at_the_limit_is_kept(void)
{
    const uint64_t last = CP_MAP_SIZE_MAX / CP_BLOCK_SIZE - 1;
    g_auto(Fixture) f = fixture_new();
    CpMap *map = cp_writer_map(f.writer, "m", (CpMapRoot) { CP_MAP_SIZE_MAX });
    g_autoptr(CpManifest) manifest = NULL;
    uint8_t block[CP_BLOCK_SIZE];
    Error *err = NULL;

    make_block(TEXT(1), block);
    cp_writer_fill(f.writer, map, 1, last, CP_REF_BACKING);
    cp_writer_put(f.writer, map, last, block);
    commit(&f, NULL, CP_NO_ID, &error_abort);

    manifest = cp_store_get(f.store, 0, &error_abort);
    g_assert_cmpuint(manifest->stored_bytes, <, 2000);
    map = cp_map_open(f.store, *cp_manifest_map(manifest, "m", NULL));
    memset(block, 0, sizeof(block));
    cp_map_read(map, last, 1, block, &error_abort);
    cp_map_free(map);
    assert_block(TEXT(1), block);
    g_assert_null(cp_store_read_blob(f.store, manifest, "m", 1000, &err));
    assert_error(&err, "*too large*");
}

static void test_too_large_a_map_is_refused(void)
{
    g_auto(Fixture) f = fixture_new();
    CpMap *map = cp_writer_map(f.writer, "m",
                               (CpMapRoot) { CP_MAP_SIZE_MAX + 1 });

    cp_writer_fill(f.writer, map, 0, 1, CP_REF_BACKING);
    g_assert_true(cp_writer_failed(f.writer));
    assert_refused(&f, NULL, CP_NO_ID, "*too large*256 TiB*");
}

static void test_ids_end_at_the_limit(void)
{
    g_auto(Fixture) f = fixture_new();
    Error *err = NULL;

    inode_truncate(disk_find(f.disk, CP_CATALOG_FILE),
                   (CP_ID_LIMIT - 1) * sizeof(CpSlot));
    g_assert_cmpint(fixture_write(&f, 0, 1, TEXT(1), &error_abort)->id, ==,
                    CP_ID_LIMIT - 1);
    g_assert_null(fixture_write(&f, 0, 1, TEXT(2), &err));
    assert_error(&err, "*has used all its 1073741824 ids*");
    g_assert_null(cp_store_get(f.store, INT64_MAX, &err));
    assert_error(&err, "*its newest is 1073741823");
    cp_store_drop(f.store, (int64_t[]) { -1, INT64_MAX }, 2, &error_abort);
    history_check(f.history, f.store);
    g_assert_cmpuint(f.disk->reads, <, 300);
}

static void test_holes_of_a_real_file_hide_no_checkpoint(void)
{
    g_autofree char *path = folder_for_store();
    g_autofree char *catalog = g_build_filename(path, CP_CATALOG_FILE, NULL);
    g_autoptr(History) history = history_new();
    Fixture f = { NULL, history, cp_store_create(path, NULL, &error_abort) };

    fixture_start(&f, &error_abort);
    for (int i = 1; i < 4; i++) {
        fixture_write(&f, 0, 1, TEXT(i), &error_abort);
        g_assert_no_errno(truncate(catalog, i * 100000 * sizeof(CpSlot)));
    }
    history_check(history, f.store);
    fixture_stop(&f);
}

static void test_newer_format_is_refused(void)
{
    g_auto(Fixture) f = fixture_new();
    Inode *file = disk_find(f.disk, CP_HEADER_FILE);
    CpStoreHeader copies[2];
    /* It may be laid out as ours is, or keep only the magic and the number. */
    const size_t sizes[] = {
        sizeof(copies), offsetof(CpStoreHeader, reserved)
    };
    Error *err = NULL;

    inode_read(file, copies, sizeof(copies), 0);
    copies[0].version = cpu_to_le32(CP_VERSION_ENCRYPTED + 1);
    cp_record_set_check(&copies[0], sizeof(copies[0]));
    copies[1] = copies[0];
    inode_write(file, copies, sizeof(copies), 0);
    for (int i = 0; i < ARRAY_SIZE(sizes); i++) {
        inode_truncate(file, sizes[i]);
        f.disk->fault = FAULT_IO;
        g_assert_null(disk_open_store(f.disk, &err));
        assert_error(&err, "*has format version 3,*use a newer one");
        g_assert_null(disk_create_store(f.disk, &err));
        assert_error(&err, "*has format version 3,*use a newer one");
        /* Nothing was about to be changed. */
        g_assert_false(f.disk->struck);
    }
}

static void register_tests(void)
{
    g_test_add_func("/limits/label-at-the-limit-is-kept",
                    test_label_at_the_limit_is_kept);
    g_test_add_func("/limits/what-could-not-be-read-is-refused",
                    test_what_could_not_be_read_is_refused);
    g_test_add_func("/limits/too-many-maps-are-refused",
                    test_too_many_maps_are_refused);
    g_test_add_func("/limits/map-at-the-limit-is-kept",
                    test_map_at_the_limit_is_kept);
    g_test_add_func("/limits/too-large-a-map-is-refused",
                    test_too_large_a_map_is_refused);
    g_test_add_func("/limits/ids-end-at-the-limit", test_ids_end_at_the_limit);
    g_test_add_func("/limits/holes-of-a-real-file-hide-no-checkpoint",
                    test_holes_of_a_real_file_hide_no_checkpoint);
    g_test_add_func("/limits/newer-format-is-refused",
                    test_newer_format_is_refused);
}
libqos_init(register_tests);
