/*
 * A prune beside writers and readers, in real threads on a real folder
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/lockable.h"
#include "fixture.h"

#define ROUNDS 60
#define PRUNES 25

typedef struct Shared {
    char *path;
    CpStore *store; /* for all, or NULL if each opens its own */

    /* Under @lock */
    QemuMutex lock;
    QemuCond changed;
    History *history;
    unsigned prunes; /* that have ended */
    unsigned writers; /* that are still at work */
} Shared;

typedef struct Worker Worker;
struct Worker {
    /* Returns whether to go on. */
    bool (*round)(Worker *w);
    Shared *shared;
    CpStore *store;
    GRand *rand;
    CpWriter *writer;
    Version *last;
    unsigned rounds;
    QemuThread thread;
};

/* A checkpoint can be seen just before its writer has put it in the model. */
static Version *version_of(Shared *s, int64_t id)
{
    QEMU_LOCK_GUARD(&s->lock);
    while (!history_find(s->history, id)) {
        g_assert_cmpuint(s->writers, >, 0);
        qemu_cond_wait(&s->changed, &s->lock);
    }
    return history_find(s->history, id);
}

/* Waits for @count more prunes; false if the writers end first. */
static bool await_prunes(Shared *s, unsigned count)
{
    QEMU_LOCK_GUARD(&s->lock);
    for (count += s->prunes; s->writers && s->prunes < count;) {
        qemu_cond_wait(&s->changed, &s->lock);
    }
    return s->writers;
}

static bool write_round(Worker *w)
{
    Shared *s = w->shared;
    Draft *draft;
    bool go_on;

    if (!w->writer || !g_rand_int_range(w->rand, 0, 10)) {
        g_clear_pointer(&w->writer, cp_writer_free);
        w->writer = cp_writer_new(w->store);
    }
    draft = history_branch(w->store, w->writer, w->last);
    draft_scribble(draft, w->rand, 60);
    if (w->last && !g_rand_int_range(w->rand, 0, 8)) {
        draft_abort(draft);
        return true;
    }
    w->last = g_new(Version, 1);
    draft_commit(draft, w->last, &error_abort);

    QEMU_LOCK_GUARD(&s->lock);
    g_assert_null(history_find(s->history, w->last->id));
    g_ptr_array_add(s->history, w->last);
    go_on = w->rounds < ROUNDS || s->prunes < PRUNES;
    s->writers -= !go_on;
    qemu_cond_broadcast(&s->changed);
    return go_on;
}

/* Keeps only the newest. */
static bool prune_round(Worker *w)
{
    g_autoptr(GArray) list = cp_store_list(w->store, &error_abort);
    CpCollection collection = { .wait = true };
    Shared *s = w->shared;
    unsigned seen;

    for (unsigned i = 0; i + 1 < list->len; i++) {
        cp_store_drop(w->store, &g_array_index(list, CpListed, i).id, 1,
                      &error_abort);
    }
    cp_store_collect(w->store, &collection, &error_abort);

    QEMU_LOCK_GUARD(&s->lock);
    s->prunes++;
    qemu_cond_broadcast(&s->changed);
    for (seen = s->history->len; s->writers && s->history->len == seen;) {
        qemu_cond_wait(&s->changed, &s->lock);
    }
    return s->writers;
}

/* Reads the newest while prunes take it, and again after that. */
static bool pinned_round(Worker *w)
{
    g_autoptr(CpManifest) manifest = cp_store_find(w->store, NULL,
                                                   &error_abort);
    Version *version = version_of(w->shared, manifest->id);
    bool go_on = true;

    for (int i = 0; i < 3; i++) {
        go_on = await_prunes(w->shared, i > 0);
        version_matches(version, w->store, manifest, &error_abort);
    }
    return go_on;
}

static bool unpinned_round(Worker *w)
{
    g_autoptr(CpManifest) manifest = cp_store_find(w->store, NULL,
                                                   &error_abort);
    Version *version = version_of(w->shared, manifest->id);
    Error *err = NULL;

    g_clear_pointer(&manifest->pin, cp_pin_unref);
    for (int i = 0; i < 4; i++) {
        if (!version_matches(version, w->store, manifest, &err)) {
            g_assert_true(cp_store_was_pruned(w->store, version->id));
            assert_error(&err, "*has just been pruned");
            break;
        }
        await_prunes(w->shared, 1);
    }
    return await_prunes(w->shared, 0);
}

static bool verify_round(Worker *w)
{
    assert_verifies(w->store);
    return await_prunes(w->shared, 1);
}

static void *work(void *opaque)
{
    Worker *w = opaque;

    while (w->round(w)) {
        w->rounds++;
    }
    g_clear_pointer(&w->writer, cp_writer_free);
    return NULL;
}

static void start(Worker *w, Shared *s)
{
    w->shared = s;
    w->store = s->store ? cp_store_ref(s->store)
                        : cp_store_create(s->path, NULL, &error_abort);
    w->rand = g_rand_new_with_seed(g_test_rand_int());
    /* The readers count on there being a checkpoint. */
    if (w->round == write_round) {
        write_round(w);
    }
    qemu_thread_create(&w->thread, "worker", work, w, QEMU_THREAD_JOINABLE);
}

static void test_prune_beside_others(const void *share_store)
{
    g_autofree char *path = folder_for_store();
    g_autoptr(CpStore) store = cp_store_create(path, NULL, &error_abort);
    g_autoptr(History) history = history_new();
    Shared s = { path, share_store ? store : NULL, .history = history,
                 .writers = 2 };
    Worker workers[] = {
        { write_round }, { write_round }, { pinned_round }, { unpinned_round },
        { verify_round }, { prune_round },
    };

    qemu_mutex_init(&s.lock);
    qemu_cond_init(&s.changed);
    for (int i = 0; i < ARRAY_SIZE(workers); i++) {
        start(&workers[i], &s);
    }
    for (int i = 0; i < ARRAY_SIZE(workers); i++) {
        qemu_thread_join(&workers[i].thread);
        cp_store_unref(workers[i].store);
        g_rand_free(workers[i].rand);
    }
    for (unsigned i = 0; i < history->len; i++) {
        Version *version = history->pdata[i];

        if (cp_store_was_pruned(store, version->id)) {
            version->fate = FATE_GONE;
        }
    }
    g_test_message("%u checkpoints, %u prunes", history->len, s.prunes);
    g_assert_nonnull(history_newest(history));
    history_check(history, store);
}

static void register_tests(void)
{
    g_test_add_data_func("/threads/prune-is-safe-beside-other-processes", NULL,
                         test_prune_beside_others);
    g_test_add_data_func("/threads/prune-is-safe-in-a-shared-store",
                         GINT_TO_POINTER(true), test_prune_beside_others);
}
libqos_init(register_tests);
