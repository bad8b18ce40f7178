/*
 * The store against a plain model in memory, without a VM
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sys/resource.h>
#include "checkpoint/store.h"
#include "qapi/error.h"
#include "qemu/units.h"

/* Three levels of map, and a last block that is not whole. */
#define BLOCKS 4200
#define MAP_SIZE (BLOCKS * CP_BLOCK_SIZE - 100)

/* A version of the map: for each block, the seed of its contents. */
typedef struct Model {
    uint32_t seeds[BLOCKS];
    CpMapRoot root;
    int64_t id;
} Model;

static const char *folder;

static CpStore *new_store(const char *name)
{
    g_autofree char *path = g_build_filename(folder, name, NULL);

    return cp_store_create(path, &error_abort);
}

/* Seed 0 gives zeros, odd seeds noise, even ones something that compresses. */
static void make_block(uint32_t seed, uint64_t *block)
{
    uint64_t x = seed;

    for (int i = 0; i < CP_BLOCK_SIZE / 8; i++) {
        x = x * 6364136223846793005ULL + (seed & 1 ? i : 0);
        block[i] = seed & 1 || i % 16 == 0 ? x : 0;
    }
}

static void put(CpWriter *writer, CpMap *map, uint64_t index, uint32_t seed)
{
    uint64_t block[CP_BLOCK_SIZE / 8];

    make_block(seed, block);
    cp_writer_put(writer, map, index, block);
}

static CpManifest *commit(CpWriter *writer, const char *label, Error **errp)
{
    g_autoptr(CpManifest) manifest = cp_manifest_new();

    manifest->id = cp_writer_new_id(writer);
    manifest->label = g_strdup(label);
    return cp_writer_commit(writer, manifest, 0, errp)
           ? g_steal_pointer(&manifest) : NULL;
}

/* False if the store reports an error; wrong data fails the test. */
static bool read_back(CpStore *store, const Model *model, Error **errp)
{
    g_autoptr(CpManifest) manifest = cp_store_get(store, model->id, errp);
    g_autoptr(GBytes) data = NULL;
    uint64_t block[CP_BLOCK_SIZE / 8];

    data = manifest ? cp_store_read_blob(store, manifest, "m", MAP_SIZE, errp)
                    : NULL;
    for (size_t i = 0; data && i < BLOCKS; i++) {
        size_t size = MIN(CP_BLOCK_SIZE, MAP_SIZE - i * CP_BLOCK_SIZE);

        make_block(model->seeds[i], block);
        g_assert_cmpmem(g_bytes_get_data(data, NULL) + i * CP_BLOCK_SIZE, size,
                        block, size);
    }
    return data;
}

static void change(CpWriter *writer, Model *model, int changes)
{
    CpMap *map = cp_writer_map(writer, "m", model->root);

    while (changes--) {
        int at = g_test_rand_int_range(0, BLOCKS);

        if (g_test_rand_int_range(0, 100)) {
            model->seeds[at] = g_test_rand_int_range(0, 5000);
            put(writer, map, at, model->seeds[at]);
        } else {
            int count = g_test_rand_int_range(0, MIN(300, BLOCKS - at)) + 1;

            memset(&model->seeds[at], 0, count * sizeof(uint32_t));
            cp_writer_fill(writer, map, at, count, CP_REF_ZERO);
        }
    }
}

static bool commit_model(CpWriter *writer, Model *model, Error **errp)
{
    g_autoptr(CpManifest) manifest = commit(writer, NULL, errp);

    if (manifest) {
        model->id = manifest->id;
        model->root = *cp_manifest_map(manifest, "m", &error_abort);
    }
    return manifest;
}

static void limit_file_size(rlim_t bytes)
{
    struct rlimit limit = { bytes, RLIM_INFINITY };

    g_assert_cmpint(setrlimit(RLIMIT_FSIZE, &limit), ==, 0);
}

/* Two writers branch from any version, abort, restart and run out of room. */
static void test_history(void)
{
    g_autoptr(CpStore) store = new_store("history");
    g_autoptr(GArray) versions = g_array_new(false, false, sizeof(Model));
    CpWriter *writers[] = { cp_writer_new(store), cp_writer_new(store) };
    int failures = 0;

    signal(SIGXFSZ, SIG_IGN);
    for (int step = 0; step < 80; step++) {
        CpWriter **writer = &writers[g_test_rand_bit()];
        Model model = { .root.size = MAP_SIZE };

        if (versions->len) {
            model = g_array_index(versions, Model, g_test_rand_bit()
                                  ? versions->len - 1
                                  : g_test_rand_int_range(0, versions->len));
        }
        if (step % 7 == 3) {
            limit_file_size(g_test_rand_int_range(1, 1 * MiB));
        }
        change(*writer, &model, g_test_rand_int_range(0, 1500));
        if (step % 9 == 4) {
            cp_writer_abort(*writer);
        } else if (step % 11 == 5) {
            cp_writer_free(*writer);
            *writer = cp_writer_new(store);
        } else if (commit_model(*writer, &model,
                                step % 7 == 3 ? NULL : &error_abort)) {
            g_array_append_val(versions, model);
        } else {
            failures++;
        }
        limit_file_size(RLIM_INFINITY);
    }

    g_assert_cmpint(failures, >, 0);
    cp_writer_free(writers[0]);
    cp_writer_free(writers[1]);
    for (unsigned i = 0; i < versions->len; i++) {
        read_back(store, &g_array_index(versions, Model, i), &error_abort);
    }
}

static uint64_t store_distinct(CpWriter *writer, uint32_t count, bool keep)
{
    CpMapRoot empty = { .size = (uint64_t)count * CP_BLOCK_SIZE };
    CpMap *map = cp_writer_map(writer, "m", empty);
    g_autoptr(CpManifest) manifest = NULL;

    for (uint32_t i = 0; i < count; i++) {
        put(writer, map, i, 2 * i + 2);
    }
    if (!keep) {
        cp_writer_abort(writer);
        return 0;
    }
    manifest = commit(writer, NULL, &error_abort);
    return manifest->stored_bytes;
}

/* More chunks than two segments hold, stored once by however many writers. */
static void test_deduplication(void)
{
    const uint32_t count = 70000;
    g_autoptr(CpStore) store = new_store("deduplication");
    CpWriter *writer = cp_writer_new(store);
    uint64_t expected[CP_BLOCK_SIZE / 8], found[CP_BLOCK_SIZE / 8];
    g_autoptr(CpManifest) manifest = NULL;
    g_autoptr(CpMap) map = NULL;

    store_distinct(writer, count, false);
    g_assert_cmpuint(store_distinct(writer, count, true), >, count * 100);
    g_assert_cmpuint(store_distinct(writer, count, true), <, 1000);
    cp_writer_free(writer);
    writer = cp_writer_new(store);
    g_assert_cmpuint(store_distinct(writer, count, true), <, 1000);
    cp_writer_free(writer);

    manifest = cp_store_find(store, NULL, &error_abort);
    g_assert_cmpint(manifest->id, ==, 2);
    map = cp_map_open(store, *cp_manifest_map(manifest, "m", &error_abort));
    for (uint32_t i = 0; i < count; i++) {
        make_block(2 * i + 2, expected);
        cp_map_read(map, i, 1, found, &error_abort);
        g_assert_cmpmem(found, sizeof(found), expected, sizeof(expected));
    }
}

/* A flipped bit gives the right data or an error, and never anything else. */
static void test_damage(void)
{
    static const struct {
        const char *name;
        int start, size;
    } targets[] = {
        { "catalog", 0, 64 },
        { "segments/00000001", 64, 32 * 40 },
        { "segments/00000001", 64 + 32 * 32768, 50000 },
    };
    g_autoptr(CpStore) store = new_store("damage");
    CpWriter *writer = cp_writer_new(store);
    Model model = { .root.size = MAP_SIZE };

    change(writer, &model, 60);
    commit_model(writer, &model, &error_abort);
    cp_writer_free(writer);

    for (int t = 0; t < ARRAY_SIZE(targets); t++) {
        g_autofree char *path = g_build_filename(cp_store_path(store),
                                                 targets[t].name, NULL);
        int fd = open(path, O_RDWR);
        int errors = 0;

        for (int i = 0; i < 40; i++) {
            int at = targets[t].start +
                     g_test_rand_int_range(0, targets[t].size);
            g_autoptr(CpStore) damaged = NULL;
            uint8_t byte, flipped;

            g_assert_cmpint(pread(fd, &byte, 1, at), ==, 1);
            flipped = byte ^ 1 << g_test_rand_int_range(0, 8);
            g_assert_cmpint(pwrite(fd, &flipped, 1, at), ==, 1);
            damaged = cp_store_open(cp_store_path(store), NULL);
            errors += !damaged || !read_back(damaged, &model, NULL);
            g_assert_cmpint(pwrite(fd, &byte, 1, at), ==, 1);
        }
        g_assert_cmpint(errors, >, 20);
        close(fd);
    }
}

static void test_labels(void)
{
    g_autoptr(CpStore) store = new_store("labels");
    CpWriter *writer = cp_writer_new(store);
    g_autoptr(CpManifest) early = NULL;
    g_autoptr(CpManifest) moved = NULL;
    g_autoptr(CpManifest) newest = NULL;

    for (int i = 0; i < 150; i++) {
        cp_manifest_free(commit(writer, i == 1 ? "early" :
                                i == 2 || i == 64 ? "moved" : NULL,
                                &error_abort));
    }
    g_assert_cmpint(cp_writer_new_id(writer), ==, 150);
    cp_writer_free(writer);

    early = cp_store_find(store, "early", &error_abort);
    moved = cp_store_find(store, "moved", &error_abort);
    newest = cp_store_find(store, NULL, &error_abort);
    g_assert_cmpint(early->id, ==, 1);
    g_assert_cmpint(moved->id, ==, 64);
    g_assert_cmpint(newest->id, ==, 149);
    g_assert_null(cp_store_find(store, "other", NULL));
    g_assert_null(cp_store_get(store, 150, NULL));
}

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, NULL);
    g_assert_cmpint(argc, ==, 2);
    folder = argv[1];

    g_test_add_func("/store/history", test_history);
    g_test_add_func("/store/deduplication", test_deduplication);
    g_test_add_func("/store/damage", test_damage);
    g_test_add_func("/store/labels", test_labels);
    return g_test_run();
}
