/*
 * Reading many blocks at once
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/store/internal.h"
#include "qemu/bswap.h"
#include "fixture.h"

#define BLOCKS 300

static void get_refs(Fixture *f, CpRef *refs)
{
    g_autoptr(CpManifest) manifest = cp_store_find(f->store, NULL,
                                                   &error_abort);
    g_autoptr(CpMap) map =
        cp_map_open(f->store, *cp_manifest_map(manifest, "ram", &error_abort));

    cp_map_refs(map, 0, BLOCKS, refs, &error_abort);
}

/* Checks the newest checkpoint, and returns the calls that its blocks took. */
static uint64_t count_reads(Fixture *f)
{
    g_autofree uint8_t *data = g_malloc(BLOCKS * CP_BLOCK_SIZE);
    const Version *version = history_newest(f->history);
    CpRef refs[BLOCKS];
    uint64_t before = 0;

    get_refs(f, refs);
    /* The first pass also reads the segments' tables. */
    for (int pass = 0; pass < 2; pass++) {
        before = f->disk->reads;
        memset(data, 0xff, BLOCKS * CP_BLOCK_SIZE);
        cp_store_read_blocks(f->store, refs, BLOCKS, data, &error_abort);
        for (int i = 0; i < BLOCKS; i++) {
            assert_block(version->seeds[MAP_RAM][i], data + i * CP_BLOCK_SIZE);
        }
    }
    return f->disk->reads - before;
}

static void test_scattered_changes_add_few_reads(void)
{
    g_auto(Fixture) f = fixture_new();
    uint64_t unchanged;

    fixture_write(&f, 0, BLOCKS, NOISE(1), &error_abort);
    unchanged = count_reads(&f);
    g_assert_cmpuint(unchanged, <, BLOCKS / 16);

    /* Deltas of both depths, copies of deltas and of sources, and zeros */
    for (int edit = 1; edit <= 2; edit++) {
        Draft *draft = fixture_draft(&f);
        const uint32_t *seeds = draft->version.seeds[MAP_RAM];

        for (int i = 0; i < BLOCKS; i += 10) {
            draft_put(draft, MAP_RAM, i + edit, seeds[i]);
            draft_put(draft, MAP_RAM, i, seeds[i] + 1);
            draft_put(draft, MAP_RAM, i + 5, seeds[i]);
            draft_fill(draft, MAP_RAM, i + 7, 1, CP_REF_ZERO);
        }
        history_commit(f.history, draft, &error_abort);
        g_assert_cmpuint(count_reads(&f), <, unchanged + BLOCKS / 8);
    }
}

/* Noise is stored raw, and so is read straight into place. */
static void test_damaged_noise_is_noticed(void)
{
    g_autofree uint8_t *data = g_malloc(BLOCKS * CP_BLOCK_SIZE);
    g_auto(Fixture) f = fixture_new();
    g_autofree char *name = NULL;
    CpChunkEntry entry;
    CpRef refs[BLOCKS];
    Error *err = NULL;

    fixture_write(&f, 0, BLOCKS, NOISE(1), &error_abort);
    get_refs(&f, refs);
    cp_chunk_entry(f.store, refs[100], &entry, &error_abort);
    g_assert_cmpint(entry.encoding, ==, CP_ENCODING_RAW);
    name = cp_segment_name(cp_ref_segment(refs[100]));
    inode_write(disk_find(f.disk, name), "damage", 6,
                le32_to_cpu(entry.offset) + 1000);
    g_assert_false(cp_store_read_blocks(f.store, refs, BLOCKS, data, &err));
    assert_error(&err, "*fails its checksum*");
}

static void test_any_few_segments_stay_open(void)
{
    const int writers = CP_OPEN_SEGMENTS + 2;
    g_auto(Fixture) f = fixture_new();

    /* Each writer has a segment of its own. */
    for (int i = 0; i < writers; i++) {
        fixture_write(&f, i, 1, TEXT(i), &error_abort);
        fixture_restart(&f);
    }
    count_reads(&f);

    for (int apart = 1; apart < writers; apart++) {
        g_autoptr(CpSegment) first = cp_segment_get(f.store, 1, &error_abort);
        g_autoptr(CpSegment) other = cp_segment_get(f.store, 1 + apart,
                                                    &error_abort);
        g_autoptr(CpSegment) again = cp_segment_get(f.store, 1, &error_abort);

        g_assert_cmpuint(other->number, ==, 1 + apart);
        g_assert_true(again == first);
    }
}

static void register_tests(void)
{
    g_test_add_func("/reader/scattered-changes-add-few-reads",
                    test_scattered_changes_add_few_reads);
    g_test_add_func("/reader/damaged-noise-is-noticed",
                    test_damaged_noise_is_noticed);
    g_test_add_func("/reader/any-few-segments-stay-open",
                    test_any_few_segments_stay_open);
}
libqos_init(register_tests);
