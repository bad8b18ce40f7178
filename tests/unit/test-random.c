/*
 * Random work on a store, compared with the model after every few steps
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/module.h"
#include "disk.h"
#include "model.h"

#define STEPS 700
#define WRITERS 3
#define PINS 3
#define KEPT_MAX 10

static const char *const labels[] = { "boot", "warm", "d\xc3\xa9j\xc3\xa0 vu" };

/* Each writer has a store of its own, as if it were a process. */
typedef struct Process {
    CpStore *store;
    CpWriter *writer;
    Draft *draft;
    Version *last;
} Process;

typedef struct World {
    GRand *rand;
    Disk *disk;
    History *history;
    CpStore *reader;
    Process processes[WRITERS];
    CpManifest *pins[PINS];

    Disk *other_disk;
    History *other_history;
} World;

static int below(World *w, int limit)
{
    return g_rand_int_range(w->rand, 0, limit);
}

/* Returns how many are kept, and their ascending @ids. */
static size_t kept_ids(History *history, int64_t *ids)
{
    Version *newest = history_newest(history);
    size_t count = 0;

    for (int64_t id = 0; newest && id <= newest->id; id++) {
        Version *version = history_find(history, id);

        if (version && version->fate == FATE_KEPT) {
            ids[count++] = id;
        }
    }
    return count;
}

static Version *any_kept(World *w, History *history)
{
    int64_t ids[STEPS];
    size_t count = kept_ids(history, ids);

    return count ? history_find(history, ids[below(w, count)]) : NULL;
}

static void stop_process(Process *p)
{
    g_clear_pointer(&p->draft, draft_abort);
    g_clear_pointer(&p->writer, cp_writer_free);
    g_clear_pointer(&p->store, cp_store_unref);
    p->last = NULL;
}

static void begin(World *w, Process *p)
{
    CpManifest **pin = &w->pins[below(w, PINS)];

    if (!p->store) {
        p->store = disk_create_store(w->disk, &error_abort);
        p->writer = cp_writer_new(p->store);
        if (!below(w, 3)) {
            cp_writer_compare_bytes(p->writer);
        }
        if (below(w, 2)) {
            cp_writer_index_gradually(p->writer, 0);
        }
        if (*pin) {
            cp_writer_set_parent(p->writer, (*pin)->maps);
        }
    }
    if (*pin && !below(w, 3)) {
        /* It may have been pruned since it was pinned. */
        p->draft = draft_new(p->writer, history_find(w->history, (*pin)->id),
                             *pin);
        *pin = NULL;
    } else {
        p->draft = history_branch(p->store, p->writer,
                                  below(w, 3) ? p->last
                                              : any_kept(w, w->history));
    }
    if (!below(w, 4)) {
        p->draft->version.label = labels[below(w, ARRAY_SIZE(labels))];
    }
}

static void step_write(World *w)
{
    Process *p = &w->processes[below(w, WRITERS)];

    if (!p->draft) {
        begin(w, p);
    }
    if (p->draft->version.id == CP_NO_ID && !below(w, 3)) {
        p->draft->version.id = cp_writer_new_id(p->writer);
    }
    cp_writer_set_deadline(p->writer, below(w, 3) ? CP_NO_DEADLINE : 0);
    draft_scribble(p->draft, w->rand, below(w, 60));
    if (below(w, 2)) {
        p->last = history_commit(w->history, g_steal_pointer(&p->draft),
                                 &error_abort);
    } else if (!below(w, 5)) {
        g_clear_pointer(&p->draft, draft_abort);
    }
}

static void step_restart(World *w)
{
    stop_process(&w->processes[below(w, WRITERS)]);
}

static void step_pin(World *w)
{
    CpManifest **pin = &w->pins[below(w, PINS)];
    Version *version = any_kept(w, w->history);

    cp_manifest_unref(*pin);
    *pin = version ? cp_store_get(w->reader, version->id, &error_abort) : NULL;
}

static void drop_some(World *w, History *history, CpStore *store)
{
    int64_t ids[STEPS];
    size_t count = kept_ids(history, ids);

    for (size_t keep = below(w, 2 * KEPT_MAX); count > MIN(keep, KEPT_MAX);
         count--) {
        int64_t id = any_kept(w, history)->id;
        Error *err = NULL;

        history_drop(history, store, &id, 1, &error_abort);
        g_assert_null(cp_store_get(store, id, &err));
        assert_error(&err, "*it was pruned");
    }
}

static void step_drop(World *w)
{
    drop_some(w, w->history, w->reader);
}

static void step_collect(World *w)
{
    g_autoptr(CpStore) store = disk_open_store(w->disk, &error_abort);
    CpCollection collection = { .slack_percent = 30 * below(w, 3) };

    for (Process *p = w->processes; p < w->processes + WRITERS; p++) {
        if (p->draft) {
            p->last = history_commit(w->history, g_steal_pointer(&p->draft),
                                     &error_abort);
        }
    }
    if (!below(w, 3)) {
        w->disk->capacity = disk_pages_used(w->disk);
    }
    history_collect(w->history, store, &collection, &error_abort);
    disk_revive(w->disk);
}

static void step_copy(World *w)
{
    g_autoptr(CpStore) dest = disk_create_store(w->other_disk, &error_abort);
    CpCopy copy = { w->reader, dest };
    int64_t ids[STEPS];
    size_t kept = kept_ids(w->history, ids), count = 0;

    for (size_t i = 0; i < kept; i++) {
        ids[count] = ids[i];
        count += !below(w, 3);
    }
    history_copy(w->history, w->other_history, &copy, ids, count, &error_abort);
    g_assert_cmpuint(copy.copied + copy.skipped, ==, count);
    history_check(w->other_history, dest);
    drop_some(w, w->other_history, dest);
    if (below(w, 2)) {
        history_prune(w->other_history, dest, NULL, 0, &error_abort);
    }
}

typedef struct Patch {
    const uint32_t *wanted;
    uint32_t seeds[BLOCKS_MAX];
    uint64_t next;
} Patch;

static bool apply_change(void *opaque, uint64_t block, uint64_t count,
                         CpRef ref, const void *data, Error **errp)
{
    Patch *patch = opaque;

    g_assert_cmpuint(block, >=, patch->next);
    patch->next = block + count;
    if (data) {
        assert_block(patch->wanted[block], data);
    }
    while (block < patch->next) {
        patch->seeds[block] = data ? patch->wanted[block] : ref;
        block++;
    }
    return true;
}

static void step_diff(World *w)
{
    Version *a = any_kept(w, w->history), *b = any_kept(w, w->history);
    g_autoptr(CpManifest) from = NULL;
    g_autoptr(CpManifest) to = NULL;

    if (!a) {
        return;
    }
    from = cp_store_get(w->reader, a->id, &error_abort);
    to = cp_store_get(w->reader, b->id, &error_abort);
    for (int i = 0; i < MAPS; i++) {
        Patch patch = { b->seeds[i] };

        memcpy(patch.seeds, a->seeds[i], sizeof(patch.seeds));
        cp_map_read_changes(w->reader,
                            *cp_manifest_map(from, map_names[i], NULL),
                            *cp_manifest_map(to, map_names[i], NULL),
                            apply_change, &patch, &error_abort);
        g_assert_cmpmem(patch.seeds, sizeof(patch.seeds), b->seeds[i],
                        sizeof(patch.seeds));
    }
}

/* The newest that was given @label, be it dropped or not. */
static Version *holder_of(History *history, const char *label)
{
    Version *holder = NULL;

    for (unsigned i = 0; i < history->len; i++) {
        Version *version = history->pdata[i];

        if (version->label == label && (!holder || version->id > holder->id)) {
            holder = version;
        }
    }
    return holder;
}

static void check_find(World *w, const char *label, const Version *expected)
{
    g_autoptr(CpManifest) found = cp_store_find(w->reader, label, NULL);

    g_assert_cmpint(found ? found->id : CP_NO_ID, ==,
                    expected && expected->fate == FATE_KEPT ? expected->id
                                                            : CP_NO_ID);
}

static void check_listing(World *w)
{
    g_autoptr(GArray) list = cp_store_list(w->reader, &error_abort);

    for (unsigned i = 0; i < list->len; i++) {
        const CpListed *listed = &g_array_index(list, CpListed, i);
        Version *version = history_find(w->history, listed->id);
        Version *up = version;

        do {
            up = history_find(w->history, up->parent);
        } while (up && up->fate != FATE_KEPT);
        g_assert_cmpint(listed->ancestor, ==, up ? up->id : CP_NO_ID);
        g_assert_cmpint(listed->labelled, ==, version->label &&
                        holder_of(w->history, version->label) == version);
    }
}

static void step_check(World *w)
{
    history_check(w->history, w->reader);
    check_listing(w);
    check_find(w, NULL, history_newest(w->history));
    for (int i = 0; i < ARRAY_SIZE(labels); i++) {
        check_find(w, labels[i], holder_of(w->history, labels[i]));
    }
    for (int i = 0; i < PINS; i++) {
        if (w->pins[i]) {
            version_matches(history_find(w->history, w->pins[i]->id), w->reader,
                            w->pins[i], &error_abort);
        }
    }
}

static void stop_all(World *w)
{
    for (int i = 0; i < WRITERS; i++) {
        stop_process(&w->processes[i]);
    }
    for (int i = 0; i < PINS; i++) {
        g_clear_pointer(&w->pins[i], cp_manifest_unref);
    }
    g_clear_pointer(&w->reader, cp_store_unref);
}

static void step_cut_power(World *w)
{
    w->disk->dead = true;
    stop_all(w);
    disk_revive(w->disk);
    disk_cut_power(w->disk);
    w->reader = disk_open_store(w->disk, &error_abort);
    history_settle(w->history, w->reader);
}

static void follow_model(GBytes *secret, GBytes *other_secret)
{
    static const struct {
        void (*run)(World *w);
        int percent;
    } steps[] = {
        { step_write, 55 }, { step_restart, 3 }, { step_pin, 6 },
        { step_drop, 10 }, { step_collect, 8 }, { step_copy, 3 },
        { step_diff, 6 }, { step_check, 8 }, { step_cut_power, 1 },
    };
    g_autoptr(GRand) rand = g_rand_new_with_seed(g_test_rand_int());
    g_autoptr(Disk) disk = disk_new(g_test_rand_int());
    g_autoptr(Disk) other_disk = disk_new(g_test_rand_int());
    g_autoptr(History) history = history_new();
    g_autoptr(History) other_history = history_new();
    World w = {
        rand, disk, history,
        .other_disk = other_disk, .other_history = other_history,
    };

    disk->secret = secret;
    other_disk->secret = other_secret;
    w.reader = disk_create_store(disk, &error_abort);
    for (int n = 0; n < STEPS; n++) {
        int i = 0;

        for (int dice = below(&w, 100); dice >= steps[i].percent; i++) {
            dice -= steps[i].percent;
        }
        steps[i].run(&w);
    }
    step_check(&w);
    g_assert_cmpuint(history->len, >, STEPS / 10);
    stop_all(&w);
}

static void test_store_follows_model(void)
{
    follow_model(NULL, NULL);
}

static void test_encrypted_store_follows_model(void)
{
    follow_model(disk_passphrase(), disk_passphrase());
}

static void register_tests(void)
{
    g_test_add_func("/random/store-follows-model", test_store_follows_model);
    g_test_add_func("/random/encrypted-store-follows-model",
                    test_encrypted_store_follows_model);
}
libqos_init(register_tests);
