/*
 * A fault at every single call of a run, a prune, a copy and a follower
 *
 * The store is built with small segments for these, so that a short run fills
 * some.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/store/follow/follow.h"
#include "cp/checkpoint/store/format.h"
#include "fixture.h"

typedef struct Scenario {
    const char *name;
    /* Returns whether all went well. */
    bool (*act)(Fixture *f);
    /* Then the fixture's writer has no part in it, and it can be repeated. */
    bool own_process;
    bool prunes;
    bool slow; /* so it meets only the hardest mishap */
} Scenario;

typedef struct Mishap {
    const char *name;
    Fault fault;
    bool cuts_power;
    Luck luck;
    bool failed_sync_evicts;
} Mishap;

typedef struct Sweep {
    const Scenario *scenario;
    const Mishap *mishap;
} Sweep;

static Fixture *source; /* of copies */

/* Whatever fails, the same writer goes on to the next checkpoint. */
static bool act_run(Fixture *f)
{
    Draft *draft;
    bool ok;

    if (!fixture_start(f, NULL)) {
        return false;
    }
    ok = fixture_write(f, 0, 8, NOISE(1), NULL);

    draft = fixture_draft(f);
    draft->version.id = cp_writer_new_id(f->writer);
    draft->version.label = "edited";
    draft_put_run(draft, 0, 4, NOISE(1) + 1);
    draft_put_run(draft, 0, 2, NOISE(1) + 2);
    draft_fill(draft, MAP_DISK, 3, 150, CP_REF_BACKING);
    ok &= !!history_commit(f->history, draft, NULL);

    cp_writer_set_deadline(f->writer, 0);
    draft = fixture_draft(f);
    draft_put_run(draft, 100, CP_SEGMENT_CHUNKS, TEXT(1));
    draft_abort(draft);

    ok &= !!fixture_write(f, 100, CP_SEGMENT_CHUNKS + 4, TEXT(1), NULL);
    cp_writer_set_deadline(f->writer, CP_NO_DEADLINE);
    return fixture_write(f, 98, 6, TEXT(1) + 1, NULL) && ok;
}

/* Later transactions have deltas and duplicates of what is not yet synced. */
static bool act_overlap(Fixture *f)
{
    Chain *chain;
    bool ok;

    if (!fixture_start(f, NULL)) {
        return false;
    }
    chain = chain_new(f);
    chain_write(chain, 0, 8, NOISE(1));
    chain_write(chain, 0, 4, NOISE(1) + 1);
    cp_writer_sync(f->writer);
    chain_write(chain, 20, 3, NOISE(40));
    cp_writer_set_deadline(f->writer, 0);
    chain_write(chain, 100, 2 * CP_SEGMENT_CHUNKS, TEXT(1));
    cp_writer_set_deadline(f->writer, CP_NO_DEADLINE);
    cp_writer_sync(f->writer);
    chain_write(chain, 24, 3, NOISE(40));
    ok = !chain_end(chain);
    return fixture_write(f, 98, 6, TEXT(1) + 1, NULL) && ok;
}

/*
 * Without checkpoints 0, 1, 3 and 4, one segment is unused, one is used only as
 * the source of deltas, and the last is used in part.
 */
static void write_versions(Fixture *f)
{
    fixture_write(f, 0, 6, NOISE(1), &error_abort);
    fixture_restart(f);
    fixture_write(f, 0, 12, NOISE(20), &error_abort);
    fixture_restart(f);
    fixture_write(f, 0, 4, NOISE(20) + 1, &error_abort);
    fixture_write(f, 4, 8, NOISE(40), &error_abort);
    fixture_write(f, 4, 8, NOISE(60), &error_abort);
    fixture_write(f, 6, 6, NOISE(80), &error_abort);
    fixture_stop(f);
}

static bool act_prune(Fixture *f)
{
    static const int64_t ids[] = { 0, 1, 3, 4, 6 };
    g_autoptr(CpStore) store = disk_open_store(f->disk, NULL);

    return store &&
           history_prune(f->history, store, ids, ARRAY_SIZE(ids), NULL);
}

/* Even the reserve is gone, so there is room only after holes are punched. */
static bool act_prune_full(Fixture *f)
{
    inode_truncate(disk_find(f->disk, CP_RESERVE_FILE), 0);
    f->disk->capacity = disk_pages_used(f->disk);
    return act_prune(f);
}

static bool act_copy(Fixture *f)
{
    static const int64_t ids[] = { 1, 2, 5 };
    g_autoptr(CpStore) from = disk_open_store(source->disk, &error_abort);
    g_autoptr(CpStore) dest = disk_create_store(f->disk, NULL);

    return dest && history_copy(source->history, f->history,
                                &(CpCopy) { from, dest }, ids,
                                ARRAY_SIZE(ids), NULL);
}

static bool go_on(CpFollow *follow, const CpFollowStatus *status)
{
    return true;
}

static bool act_follow(Fixture *f)
{
    static const int64_t ids[] = { 0, 1, 2, 3, 4, 5 };
    g_autoptr(CpStore) from = disk_open_store(source->disk, &error_abort);
    g_autoptr(CpStore) dest = disk_create_store(f->disk, NULL);
    CpFollow follow = { from, dest, .report = go_on };

    return dest && history_note_copy(source->history, f->history, ids,
                                     ARRAY_SIZE(ids),
                                     cp_store_follow(&follow, NULL));
}

/* A store that was being created need not open before it is created again. */
static void check(Fixture *f, bool settle)
{
    g_autoptr(CpStore) store = f->history->len
                               ? disk_open_store(f->disk, &error_abort)
                               : NULL;

    if (store && settle) {
        history_settle(f->history, store);
    }
    if (store) {
        history_check(f->history, store);
    }
}

static void cut_power(Fixture *f)
{
    f->disk->dead = true;
    fixture_stop(f);
    disk_revive(f->disk);
    disk_cut_power(f->disk);
    check(f, true);
}

/* Its index holds blocks that only the pruned checkpoint 6 has. */
static void start_bystander(Fixture *f)
{
    fixture_start(f, &error_abort);
    fixture_write(f, 20, 3, NOISE(100), &error_abort);
    fixture_write(f, 20, 3, NOISE(110), &error_abort);
}

/* Puts blocks that failed, were aborted or were pruned. */
static void write_on(Fixture *f)
{
    Draft *draft;

    fixture_start(f, &error_abort);
    draft = fixture_draft(f);
    draft_put_run(draft, 30, 8, NOISE(1));
    draft_put_run(draft, 40, 3, NOISE(100));
    draft_put_run(draft, 50, 3, NOISE(40));
    draft_put_run(draft, 60, 3, TEXT(CP_SEGMENT_CHUNKS - 2));
    history_commit(f->history, draft, &error_abort);
}

static void prune_while_full(Fixture *f)
{
    g_autoptr(CpStore) store = disk_open_store(f->disk, &error_abort);
    Version *newest = history_newest(f->history);

    history_prune(f->history, store, newest ? &newest->id : NULL, !!newest,
                  &error_abort);
}

static uint64_t pages_without_reserve(Fixture *f)
{
    g_autoptr(CpStore) store = disk_open_store(f->disk, &error_abort);
    Inode *reserve = disk_find(f->disk, CP_RESERVE_FILE);

    return cp_store_disk_usage(store, &error_abort) / DISK_PAGE -
           g_hash_table_size(reserve->cached.pages);
}

/* What is left of @filled after a prune that nothing disturbs. */
static uint64_t pages_after_prune(Fixture *filled)
{
    g_auto(Fixture) f = fixture_clone(filled);
    uint64_t before;

    start_bystander(&f);
    before = pages_without_reserve(&f);
    g_assert_true(act_prune(&f));
    g_assert_null(disk_find(f.disk, CP_SEGMENT_DIR "/00000001"));
    g_assert_cmpuint(pages_without_reserve(&f), <, before);
    return pages_without_reserve(&f);
}

static void recover(Fixture *f, const Sweep *sweep, uint64_t pruned_pages)
{
    if (sweep->mishap->cuts_power) {
        cut_power(f);
    } else {
        if (f->disk->dead && !sweep->scenario->own_process) {
            fixture_stop(f);
        }
        f->disk->dead = false;
        check(f, false);
    }
    if (sweep->mishap->fault == FAULT_FULL && f->history->len &&
        !sweep->scenario->own_process) {
        prune_while_full(f);
    }
    disk_revive(f->disk);
    if (sweep->scenario->own_process) {
        g_assert_true(sweep->scenario->act(f));
        disk_revive(f->disk);
        /* With the holes punched already, it had no room for a rewrite. */
        if (sweep->scenario->act == act_prune_full) {
            g_assert_true(act_prune(f));
        }
        if (sweep->scenario->prunes) {
            g_assert_cmpuint(pages_without_reserve(f), ==, pruned_pages);
        }
        /* A commit would make up for a sync that the second try left out. */
        if (g_rand_boolean(f->disk->rand)) {
            cut_power(f);
        }
    }
    write_on(f);
    cut_power(f);
}

static void test_sweep(const void *opaque)
{
    const Sweep *sweep = opaque;
    const Scenario *scenario = sweep->scenario;
    g_auto(Fixture) empty = { disk_new(0), history_new() };
    g_auto(Fixture) filled = fixture_new();
    unsigned points = 0, failures = 0;
    uint64_t pruned_pages;
    bool struck;

    write_versions(&filled);
    source = &filled;
    pruned_pages = pages_after_prune(&filled);
    do {
        g_auto(Fixture) f = fixture_clone(scenario->prunes ? &filled : &empty);
        bool ok;

        if (scenario->prunes) {
            start_bystander(&f);
        }
        f.disk->luck = sweep->mishap->luck;
        f.disk->failed_sync_evicts = sweep->mishap->failed_sync_evicts;
        f.disk->fault = sweep->mishap->fault;
        f.disk->countdown = points;
        ok = scenario->act(&f);
        f.disk->fault = FAULT_NONE;
        struck = f.disk->struck;
        g_assert_true(ok || struck);
        points += struck;
        failures += !ok;
        recover(&f, sweep, pruned_pages);
    } while (struck);

    g_test_message("%u points, of which %u made it fail", points, failures);
    g_assert_cmpuint(points, >, 20);
    /* Only a prune gets by on a full disk. */
    g_assert_cmpint(!failures, ==,
                    sweep->mishap->fault == FAULT_FULL && scenario->prunes);
}

static void register_tests(void)
{
    static const Scenario scenarios[] = {
        { "run", act_run },
        { "overlap", act_overlap },
        { "prune", act_prune, true, true },
        { "prune-of-full-disk", act_prune_full, true, true },
        { "copy", act_copy, true },
        { "follow", act_follow, true, .slow = true },
    };
    static const Mishap mishaps[] = {
        { "power-cut-that-loses-all", FAULT_KILL, true, LUCK_LOSE_ALL },
        { "power-cut-that-reorders", FAULT_KILL, true, LUCK_KEEP_LAST },
        { "power-cut-that-tears", FAULT_KILL, true, LUCK_RANDOM },
        { "kill", FAULT_KILL, false, LUCK_RANDOM },
        { "full-disk", FAULT_FULL, false, LUCK_RANDOM },
        { "enospc", FAULT_NO_SPACE, false, LUCK_RANDOM, true },
        { "write-error", FAULT_IO, false, LUCK_LOSE_ALL },
        { "read-error", FAULT_READ, false, LUCK_RANDOM },
    };
    static Sweep sweeps[ARRAY_SIZE(scenarios)][ARRAY_SIZE(mishaps)];

    for (int i = 0; i < ARRAY_SIZE(scenarios); i++) {
        for (int j = 0; j < ARRAY_SIZE(mishaps); j++) {
            g_autofree char *path = g_strdup_printf("/faults/%s/survives-%s",
                                                    scenarios[i].name,
                                                    mishaps[j].name);

            if (scenarios[i].slow && mishaps[j].luck != LUCK_KEEP_LAST) {
                continue;
            }
            sweeps[i][j] = (Sweep) { &scenarios[i], &mishaps[j] };
            g_test_add_data_func(path, &sweeps[i][j], test_sweep);
        }
    }
}
libqos_init(register_tests);
