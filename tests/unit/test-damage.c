/*
 * Damage to every part of every file
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/store/format.h"
#include "qemu/cutils.h"
#include "fixture.h"

/* Checkpoint 0 shares nothing with the others, and has this to itself. */
#define LONERS_SEGMENT CP_SEGMENT_DIR "/00000001"
#define READS_MAX 3000

static const char *const files[] = {
    CP_HEADER_FILE, CP_CATALOG_FILE, CP_LIVE_FILE, LONERS_SEGMENT,
    CP_SEGMENT_DIR "/00000002", CP_SEGMENT_DIR "/00000003",
    CP_SEGMENT_DIR "/00000004",
};

typedef struct Report {
    bool listed; /* there was a list to verify */
    bool anything;
    GArray *ids;
} Report;

static void report_clear(Report *report)
{
    g_array_unref(report->ids);
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Report, report_clear)

/*
 * Has rewritten segments and new ones, all encodings, a dropped checkpoint, and
 * a last one that needs a later segment than its manifest's.
 */
static Fixture varied_store(void)
{
    Fixture f = fixture_new();
    CpWriter *second;
    Draft *draft = fixture_draft(&f);

    draft->version.blob = TEXT(99);
    draft_put(draft, MAP_DISK, 0, TEXT(98));
    history_commit(f.history, draft, &error_abort);
    fixture_restart(&f);
    draft = draft_new(f.writer, NULL, NULL);
    draft->version.blob = TEXT(97);
    draft_put_run(draft, 0, 3, TEXT(1));
    history_commit(f.history, draft, &error_abort);
    fixture_write(&f, 0, 2, TEXT(1) + 1, &error_abort);
    fixture_prune(&f, 1);
    fixture_write(&f, 0, 1, TEXT(1) + 2, &error_abort);

    second = cp_writer_new(f.store);
    cp_writer_set_deadline(second, 0);
    draft = history_branch(f.store, second, history_newest(f.history));
    draft->version.label = "second";
    draft_put(draft, MAP_DISK, 7, TEXT(10));
    history_commit(f.history, draft, &error_abort);
    cp_writer_free(second);
    fixture_write(&f, 0, 0, 0, &error_abort);
    fixture_stop(&f);
    g_assert_cmpuint(g_hash_table_size(f.disk->names), ==,
                     ARRAY_SIZE(files) + 3);
    return f;
}

static void note_damage(void *opaque, int64_t id, const char *why)
{
    Report *report = opaque;

    g_assert_nonnull(strstr(why, "damaged"));
    report->anything = true;
    if (id != CP_NO_ID) {
        g_array_append_val(report->ids, id);
    }
}

static bool names(const Report *report, int64_t id)
{
    for (unsigned i = 0; i < report->ids->len; i++) {
        if (g_array_index(report->ids, int64_t, i) == id) {
            return true;
        }
    }
    return false;
}

static void assert_clear(Error **errp, const char *file)
{
    if (strstr(error_get_pretty(*errp), "damaged")) {
        assert_error(errp, "*'disk*' *");
    } else if (g_str_equal(file, CP_HEADER_FILE)) {
        assert_error(errp, "'disk' is not a checkpoint store*");
    } else {
        assert_error(errp, "Cannot * 'disk/catalog': No such file*");
    }
}

/* Verifying names those that fail to load, which the model then gives up. */
static Report examine(Fixture *f, const char *file)
{
    Report report = { .ids = g_array_new(false, false, sizeof(int64_t)) };
    uint64_t reads = f->disk->reads;
    Error *err = NULL;
    g_autoptr(CpStore) store = disk_open_store(f->disk, &err);
    CpVerified verified;
    unsigned failed = 0;

    report.listed = store && cp_store_verify(store, note_damage, &report, NULL,
                                             &verified, &err);
    if (!report.listed) {
        report.anything = true;
        assert_clear(&err, file);
    }
    for (unsigned i = 0; store && i < f->history->len; i++) {
        Version *version = f->history->pdata[i];
        bool kept = version->fate == FATE_KEPT;
        bool loads = version_loads(version, store, kept ? &err : NULL);

        if (kept && report.listed) {
            g_assert_cmpint(names(&report, version->id), ==, !loads);
        }
        if (kept && !loads) {
            assert_clear(&err, file);
            version->fate = FATE_UNSURE;
        }
        failed += !loads && names(&report, version->id);
    }
    g_assert_cmpuint(report.ids->len, ==, failed);
    g_assert_cmpuint(f->disk->reads - reads, <, READS_MAX);
    return report;
}

static void assert_kept_load(Fixture *f)
{
    for (unsigned i = 0; i < f->history->len; i++) {
        Version *version = f->history->pdata[i];

        version_loads(version, f->store,
                      version->fate == FATE_KEPT ? &error_abort : NULL);
    }
}

/* As a new VM would that has all the blocks that the store has seen. */
static void write_all_again(Fixture *f)
{
    for (unsigned i = 0, count = f->history->len; i < count; i++) {
        const Version *old = f->history->pdata[i];
        Draft *draft = draft_new(f->writer, NULL, NULL);

        draft->version.blob = old->blob;
        for (int map = 0; map < MAPS; map++) {
            for (int block = 0; block < 8; block++) {
                draft_put(draft, map, block, old->seeds[map][block]);
            }
        }
        history_commit(f->history, draft, &error_abort);
    }
}

static void carry_on(Fixture *f, const Report *report)
{
    Error *err = NULL;

    fixture_start(f, &error_abort);
    if (g_test_rand_bit()) {
        /* Then it punches holes. */
        inode_truncate(disk_find(f->disk, CP_RESERVE_FILE), 0);
        f->disk->capacity = disk_pages_used(f->disk);
    }
    if (g_test_rand_bit() &&
        !cp_store_collect(f->store, &(CpCollection) {}, &err)) {
        assert_error(&err, f->disk->capacity == DISK_UNLIMITED ||
                           report->ids->len ? "No space can be given back*"
                                            : "*disk/live*");
    }
    disk_revive(f->disk);
    assert_kept_load(f);
    write_all_again(f);
    assert_kept_load(f);

    history_prune(f->history, f->store, (int64_t *)report->ids->data,
                  report->ids->len, &error_abort);
    assert_kept_load(f);
}

/* Returns whether the damage to @file was reported. */
static bool judge(Fixture *f, const char *file, bool go_on)
{
    g_auto(Report) report = examine(f, file);

    if (g_str_has_prefix(file, CP_SEGMENT_DIR "/")) {
        g_assert_true(report.listed);
        if (g_str_equal(file, LONERS_SEGMENT)) {
            g_assert_cmpuint(report.ids->len, ==, names(&report, 0));
        } else {
            g_assert_false(names(&report, 0));
        }
    }
    if (report.listed && go_on) {
        carry_on(f, &report);
    }
    return report.anything;
}

/* Calls @spoil for every @step-th byte, but for those in a run of zeros. */
static void sweep(unsigned step, unsigned go_on_every,
                  void (*spoil)(Fixture *f, const char *file, uint64_t at,
                                bool go_on))
{
    g_auto(Fixture) whole = varied_store();
    unsigned points = 0;

    for (int i = 0; i < ARRAY_SIZE(files); i++) {
        Inode *inode = disk_find(whole.disk, files[i]);

        for (uint64_t at = 0; at < inode->cached.size; at += step) {
            uint8_t around[64];
            size_t n = inode_read(inode, around, sizeof(around),
                                  ROUND_DOWN(at, sizeof(around)));

            if (buffer_is_zero(around, n)) {
                at += ROUND_DOWN(sizeof(around) - 1 - at % sizeof(around),
                                 step);
            } else {
                g_auto(Fixture) f = fixture_clone(&whole);

                spoil(&f, files[i], at,
                      !g_test_rand_int_range(0, go_on_every));
                points++;
            }
        }
    }
    g_test_message("%u points", points);
    g_assert_cmpuint(points, >, 3000 / step);
}

static void flip(Inode *inode, uint64_t at)
{
    uint8_t byte;

    inode_read(inode, &byte, 1, at);
    byte ^= 1 << g_test_rand_int_range(0, 8);
    inode_write(inode, &byte, 1, at);
}

static void flip_bit(Fixture *f, const char *file, uint64_t at, bool go_on)
{
    bool in_segment = g_str_has_prefix(file, CP_SEGMENT_DIR);
    g_auto(Report) report = {};

    flip(disk_find(f->disk, file), at);
    report = examine(f, file);
    /* Elsewhere, a bit may be unused: then all has loaded right. */
    if (!in_segment || at < sizeof(CpSegmentHeader)) {
        g_assert_true(report.listed && report.anything);
        g_assert_cmpuint(report.ids->len, ==,
                         g_str_equal(file, CP_CATALOG_FILE));
    }
    if (in_segment) {
        g_assert_cmpint(names(&report, 0), ==,
                        report.ids->len && g_str_equal(file, LONERS_SEGMENT));
    }
    if (go_on) {
        carry_on(f, &report);
    }
}

static void test_flipped_bit(void)
{
    sweep(1, 12, flip_bit);
}

static void cut_file(Fixture *f, const char *file, uint64_t at, bool go_on)
{
    inode_truncate(disk_find(f->disk, file), at);
    g_assert_true(judge(f, file, go_on));
}

static void test_cut_file(void)
{
    sweep(16, 2, cut_file);
}

static void set_ones(Fixture *f, const char *file, uint64_t at, bool go_on)
{
    inode_write(disk_find(f->disk, file), &(uint32_t) { UINT32_MAX }, 4, at);
    judge(f, file, go_on);
}

static void test_absurd_field(void)
{
    sweep(4, 8, set_ones);
}

static void test_absurd_file_length(void)
{
    g_auto(Fixture) whole = varied_store();

    for (int i = 0; i < 2 * ARRAY_SIZE(files); i++) {
        g_auto(Fixture) f = fixture_clone(&whole);

        inode_truncate(disk_find(f.disk, files[i / 2]),
                       1ULL << (i % 2 ? 62 : 33));
        judge(&f, files[i / 2], true);
        for (unsigned j = 0; j < f.history->len; j++) {
            g_assert_cmpint(((Version *)f.history->pdata[j])->fate, !=,
                            FATE_UNSURE);
        }
    }
}

static void test_missing_file(void)
{
    g_auto(Fixture) whole = varied_store();

    for (int i = 0; i < 4 * ARRAY_SIZE(files); i++) {
        g_auto(Fixture) f = fixture_clone(&whole);

        disk_rename(f.disk, files[i / 4], NULL);
        g_assert_true(judge(&f, files[i / 4], true));
    }
}

static void test_files_without_data_may_be_missing(void)
{
    g_auto(Fixture) f = varied_store();
    g_autoptr(CpStore) store = disk_open_store(f.disk, &error_abort);

    disk_rename(f.disk, CP_LOCK_FILE, NULL);
    disk_rename(f.disk, CP_RESERVE_FILE, NULL);
    history_check(f.history, store);
    history_prune(f.history, store, &(int64_t) { 2 }, 1, &error_abort);
    history_check(f.history, store);
}

static void test_lost_header_or_catalog_is_not_made_anew(void)
{
    for (int i = 0; i < 2; i++) {
        g_auto(Fixture) f = varied_store();
        Error *err = NULL;

        disk_rename(f.disk, files[i], NULL);
        g_assert_false(fixture_start(&f, &err));
        assert_clear(&err, files[i]);
        g_assert_null(disk_find(f.disk, files[i]));
    }
}

static void test_lost_segment_keeps_its_number(void)
{
    const char *last = files[ARRAY_SIZE(files) - 1];
    g_auto(Fixture) f = varied_store();
    Draft *draft;
    Error *err = NULL;

    disk_rename(f.disk, last, NULL);
    fixture_start(&f, &error_abort);
    draft = draft_new(f.writer, NULL, NULL);
    draft_put_run(draft, 0, 10, TEXT(50));
    history_commit(f.history, draft, &error_abort);
    g_assert_null(disk_find(f.disk, last));
    g_assert_false(version_loads(history_find(f.history, 5), f.store, &err));
    assert_error(&err, "*lacks chunk * of segment 00000004*");
}

static void test_damaged_entry_hides_no_newer_checkpoint(void)
{
    g_auto(Fixture) f = varied_store();
    Error *err = NULL;

    flip(disk_find(f.disk, CP_CATALOG_FILE), 5 * sizeof(CpSlot));
    fixture_start(&f, &error_abort);
    g_assert_null(cp_store_find(f.store, NULL, &err));
    assert_error(&err, "*checkpoint 5, which may be the one*");
    g_assert_null(cp_store_find(f.store, "second", &err));
    assert_error(&err, "*checkpoint 5, which may be the one*");
}

static void test_verify_reads_the_disk_again(void)
{
    g_auto(Fixture) f = varied_store();
    g_auto(Report) report = { .ids = g_array_new(false, false,
                                                 sizeof(int64_t)) };
    CpVerified verified;

    fixture_start(&f, &error_abort);
    assert_kept_load(&f);
    flip(disk_find(f.disk, LONERS_SEGMENT), CP_ENTRY_OFFSET(0));
    cp_store_verify(f.store, note_damage, &report, NULL, &verified,
                    &error_abort);
    g_assert_true(names(&report, 0));
}

static void register_tests(void)
{
    g_test_add_func("/damage/flipped-bit-is-contained", test_flipped_bit);
    g_test_add_func("/damage/cut-file-is-contained", test_cut_file);
    g_test_add_func("/damage/absurd-field-is-contained", test_absurd_field);
    g_test_add_func("/damage/absurd-file-length-loses-nothing",
                    test_absurd_file_length);
    g_test_add_func("/damage/missing-file-is-contained", test_missing_file);
    g_test_add_func("/damage/files-without-data-may-be-missing",
                    test_files_without_data_may_be_missing);
    g_test_add_func("/damage/lost-header-or-catalog-is-not-made-anew",
                    test_lost_header_or_catalog_is_not_made_anew);
    g_test_add_func("/damage/lost-segment-keeps-its-number",
                    test_lost_segment_keeps_its_number);
    g_test_add_func("/damage/damaged-entry-hides-no-newer-checkpoint",
                    test_damaged_entry_hides_no_newer_checkpoint);
    g_test_add_func("/damage/verify-reads-the-disk-again",
                    test_verify_reads_the_disk_again);
}
libqos_init(register_tests);
