/*
 * Two hosts that share a store over NFS
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "client.h"
#include "fixture.h"

typedef struct Host {
    Client client;
    Fixture f; /* shares the disk and the history with the others */
    uint32_t seed;
} Host;

static void host_start(Host *host, Fixture *server, uint32_t seed)
{
    *host = (Host) { { server->disk }, { server->disk, server->history },
                     seed };
    host->f.store = client_create_store(&host->client, &error_abort);
    fixture_start(&host->f, &error_abort);
}

static void host_clear(Host *host)
{
    fixture_stop(&host->f);
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Host, host_clear)

static void write_one(void *opaque)
{
    Host *host = opaque;

    fixture_write(&host->f, 0, 3, TEXT(host->seed++), &error_abort);
}

static void test_no_id_is_given_twice(void)
{
    g_auto(Fixture) server = fixture_new();
    g_auto(Host) a = {};
    g_auto(Host) b = {};

    host_start(&a, &server, 10);
    host_start(&b, &server, 30);
    a.client.after_unlock = write_one;
    a.client.opaque = &b;
    for (int i = 0; i < 3; i++) {
        write_one(&a);
    }
    g_assert_cmpuint(server.history->len, ==, 9);
    history_check(server.history, server.store);
}

static void drop_first(void *opaque)
{
    Host *host = opaque;

    cp_store_drop(host->f.store, &(int64_t) { 0 }, 1, &error_abort);
}

static void test_commit_shows_once_its_lock_is_gone(void)
{
    g_auto(Fixture) server = fixture_new();
    g_auto(Host) a = {};
    g_auto(Host) b = {};

    host_start(&a, &server, 10);
    host_start(&b, &server, 30);
    a.client.after_unlock = drop_first;
    a.client.opaque = &b;
    write_one(&a);
    g_assert_true(cp_store_was_pruned(server.store, 0));
}

static void test_write_that_fails_late_is_reported(void)
{
    g_auto(Fixture) server = fixture_new();
    g_auto(Host) a = {};
    Error *err = NULL;

    host_start(&a, &server, 10);
    write_one(&a);
    a.client.over_quota = true;
    g_assert_cmpint(cp_writer_new_id(a.f.writer), ==, CP_NO_ID);
    g_assert_false(cp_writer_check(a.f.writer, &err));
    assert_error(&err, "Cannot write 'disk/catalog': *quota*");
    cp_writer_abort(a.f.writer);
    g_assert_false(cp_store_drop(a.f.store, &(int64_t) { 0 }, 1, &err));
    assert_error(&err, "Cannot write 'disk/catalog': *quota*");

    a.client.over_quota = false;
    write_one(&a);
    history_check(server.history, server.store);
}

static void test_reader_outlasts_a_prune_elsewhere(void)
{
    g_auto(Fixture) server = fixture_new();
    g_auto(Host) reader = {};
    g_auto(Host) pruner = {};
    g_autoptr(CpManifest) manifest = NULL;
    Version *kept;

    fixture_write(&server, 0, 8, NOISE(1), &error_abort);
    kept = fixture_write(&server, 0, 4, NOISE(20), &error_abort);
    fixture_restart(&server);
    host_start(&reader, &server, 0);
    host_start(&pruner, &server, 0);
    manifest = cp_store_get(reader.f.store, kept->id, &error_abort);
    fixture_prune(&pruner.f, 0);
    version_matches(kept, reader.f.store, manifest, &error_abort);
}

static void register_tests(void)
{
    g_test_add_func("/nfs/no-id-is-given-twice", test_no_id_is_given_twice);
    g_test_add_func("/nfs/commit-shows-once-its-lock-is-gone",
                    test_commit_shows_once_its_lock_is_gone);
    g_test_add_func("/nfs/write-that-fails-late-is-reported",
                    test_write_that_fails_late_is_reported);
    g_test_add_func("/nfs/reader-outlasts-a-prune-elsewhere",
                    test_reader_outlasts_a_prune_elsewhere);
}
libqos_init(register_tests);
