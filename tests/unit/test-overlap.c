/*
 * Transactions that are written while earlier ones are not yet durable
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/store/internal.h"
#include "fixture.h"

static unsigned count_listed(Fixture *f)
{
    g_autoptr(GArray) list = cp_store_list(f->store, &error_abort);

    return list->len;
}

static bool prune_would_wait(Fixture *f)
{
    g_autoptr(CpFile) lock = cp_lock(f->store, F_WRLCK, CP_LOCK_TRANSACTION,
                                     false, NULL);

    return !lock;
}

static void fail_next_sync(Fixture *f)
{
    f->disk->fault = FAULT_IO;
    f->disk->countdown = 0;
    cp_writer_sync(f->writer);
    g_assert_true(f->disk->struck);
}

static void test_slots_of_a_sector_share_a_sync(void)
{
    g_auto(Fixture) f = fixture_new();
    Chain *chain = chain_new(&f);

    for (int i = 0; i < 10; i++) {
        chain_write(chain, 0, 2, NOISE(1) + i);
    }
    g_assert_cmpuint(count_listed(&f), ==, 0);
    cp_writer_sync(f.writer);
    g_assert_cmpuint(count_listed(&f), ==, 8);
    g_assert_false(cp_commit_pending(chain->commits[7]));
    g_assert_true(cp_commit_pending(chain->commits[8]));
    g_assert_true(prune_would_wait(&f));
    cp_writer_sync(f.writer);
    g_assert_false(prune_would_wait(&f));
    g_assert_cmpuint(chain_end(chain), ==, 0);
    history_check(f.history, f.store);
}

static void test_failure_spreads_and_gives_space_back(void)
{
    g_auto(Fixture) f = fixture_new();
    Chain *chain = chain_new(&f);
    uint64_t before;

    fixture_write(&f, 0, 2, NOISE(1), &error_abort);
    before = disk_pages_used(f.disk);
    chain_write(chain, 0, 50, NOISE(10));
    fail_next_sync(&f);
    g_assert_true(prune_would_wait(&f));
    chain_write(chain, 100, CP_SEGMENT_CHUNKS, NOISE(10));
    g_assert_cmpuint(chain_end(chain), ==, 2);
    g_assert_false(prune_would_wait(&f));
    /* The segment that stays may keep a page of its table. */
    g_assert_cmpuint(disk_pages_used(f.disk), <=, before + 1);
    fixture_write(&f, 0, 50, NOISE(10), &error_abort);
    history_check(f.history, f.store);
}

/* The sync that hears of the loss is not that of the one that has lost. */
static void test_loss_is_not_hidden_by_a_second_sync(void)
{
    g_auto(Fixture) f = fixture_new();
    CpOutput *out = cp_output_new(cp_file_open(f.store, "file",
                                               O_WRONLY | O_CREAT,
                                               &error_abort), NULL);

    out->written = 10;
    cp_output_sync(out, 10, &error_abort);
    out->written = 30;
    f.disk->fault = FAULT_IO;
    g_assert_false(cp_output_sync(out, 30, NULL));
    g_assert_false(cp_output_sync(out, 20, NULL));
    g_assert_true(cp_output_sync(out, 10, NULL));
    cp_output_unref(out);
}

/* The disk's lock asserts if this thread would wait for the prune. */
static void test_waiting_prune_hears_of_a_failure(void)
{
    g_auto(Fixture) f = fixture_new();
    Chain *chain = chain_new(&f);
    g_autoptr(CpFile) gate = NULL;

    chain_write(chain, 0, 2, NOISE(1));
    fail_next_sync(&f);
    gate = cp_lock(f.store, F_WRLCK, CP_LOCK_GATE, false, &error_abort);
    g_assert_false(cp_writer_begin(f.writer));
    g_assert_cmpuint(chain_end(chain), ==, 1);
    g_assert_false(prune_would_wait(&f));
}

static void register_tests(void)
{
    g_test_add_func("/overlap/slots-of-a-sector-share-a-sync",
                    test_slots_of_a_sector_share_a_sync);
    g_test_add_func("/overlap/failure-spreads-and-gives-space-back",
                    test_failure_spreads_and_gives_space_back);
    g_test_add_func("/overlap/loss-is-not-hidden-by-a-second-sync",
                    test_loss_is_not_hidden_by_a_second_sync);
    g_test_add_func("/overlap/waiting-prune-hears-of-a-failure",
                    test_waiting_prune_hears_of_a_failure);
}
libqos_init(register_tests);
