/*
 * What a writer stores, and what a failed one leaves behind
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sys/resource.h>
#include "cp/checkpoint/store/internal.h"
#include "fixture.h"

/* Returns the bytes that @count distinct blocks took, if it may @keep them. */
static uint64_t store_distinct(CpWriter *writer, uint32_t count, bool keep)
{
    CpMapRoot empty = { .size = (uint64_t)count * CP_BLOCK_SIZE };
    CpMap *map = cp_writer_map(writer, "m", empty);
    g_autoptr(CpManifest) manifest = cp_manifest_new();
    uint8_t block[CP_BLOCK_SIZE];

    cp_writer_set_deadline(writer, 0);
    for (uint32_t i = 0; i < count; i++) {
        make_block(TEXT(i), block);
        cp_writer_put(writer, map, i, block);
    }
    if (!keep) {
        cp_writer_abort(writer);
        return 0;
    }
    manifest->id = cp_writer_new_id(writer);
    cp_writer_commit(writer, manifest, 0, &error_abort);
    return manifest->stored_bytes;
}

static void test_blocks_are_stored_once(void)
{
    const uint32_t count = 2 * CP_SEGMENT_CHUNKS + 5000;
    g_autofree char *path = folder_for_store();
    g_autoptr(CpStore) store = cp_store_create(path, NULL, &error_abort);
    CpWriter *writer = cp_writer_new(store);
    uint8_t block[CP_BLOCK_SIZE];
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
        cp_map_read(map, i, 1, block, &error_abort);
        assert_block(TEXT(i), block);
    }
}

static void test_edits_are_deltas_within_three_reads(void)
{
    g_auto(Fixture) f = fixture_new();

    for (int i = 0; i < 12; i++) {
        Version *version = fixture_write(&f, 0, 1, NOISE(1) + i, &error_abort);
        g_autoptr(CpManifest) manifest = cp_store_get(f.store, version->id,
                                                      &error_abort);
        const CpMapEntry *entry = g_hash_table_lookup(manifest->maps, "ram");
        g_autoptr(CpMap) map = cp_map_open(f.store, entry->root);
        uint8_t block[CP_BLOCK_SIZE];

        g_assert_cmpuint(entry->counts.deltas, ==, i > 0);
        /* The first read also fetches the map and the segment's table. */
        cp_map_read(map, 0, 1, block, &error_abort);
        f.disk->reads = 0;
        cp_map_read(map, 0, 1, block, &error_abort);
        g_assert_cmpuint(f.disk->reads, <=, 3);
        assert_block(NOISE(1) + i, block);
    }
}

static CpCounts counts_of(CpStore *store, const Version *version)
{
    g_autoptr(CpManifest) manifest = cp_store_get(store, version->id,
                                                  &error_abort);

    return ((CpMapEntry *)g_hash_table_lookup(manifest->maps, "ram"))->counts;
}

/* Checkpoint 0 is in the oldest segment, behind 4,000 other chunks. */
static Fixture fixture_with_past(void)
{
    Fixture f = fixture_new();

    fixture_write(&f, 0, 20, TEXT(1), &error_abort);
    for (int i = 1; i <= 4; i++) {
        fixture_restart(&f);
        fixture_write(&f, 100, 1000, TEXT(1000 * i), &error_abort);
    }
    fixture_restart(&f);
    cp_writer_index_gradually(f.writer, 0);
    return f;
}

/* Put checkpoint 0's blocks again, and count those that are not stored anew. */
static uint64_t repeat_oldest(Fixture *f, Draft *draft, uint64_t block)
{
    Version *version;

    draft_put_run(draft, block, 20, TEXT(1));
    version = history_commit(f->history, draft, &error_abort);
    history_check(f->history, f->store);
    return counts_of(f->store, version).duplicates;
}

static void test_a_short_job_does_not_wait_for_old_chunks(void)
{
    g_auto(Fixture) f = fixture_with_past();

    g_assert_cmpuint(repeat_oldest(&f, fixture_draft(&f), 50), ==, 0);
}

static void test_a_long_job_finds_old_chunks(void)
{
    g_auto(Fixture) f = fixture_with_past();

    fixture_write(&f, 2000, 300, TEXT(9000), &error_abort);
    g_assert_cmpuint(repeat_oldest(&f, fixture_draft(&f), 50), ==, 20);
}

static void test_unchanged_blocks_need_no_index(void)
{
    g_auto(Fixture) f = fixture_with_past();

    g_assert_cmpuint(repeat_oldest(&f, fixture_draft(&f), 0), ==, 20);
}

static void test_a_parent_needs_no_index(const void *pruned)
{
    g_auto(Fixture) f = fixture_with_past();
    CpManifest *parent = cp_store_get(f.store, 0, &error_abort);

    cp_writer_set_parent(f.writer, parent->maps);
    cp_manifest_unref(parent);
    for (int id = 0; pruned && id <= 4; id++) {
        fixture_prune(&f, id);
    }
    g_assert_cmpuint(repeat_oldest(&f, draft_new(f.writer, NULL, NULL), 0), ==,
                     pruned ? 0 : 20);
}

static void test_edits_after_a_run_of_noise_are_deltas(void)
{
    g_auto(Fixture) f = fixture_new();
    Draft *draft;

    fixture_write(&f, 0, 600, NOISE(1), &error_abort);
    draft = fixture_draft(&f);
    draft_put_run(draft, 0, 300, NOISE(1000));
    draft_put_run(draft, 300, 300, NOISE(301) + 1);
    g_assert_cmpuint(counts_of(f.store, history_commit(f.history, draft,
                                                       &error_abort)).deltas,
                     >=, 300 - 300 / 2);
    history_check(f.history, f.store);
}

/* Each seed comes twice in a row, and one block in seven is zeros. */
static void put_mixture(Draft *draft, uint32_t edit)
{
    g_autofree uint8_t *data = g_malloc_n(1400, CP_BLOCK_SIZE);
    uint32_t *seeds = draft->version.seeds[MAP_RAM];
    CpPut puts[1400];

    for (int i = 0; i < ARRAY_SIZE(puts); i++) {
        seeds[i] = i % 7 == 6 ? CP_REF_ZERO : NOISE(1 + i / 7 * 3 + i % 7 / 2) +
                                              (i < 700 ? edit : 0);
        make_block(seeds[i], data + i * CP_BLOCK_SIZE);
        puts[i] = (CpPut) { i, data + i * CP_BLOCK_SIZE };
    }
    cp_writer_put_many(draft->writer, draft->maps[MAP_RAM], puts,
                       ARRAY_SIZE(puts));
    for (int i = 0; i < ARRAY_SIZE(puts); i++) {
        g_assert_cmpint(puts[i].changed, ==, seeds[i] && (!edit || i < 700));
    }
}

static void test_threads_store_what_one_would(void)
{
    g_autofree char *path = folder_for_store();
    g_autoptr(History) history = history_new();
    Fixture f = { NULL, history, cp_store_create(path, NULL, &error_abort) };

    fixture_start(&f, &error_abort);
    cp_writer_compare_bytes(f.writer);
    for (uint32_t edit = 0; edit < 3; edit++) {
        Draft *draft = fixture_draft(&f);
        CpCounts counts;

        cp_writer_set_threads(f.writer, 4 - edit);
        put_mixture(draft, edit);
        counts = counts_of(f.store,
                           history_commit(history, draft, &error_abort));
        g_assert_cmpuint(counts.zeros, ==, 200);
        g_assert_cmpuint(counts.duplicates, ==, edit ? 900 : 600);
        g_assert_cmpuint(counts.deltas, ==, edit ? 300 : 0);
    }
    history_check(history, f.store);
    fixture_stop(&f);
}

static void test_labels_are_found_far_back(void)
{
    g_auto(Fixture) f = fixture_new();
    g_autoptr(CpManifest) early = NULL;
    g_autoptr(CpManifest) moved = NULL;
    g_autoptr(CpManifest) newest = NULL;
    Error *err = NULL;

    for (int i = 0; i < 150; i++) {
        Draft *draft = fixture_draft(&f);

        draft->version.label = i == 1 ? "early" :
                               i == 2 || i == 64 ? "moved" : NULL;
        history_commit(f.history, draft, &error_abort);
    }
    g_assert_cmpint(cp_writer_new_id(f.writer), ==, 150);

    early = cp_store_find(f.store, "early", &error_abort);
    moved = cp_store_find(f.store, "moved", &error_abort);
    newest = cp_store_find(f.store, NULL, &error_abort);
    g_assert_cmpint(early->id, ==, 1);
    g_assert_cmpint(moved->id, ==, 64);
    g_assert_cmpint(newest->id, ==, 149);
    g_assert_null(cp_store_find(f.store, "other", &err));
    assert_error(&err, "*no checkpoint labelled 'other'");
    g_assert_null(cp_store_get(f.store, 150, &err));
    assert_error(&err, "*it failed, or is still being written");
}

static Version *write_labelled(Fixture *f, Error **errp)
{
    Draft *draft = fixture_draft(f);

    draft->version.label = "best";
    return history_commit(f->history, draft, errp);
}

static void test_failed_commit_takes_no_label(void)
{
    g_auto(Fixture) f = fixture_new();
    unsigned failures = 0;
    int64_t holder = write_labelled(&f, &error_abort)->id;

    for (int point = 0; point == 0 || f.disk->struck; point++) {
        g_autoptr(CpManifest) found = NULL;
        g_autoptr(CpManifest) newest = NULL;
        Version *version;

        f.disk->struck = false;
        f.disk->fault = FAULT_IO;
        f.disk->countdown = point;
        version = write_labelled(&f, NULL);
        disk_revive(f.disk);
        failures += !version;
        holder = version ? version->id : holder;
        found = cp_store_find(f.store, "best", &error_abort);
        newest = cp_store_find(f.store, NULL, &error_abort);
        g_assert_cmpint(found->id, ==, holder);
        g_assert_cmpint(newest->id, ==, holder);
        holder = write_labelled(&f, &error_abort)->id;
    }
    g_assert_cmpuint(failures, >=, 5);
}

static void test_abort_gives_space_back(void)
{
    g_auto(Fixture) f = fixture_new();

    for (int i = 0; i < 2; i++) {
        uint64_t before = disk_pages_used(f.disk);
        Draft *draft = fixture_draft(&f);

        draft_put_run(draft, 0, 1000, NOISE(10));
        g_assert_cmpuint(disk_pages_used(f.disk), >, before + 400);
        draft_abort(draft);
        /* A segment that stays may keep some pages of its table. */
        g_assert_cmpuint(disk_pages_used(f.disk), <=, before + 8 * i);
        fixture_write(&f, 0, 1, NOISE(1), &error_abort);
    }
    history_check(f.history, f.store);
}

static void test_aborted_segment_misleads_no_reader(void)
{
    g_auto(Fixture) f = fixture_new();
    g_autoptr(CpStore) reader = disk_open_store(f.disk, &error_abort);
    Draft *draft = fixture_draft(&f);

    draft_put_run(draft, 0, 1000, NOISE(10));
    cp_segment_put(cp_segment_get(reader, 1, &error_abort));
    draft_abort(draft);
    fixture_restart(&f);
    version_loads(fixture_write(&f, 0, 5, NOISE(1), &error_abort), reader,
                  &error_abort);
}

static struct {
    const CpFsOps *ops;
    Draft *draft;
} successor;

/* Takes the number of the segment that has just gone, for a delta's source. */
static int remove_and_succeed(CpFs *fs, const char *name)
{
    int ret = successor.ops->remove(fs, name);

    fs->ops = successor.ops;
    draft_put(successor.draft, MAP_RAM, 0, NOISE(1) + 1);
    draft_put(successor.draft, MAP_RAM, 0, NOISE(1) + 2);
    return ret;
}

static void test_aborted_segment_misleads_no_writer(void)
{
    g_auto(Fixture) f = fixture_new();
    Version *base = fixture_write(&f, 0, 1, NOISE(1), &error_abort);
    CpWriter *other;
    CpChunkEntry entry;
    Draft *draft;
    CpFsOps ops;

    fixture_restart(&f);
    other = cp_writer_new(f.store);
    successor.draft = history_branch(f.store, other, base);
    g_assert_true(cp_writer_begin(other));
    draft = fixture_draft(&f);
    draft_put_run(draft, 0, 1000, NOISE(10));
    cp_chunk_entry(f.store, cp_ref(2, 0), &entry, &error_abort);

    successor.ops = f.store->fs->ops;
    ops = *successor.ops;
    ops.remove = remove_and_succeed;
    f.store->fs->ops = &ops;
    draft_abort(draft);
    g_assert_true(f.store->fs->ops == successor.ops);

    history_commit(f.history, successor.draft, &error_abort);
    cp_writer_free(other);
    history_check(f.history, f.store);
}

static void limit_file_size(rlim_t bytes)
{
    struct rlimit limit;

    g_assert_no_errno(getrlimit(RLIMIT_FSIZE, &limit));
    limit.rlim_cur = MIN(bytes, limit.rlim_max);
    g_assert_no_errno(setrlimit(RLIMIT_FSIZE, &limit));
}

/* Only real files are written through io_uring. */
static void test_real_files_survive_short_writes(void)
{
    g_autofree char *path = folder_for_store();
    g_autoptr(History) history = history_new();
    Fixture f = { NULL, history, cp_store_create(path, NULL, &error_abort) };

    signal(SIGXFSZ, SIG_IGN);
    fixture_start(&f, &error_abort);
    for (int i = 0; i < 4; i++) {
        Error *err = NULL;

        limit_file_size(g_test_rand_int_range(1, 600 * CP_BLOCK_SIZE));
        fixture_write(&f, 0, 600, NOISE(1 + 600 * i), &err);
        limit_file_size(RLIM_INFINITY);
        assert_error(&err, "*File too large; free some space*");
        fixture_write(&f, 0, 600, NOISE(1 + 600 * i), &error_abort);
    }
    history_check(history, f.store);
    fixture_stop(&f);
}

/* Noise goes past the page cache, and text and reads come in between. */
static void test_direct_and_cached_writes_mix(void)
{
    g_autofree char *path = folder_for_store();
    g_autoptr(History) history = history_new();
    Fixture f = { NULL, history, cp_store_create(path, NULL, &error_abort) };
    Draft *draft;

    fixture_start(&f, &error_abort);
    cp_writer_compare_bytes(f.writer);
    fixture_write(&f, 0, 600, NOISE(1), &error_abort);
    for (unsigned run = 511; run <= 513; run++) {
        uint32_t seed = NOISE(4000 * (run - 510));
        g_autoptr(CpManifest) manifest = NULL;
        const CpMapEntry *disk;

        draft = fixture_draft(&f);
        draft_put_run(draft, 0, run, seed);
        draft_put(draft, MAP_DISK, 0, seed + 2 * FAMILY * 510);
        draft_put_run(draft, 600, 1600, seed + NOISE(600) - FAMILY);
        draft_put_run(draft, 2200, 10, TEXT(run * 10));
        draft_put_run(draft, 2300, 600, seed + NOISE(2200) - FAMILY);
        history_commit(history, draft, &error_abort);
        manifest = cp_store_find(f.store, NULL, &error_abort);
        disk = g_hash_table_lookup(manifest->maps, "disk");
        g_assert_cmpuint(disk->counts.duplicates, ==, 1);
    }
    draft = fixture_draft(&f);
    draft_put_run(draft, 0, 2000, NOISE(20000));
    draft_abort(draft);
    history_check(history, f.store);
    fixture_stop(&f);
}

/* They have all sizes, so their direct writes end in the middle of a chunk. */
static void test_late_blocks_read_back(void)
{
    g_autofree char *path = folder_for_store();
    g_autoptr(History) history = history_new();
    Fixture f = { NULL, history, cp_store_create(path, NULL, &error_abort) };

    fixture_start(&f, &error_abort);
    cp_writer_compare_bytes(f.writer);
    cp_writer_set_periodic(f.writer, true);
    fixture_write(&f, 0, 4000, NOISE(1), &error_abort);
    for (int i = 1; i <= 6; i++) {
        cp_writer_set_deadline(f.writer, i % 3 ? 1 : CP_NO_DEADLINE);
        fixture_write(&f, 0, g_test_rand_int_range(1000, 4000),
                      TEXT(4000 * (i / 2)) + i, &error_abort);
    }
    history_check(history, f.store);
    fixture_stop(&f);
}

typedef struct Beside {
    Fixture *f;
    QemuSemaphore sealed;
    bool quit; /* atomic */
} Beside;

static void *sync_beside(void *opaque)
{
    Beside *b = opaque;

    while (!qatomic_read(&b->quit)) {
        qemu_sem_wait(&b->sealed);
        cp_writer_sync(b->f->writer);
    }
    return NULL;
}

static void *collect_beside(void *opaque)
{
    Beside *b = opaque;

    while (!qatomic_read(&b->quit)) {
        cp_store_collect(b->f->store, &(CpCollection) { .wait = true },
                         &error_abort);
    }
    return NULL;
}

/* The first is large enough for the ring to sync while it is written. */
static void test_syncs_and_prunes_run_beside(void)
{
    g_autofree char *path = folder_for_store();
    g_autoptr(History) history = history_new();
    Fixture f = { NULL, history, cp_store_create(path, NULL, &error_abort) };
    Beside b = { &f };
    QemuThread syncer, collector;

    fixture_start(&f, &error_abort);
    fixture_write(&f, 0, BLOCKS_MAX, NOISE(1), &error_abort);
    qemu_sem_init(&b.sealed, 0);
    qemu_thread_create(&syncer, "sync", sync_beside, &b, QEMU_THREAD_JOINABLE);
    qemu_thread_create(&collector, "collect", collect_beside, &b,
                       QEMU_THREAD_JOINABLE);
    for (int round = 0; round < 2; round++) {
        Chain *chain = chain_new(&f);

        for (int i = 0; i < CHAIN_MAX; i++) {
            chain_write(chain, 10 * i, 40, NOISE(9000 + 1000 * round + 30 * i));
            qemu_sem_post(&b.sealed);
        }
        g_assert_cmpuint(chain_end(chain), ==, 0);
    }
    qatomic_set(&b.quit, true);
    qemu_sem_post(&b.sealed);
    qemu_thread_join(&syncer);
    qemu_thread_join(&collector);
    qemu_sem_destroy(&b.sealed);
    g_assert_cmpuint(assert_verifies(f.store), ==, 1 + 2 * CHAIN_MAX);
    version_loads(history_newest(history), f.store, &error_abort);
    fixture_stop(&f);
}

static void register_tests(void)
{
    g_test_add_func("/writer/blocks-are-stored-once",
                    test_blocks_are_stored_once);
    g_test_add_func("/writer/edits-are-deltas-within-three-reads",
                    test_edits_are_deltas_within_three_reads);
    g_test_add_func("/writer/edits-after-a-run-of-noise-are-deltas",
                    test_edits_after_a_run_of_noise_are_deltas);
    g_test_add_func("/writer/threads-store-what-one-would",
                    test_threads_store_what_one_would);
    g_test_add_func("/writer/labels-are-found-far-back",
                    test_labels_are_found_far_back);
    g_test_add_func("/writer/failed-commit-takes-no-label",
                    test_failed_commit_takes_no_label);
    g_test_add_func("/writer/abort-gives-space-back",
                    test_abort_gives_space_back);
    g_test_add_func("/writer/aborted-segment-misleads-no-reader",
                    test_aborted_segment_misleads_no_reader);
    g_test_add_func("/writer/aborted-segment-misleads-no-writer",
                    test_aborted_segment_misleads_no_writer);
    g_test_add_func("/writer/real-files-survive-short-writes",
                    test_real_files_survive_short_writes);
    g_test_add_func("/writer/a-short-job-does-not-wait-for-old-chunks",
                    test_a_short_job_does_not_wait_for_old_chunks);
    g_test_add_func("/writer/a-long-job-finds-old-chunks",
                    test_a_long_job_finds_old_chunks);
    g_test_add_func("/writer/unchanged-blocks-need-no-index",
                    test_unchanged_blocks_need_no_index);
    g_test_add_data_func("/writer/a-parent-needs-no-index", NULL,
                         test_a_parent_needs_no_index);
    g_test_add_data_func("/writer/a-pruned-parent-is-not-used", "pruned",
                         test_a_parent_needs_no_index);
    g_test_add_func("/writer/late-blocks-read-back",
                    test_late_blocks_read_back);
    g_test_add_func("/writer/direct-and-cached-writes-mix",
                    test_direct_and_cached_writes_mix);
    g_test_add_func("/writer/syncs-and-prunes-run-beside",
                    test_syncs_and_prunes_run_beside);
}
libqos_init(register_tests);
