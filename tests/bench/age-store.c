/*
 * age-store STORE MAP FIRST PAGES COUNT CHANGES
 *
 * Adds COUNT descendants of the newest checkpoint, faster than a VM could.
 * Each has a new number in one word of CHANGES pages, picked at random among
 * PAGES from FIRST on.  The bare guest never checks that word, so they load.
 * Prints the median and the longest CPU time of a checkpoint, in microseconds.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "fast-store.h"

#define SPARE_WORD 300

typedef uint64_t Page[CP_BLOCK_SIZE / sizeof(uint64_t)];

static Page *read_pages(CpStore *store, CpMapRoot root, uint64_t first,
                        uint64_t count)
{
    g_autoptr(CpMap) map = cp_map_open(store, root);
    Page *pages = g_new(Page, count);

    cp_map_read(map, first, count, pages, &error_fatal);
    return pages;
}

/* Begin a checkpoint that equals @parent, and return its map @name. */
static CpMap *inherit(CpWriter *writer, CpManifest *parent, const char *name)
{
    g_autoptr(GList) names = cp_manifest_names(parent);
    CpMap *found = NULL;

    for (GList *l = names; l; l = l->next) {
        CpMap *map = cp_writer_map(writer, l->data,
                                   *cp_manifest_map(parent, l->data, NULL));

        found = g_str_equal(l->data, name) ? map : found;
    }
    return found;
}

static int compare(const void *a, const void *b)
{
    return *(const int *)a - *(const int *)b;
}

int main(int argc, char **argv)
{
    g_autoptr(GRand) rand = g_rand_new_with_seed(1);
    int first, area, count, changes, *times;
    CpManifest *parent;
    CpWriter *writer;
    CpStore *store;
    uint64_t serial = 0;
    Page *pages;

    g_assert(argc == 7);
    first = atoi(argv[3]);
    area = atoi(argv[4]);
    count = atoi(argv[5]);
    changes = atoi(argv[6]);
    times = g_new(int, count);

    store = open_without_syncs(argv[1]);
    parent = cp_store_find(store, NULL, &error_fatal);
    pages = read_pages(store, *cp_manifest_map(parent, argv[2], &error_fatal),
                       first, area);
    writer = cp_writer_new(store);
    cp_writer_begin(writer);

    for (int i = 0; i < count; i++) {
        int64_t start = cpu_ns();
        CpManifest *child = cp_manifest_new();
        CpMap *map = inherit(writer, parent, argv[2]);

        for (int j = 0; j < changes; j++) {
            int page = g_rand_int_range(rand, 0, area);

            pages[page][SPARE_WORD] = ++serial << 32;
            cp_writer_put(writer, map, first + page, pages[page]);
        }
        child->id = cp_writer_new_id(writer);
        child->parent = parent->id;
        child->time_us = g_get_real_time();
        child->guest_ns = parent->guest_ns;
        child->dirty_pages = changes;
        cp_writer_commit(writer, child, g_get_monotonic_time(), &error_fatal);
        cp_manifest_unref(parent);
        parent = child;
        times[i] = (cpu_ns() - start) / 1000;
    }
    cp_writer_free(writer);
    qsort(times, count, sizeof(*times), compare);
    printf("%d %d\n", times[count / 2], times[count - 1]);
    return 0;
}
