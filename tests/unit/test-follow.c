/*
 * A follower whose source is written and pruned between any two of its reads
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/store/follow/follow.h"
#include "cp/checkpoint/store/internal.h"
#include "fixture.h"

#define CHECKPOINTS 40
#define KEPT 2

typedef struct World {
    CpFollow follow;
    Fixture source;
    CpWriter *second; /* so that a delta's source may be in a later segment */
    Disk *dest;
    GRand *rand;
    int64_t oldest;
    unsigned arrivals;
    bool ended; /* with all copied */
} World;

static void write_and_prune(World *w)
{
    Fixture *f = &w->source;
    Version *from = f->history->len
        ? history_find(f->history, g_rand_int_range(w->rand, w->oldest,
                                                    f->history->len)) : NULL;
    Draft *draft = history_branch(f->store, g_rand_boolean(w->rand)
                                            ? f->writer : w->second, from);

    draft_scribble(draft, w->rand, 20);
    /* These come back to earlier contents, by another chain of deltas. */
    draft_put_run(draft, 0, 8, NOISE(1) + g_rand_int_range(w->rand, 0, 5));
    history_commit(f->history, draft, &error_abort);
    if (f->history->len > KEPT) {
        fixture_prune(f, w->oldest++);
    }
}

/* Now and then it ends the follower, whose successor has to use its ledger. */
static bool meddle(CpFollow *follow, const CpFollowStatus *status)
{
    World *w = container_of(follow, World, follow);

    g_assert_cmpstr(status->trouble, ==, NULL);
    if (w->source.history->len == CHECKPOINTS) {
        w->ended = status->id == CHECKPOINTS - 1 && !status->missing;
        return !w->ended;
    }
    if (!g_rand_int_range(w->rand, 0, 12)) {
        write_and_prune(w);
    }
    return g_rand_int_range(w->rand, 0, 60);
}

static void check_arrival(CpFollow *follow, const CpManifest *manifest)
{
    World *w = container_of(follow, World, follow);

    version_matches(history_find(w->source.history, manifest->id), follow->dest,
                    manifest, &error_abort);
    w->arrivals++;
}

/* As over HTTP, nothing can be pinned. */
static CpStore *open_without_locks(Disk *disk)
{
    static CpFsOps ops;
    CpFs *fs = disk_fs_new(disk);

    ops = *fs->ops;
    ops.lock = NULL;
    ops.find_lock = NULL;
    fs->ops = &ops;
    return cp_store_open_fs(fs, "source", disk->secret, &error_abort);
}

static void test_moving_source(const void *encrypted)
{
    World w = {
        .source = { disk_new(0), history_new() },
        .dest = disk_new(1),
        .rand = g_rand_new_with_seed(g_test_rand_int()),
    };

    w.source.disk->secret = encrypted ? disk_passphrase() : NULL;
    w.dest->secret = encrypted ? NULL : disk_passphrase();
    fixture_start(&w.source, &error_abort);
    w.second = cp_writer_new(w.source.store);
    write_and_prune(&w);
    while (!w.ended) {
        g_autoptr(CpStore) from = open_without_locks(w.source.disk);
        g_autoptr(CpStore) dest = disk_create_store(w.dest, &error_abort);

        w.follow = (CpFollow) {
            from, dest, .report = meddle, .arrived = check_arrival,
        };
        cp_store_follow(&w.follow, &error_abort);
        g_assert_cmpuint(assert_verifies(dest), >=, !!w.arrivals);
        if (g_rand_boolean(w.rand)) {
            cp_store_collect(dest, &(CpCollection) {}, &error_abort);
        }
    }
    g_assert_cmpuint(w.arrivals, >, 5);
    cp_writer_free(w.second);
    fixture_clear(&w.source);
    disk_free(w.dest);
    g_rand_free(w.rand);
}

static void register_tests(void)
{
    g_test_add_data_func("/follow/plain-source-moves", NULL,
                         test_moving_source);
    g_test_add_data_func("/follow/encrypted-source-moves", "",
                         test_moving_source);
}
libqos_init(register_tests);
