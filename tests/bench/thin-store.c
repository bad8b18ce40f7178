/*
 * thin-store STORE DAYS
 *
 * Writes a checkpoint with one new page for each second of so many days, faster
 * than a VM could, and thins them out as start-cp does with keep-within=1m
 * keep-minutely=60 keep-hourly=24 keep-daily=7.  For each day it prints the CPU
 * time in microseconds of the rules, of the drops and of the collections, and
 * how many checkpoints are left.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/store/maintenance.h"
#include "cp/checkpoint/store/retention.h"
#include "qapi/error.h"
#include "qemu/units.h"
#include "fast-store.h"

#define DAY (24 * 60 * 60)
#define PAGES 256
/* What start-cp lets a small store grow by before it collects */
#define GROWTH (8 * MiB)

static const CpRules rules = {
    .within_us = G_TIME_SPAN_MINUTE,
    .periods = { [CP_MINUTE] = 60, [CP_HOUR] = 24, [CP_DAY] = 7 },
};

static CpManifest *write_next(CpWriter *writer, const CpManifest *parent,
                              GRand *rand)
{
    CpManifest *child = cp_manifest_new();
    CpMapRoot root = parent ? *cp_manifest_map(parent, "ram", &error_abort)
                            : (CpMapRoot) { PAGES * CP_BLOCK_SIZE };
    uint32_t page[CP_BLOCK_SIZE / sizeof(uint32_t)];

    for (int i = 0; i < ARRAY_SIZE(page); i++) {
        page[i] = g_rand_int(rand);
    }
    cp_writer_put(writer, cp_writer_map(writer, "ram", root),
                  g_rand_int_range(rand, 0, PAGES), page);
    child->id = cp_writer_new_id(writer);
    child->parent = parent ? parent->id : CP_NO_ID;
    child->time_us = child->id * G_USEC_PER_SEC;
    cp_writer_commit(writer, child, g_get_monotonic_time(), &error_fatal);
    return child;
}

/* Add the time since *@since to *@sum, and start anew. */
static void charge(int64_t *sum, int64_t *since)
{
    int64_t now = cpu_ns();

    *sum += now - *since;
    *since = now;
}

int main(int argc, char **argv)
{
    g_autoptr(GArray) released = g_array_new(false, false, sizeof(int64_t));
    g_autoptr(CpRetention) retention = cp_retention_new(&rules);
    g_autoptr(GRand) rand = g_rand_new_with_seed(1);
    g_autoptr(CpManifest) last = NULL;
    g_autoptr(CpStore) store = NULL;
    int64_t growth = 0, left = 0;
    CpWriter *writer;

    g_assert(argc == 3);
    store = open_without_syncs(argv[1]);
    writer = cp_writer_new(store);
    cp_writer_set_deadline(writer, 0);

    for (int day = 0; day < atoi(argv[2]); day++) {
        int64_t choosing = 0, dropping = 0, collecting = 0;

        for (int i = 0; i < DAY; i++) {
            g_autoptr(CpManifest) parent = last;
            int64_t since;

            last = write_next(writer, parent, rand);
            since = cpu_ns();
            g_array_set_size(released, 0);
            cp_retention_add(retention, last->id, last->time_us, last->time_us,
                             released);
            charge(&choosing, &since);
            cp_store_drop(store, (int64_t *)released->data, released->len,
                          &error_fatal);
            charge(&dropping, &since);
            left += 1 - (int64_t)released->len;
            growth += last->stored_bytes;
            if (growth > GROWTH) {
                growth = 0;
                cp_store_collect(store, &(CpCollection) { .slack_percent = 25 },
                                 &error_fatal);
                charge(&collecting, &since);
            }
        }
        printf("%" PRId64 " %" PRId64 " %" PRId64 " %" PRId64 "\n",
               choosing / 1000, dropping / 1000, collecting / 1000, left);
        fflush(stdout);
    }
    cp_writer_free(writer);
    return 0;
}
