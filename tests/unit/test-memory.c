/*
 * Files in memory behave as those in a folder
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/store/fs/fs.h"
#include "qemu/cutils.h"
#include "fixture.h"

#define SPAN (10 * CP_BLOCK_SIZE)

typedef struct Opened {
    CpFs *fs;
    void *file;
} Opened;

static Opened opened(CpFs *fs)
{
    Opened o = { fs };

    g_assert_cmpint(fs->ops->open(fs, "file", O_RDWR | O_CREAT, &o.file), ==,
                    0);
    return o;
}

static void opened_clear(Opened *o)
{
    o->fs->ops->close(o->file);
    o->fs->ops->free(o->fs);
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Opened, opened_clear)

#define CALL(o, op, ...) ((o).fs->ops->op((o).file, ##__VA_ARGS__))
#define BOTH(op, ...) \
    g_assert_cmpint(CALL(memory, op, ##__VA_ARGS__), ==, \
                    CALL(folder, op, ##__VA_ARGS__))

/* As often at the edge of a block as not. */
static uint64_t place(void)
{
    uint64_t at = g_test_rand_int_range(0, SPAN);

    return g_test_rand_bit() ? at : ROUND_UP(at, CP_BLOCK_SIZE);
}

static void test_files_follow_a_folder(void)
{
    g_autofree char *path = folder_for_store();
    g_auto(Opened) folder = opened(cp_fs_folder(path, true, &error_abort));
    g_auto(Opened) memory = opened(cp_fs_memory());
    g_autofree uint8_t *expected = g_malloc(SPAN), *actual = g_malloc(SPAN);

    for (int step = 0; step < 5000; step++) {
        uint64_t offset = place(), size = MAX(place(), 1);
        ssize_t n;

        switch (g_test_rand_int_range(0, 4)) {
        case 0:
            BOTH(truncate, offset);
            break;
        case 1:
            BOTH(punch, offset, size);
            break;
        default:
            for (size_t i = 0; i < size; i++) {
                actual[i] = (step + i) % 255 + 1;
            }
            BOTH(write, actual, size, offset);
        }
        BOTH(size, NULL);

        offset = place();
        n = CALL(folder, read, expected, SPAN, offset, NULL);
        g_assert_cmpint(CALL(memory, read, actual, SPAN, offset, NULL), ==, n);
        g_assert_cmpmem(actual, n, expected, n);
        if (CALL(memory, is_hole, offset, size)) {
            g_assert_true(buffer_is_zero(expected, MIN(n, size)));
        }
    }
}

static void test_holes_take_no_room(void)
{
    g_auto(Opened) memory = opened(cp_fs_memory());

    CALL(memory, write, "ab", 2, SPAN - 1);
    g_assert_cmpint(CALL(memory, disk_usage), ==, 2 * CP_BLOCK_SIZE);
    g_assert_false(CALL(memory, is_hole, 0, SPAN));
    CALL(memory, punch, 0, SPAN);
    g_assert_cmpint(CALL(memory, disk_usage), ==, CP_BLOCK_SIZE);
    g_assert_true(CALL(memory, is_hole, 0, SPAN));
}

static void test_locks_belong_to_a_handle(void)
{
    g_auto(Opened) first = opened(cp_fs_memory());
    Opened second = opened(first.fs);

    g_assert_cmpint(CALL(second, lock, F_WRLCK, 7, false), ==, 0);
    g_assert_cmpint(CALL(first, lock, F_RDLCK, 7, false), ==, -EAGAIN);
    g_assert_cmpint(CALL(first, find_lock, 0, 100), ==, 7);
    CALL(second, close);
    g_assert_cmpint(CALL(first, find_lock, 0, 100), ==, -ENOENT);
}

static void register_tests(void)
{
    g_test_add_func("/memory/files-follow-a-folder",
                    test_files_follow_a_folder);
    g_test_add_func("/memory/holes-take-no-room", test_holes_take_no_room);
    g_test_add_func("/memory/locks-belong-to-a-handle",
                    test_locks_belong_to_a_handle);
}
libqos_init(register_tests);
