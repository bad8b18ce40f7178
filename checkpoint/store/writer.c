/*
 * Transactions: one checkpoint each
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/cutils.h"
#include "internal.h"

/* The time to store a block with LZ4, with a margin for a slow host. */
#define HURRIED_BLOCK_US 8
/* Indexing so many old chunks takes a fraction of the time for one block. */
#define INDEXED_PER_BLOCK 16

struct CpWriter {
    CpStore *store;
    CpAppender *appender;
    CpPacker *packer;
    CpCommitter *committer;
    int64_t deadline; /* atomic */
    bool member;
    bool follower;

    /* Finding the chunks of earlier writers */
    uint64_t indexed_at_first;
    GHashTable *parents; /* name -> CpMap, until the first commit */

    /* This transaction */
    CpFile *lock; /* once it has begun */
    GHashTable *maps; /* name -> CpMap */
    uint64_t expected;
    uint64_t stored_bytes;
    Error *err;
    bool failed; /* atomic: @err is set */

    /* The last commit's maps, to save reading their nodes */
    GHashTable *committed;
    CpManifest *last; /* for its pin */
    bool last_sealed; /* so it may yet fail */
};

static GHashTable *map_table_new(void)
{
    return g_hash_table_new_full(g_str_hash, g_str_equal, g_free,
                                 (GDestroyNotify)cp_map_free);
}

CpWriter *cp_writer_new(CpStore *store)
{
    CpWriter *writer = g_new0(CpWriter, 1);

    writer->store = cp_store_ref(store);
    writer->appender = cp_appender_new(store);
    writer->packer = cp_packer_new(store, writer->appender);
    writer->committer = cp_committer_new(store);
    writer->deadline = CP_NO_DEADLINE;
    writer->indexed_at_first = INT64_MAX;
    writer->parents = map_table_new();
    writer->maps = map_table_new();
    writer->committed = map_table_new();
    return writer;
}

void cp_writer_free(CpWriter *writer)
{
    cp_writer_abort(writer);
    g_hash_table_unref(writer->parents);
    g_hash_table_unref(writer->maps);
    g_hash_table_unref(writer->committed);
    cp_manifest_unref(writer->last);
    cp_committer_free(writer->committer);
    cp_packer_free(writer->packer);
    cp_appender_free(writer->appender);
    cp_store_unref(writer->store);
    g_free(writer);
}

bool cp_writer_uses_io_uring(CpWriter *writer)
{
    return cp_appender_uses_io_uring(writer->appender);
}

void cp_writer_compare_bytes(CpWriter *writer)
{
    writer->packer->compare_bytes = true;
}

void cp_writer_index_gradually(CpWriter *writer, uint64_t at_first)
{
    writer->indexed_at_first = at_first;
}

void cp_writer_set_parent(CpWriter *writer, GHashTable *maps)
{
    GHashTableIter iter;
    CpMapEntry *entry;
    void *name;

    g_hash_table_iter_init(&iter, maps);
    while (g_hash_table_iter_next(&iter, &name, (void **)&entry)) {
        g_hash_table_insert(writer->parents, g_strdup(name),
                            cp_map_open(writer->store, entry->root));
    }
}

/* Returns whether all chunks of earlier writers are indexed. */
static bool index_more(CpWriter *writer)
{
    return cp_foreign_extend(writer->packer->foreign, writer->indexed_at_first +
                             writer->packer->blocks * INDEXED_PER_BLOCK);
}

void cp_writer_set_threads(CpWriter *writer, int threads)
{
    cp_crew_grow(writer->packer->crew, threads);
    qatomic_set(&writer->packer->threads, threads);
}

void cp_writer_set_deadline(CpWriter *writer, int64_t deadline)
{
    qatomic_set(&writer->deadline, deadline);
}

void cp_writer_set_periodic(CpWriter *writer, bool periodic)
{
    qatomic_set(&writer->packer->periodic, periodic);
}

void cp_writer_expect(CpWriter *writer, uint64_t blocks)
{
    writer->expected = blocks;
}

static bool must_hurry(CpWriter *writer)
{
    int64_t us = writer->expected * HURRIED_BLOCK_US /
                 qatomic_read(&writer->packer->threads);

    return g_get_monotonic_time() + us >= qatomic_read(&writer->deadline);
}

bool cp_writer_failed(CpWriter *writer)
{
    return qatomic_read(&writer->failed);
}

static void note_result(CpWriter *writer, bool ok)
{
    if (!ok) {
        qatomic_set(&writer->failed, true);
    }
}

bool cp_writer_check(CpWriter *writer, Error **errp)
{
    if (writer->err) {
        error_propagate(errp, error_copy(writer->err));
    }
    return !writer->err;
}

static CpFile *lock_transaction(CpWriter *writer, Error **errp)
{
    CpFile *lock = NULL;

    if (writer->member) {
        return cp_lock(writer->store, F_RDLCK, CP_LOCK_TRANSACTION, true, errp);
    }
    /* A prune waits for sealed transactions, so we must not wait for it yet. */
    if (!cp_committer_idle(writer->committer)) {
        lock = cp_try_lock_transaction(writer->store);
        if (!lock && !cp_committer_finish(writer->committer, errp)) {
            return NULL;
        }
    }
    return lock ?: cp_lock_transactions(writer->store, F_RDLCK, errp);
}

bool cp_writer_begin(CpWriter *writer)
{
    if (!writer->lock && !writer->err) {
        note_result(writer, cp_store_check_present(writer->store, NULL,
                                                   &writer->err));
    }
    if (!writer->lock && !writer->err) {
        writer->lock = lock_transaction(writer, &writer->err);
        note_result(writer, writer->lock &&
                            cp_packer_begin(writer->packer, &writer->err));
        if (!writer->err) {
            index_more(writer);
        }
    }
    return !writer->err;
}

/* The last transaction's map @name, if it has one of @size bytes. */
static const CpMapRoot *committed_root(CpWriter *writer, const char *name,
                                       uint64_t size)
{
    CpMap *map = g_hash_table_lookup(writer->committed, name);

    return map && map->entry.root.size == size ? &map->entry.root : NULL;
}

CpMap *cp_writer_map(CpWriter *writer, const char *name, CpMapRoot from)
{
    const CpMapRoot *root = committed_root(writer, name, from.size);
    CpMap *map;
    void *key;

    if (from.size > CP_MAP_SIZE_MAX) {
        error_setg(writer->err ? NULL : &writer->err, "Part '%s' is too large: "
                   "%" PRIu64 " bytes, and the limit is 256 TiB", name,
                   from.size);
        note_result(writer, false);
        from = (CpMapRoot) {};
    }
    if (root && root->ref == from.ref) {
        g_hash_table_steal_extended(writer->committed, name, &key,
                                    (void **)&map);
        map->entry.counts = (CpCounts) {};
    } else {
        key = g_strdup(name);
        map = cp_map_open(writer->store, from);
    }
    map->parent = g_hash_table_lookup(writer->parents, name);
    assert(!g_hash_table_contains(writer->maps, name));
    g_hash_table_insert(writer->maps, key, map);
    return map;
}

void cp_writer_fill(CpWriter *writer, CpMap *map, uint64_t block,
                    uint64_t count, CpRef ref)
{
    assert(!cp_ref_is_chunk(ref));
    map->entry.counts.zeros += ref == CP_REF_ZERO ? count : 0;
    note_result(writer, cp_writer_begin(writer) &&
                        cp_map_fill(map, block, count, ref, &writer->err));
}

static CpRef likely_ref(CpMap *map, uint64_t block, CpRef earlier)
{
    CpMap *parent = map->parent;
    uint64_t run;
    CpRef ref;

    if (cp_ref_is_chunk(earlier) || !parent ||
        block * CP_BLOCK_SIZE >= parent->entry.root.size) {
        return earlier;
    }
    if (!cp_map_lookup(parent, block, &ref, &run, NULL)) {
        /* It has probably been pruned. */
        map->parent = NULL;
        return earlier;
    }
    return ref;
}

/* Puts the first of the *@count, and sets that to how many. */
static bool put_some(CpWriter *writer, CpMap *map, CpPut *puts, size_t *count,
                     Error **errp)
{
    CpPacked *batch = cp_packer_batch(writer->packer, count);
    bool all_indexed = index_more(writer);
    uint64_t run;

    for (size_t i = 0; i < *count; i++) {
        batch[i].data = puts[i].data;
        if (!cp_map_lookup(map, puts[i].block, &batch[i].earlier, &run, errp)) {
            return false;
        }
        batch[i].likely = all_indexed
                          ? CP_REF_ZERO
                          : likely_ref(map, puts[i].block, batch[i].earlier);
    }
    writer->expected -= MIN(writer->expected, *count);
    if (!cp_packer_put_batch(writer->packer, *count, must_hurry(writer),
                             &map->entry.counts, errp)) {
        return false;
    }
    for (size_t i = 0; i < *count; i++) {
        puts[i].changed = batch[i].ref != batch[i].earlier;
        if (puts[i].changed &&
            !cp_map_fill(map, puts[i].block, 1, batch[i].ref, errp)) {
            return false;
        }
    }
    return true;
}

void cp_writer_put_many(CpWriter *writer, CpMap *map, CpPut *puts, size_t count)
{
    for (size_t done = 0, n; done < count && cp_writer_begin(writer);
         done += n) {
        n = count - done;
        note_result(writer, put_some(writer, map, puts + done, &n,
                                     &writer->err));
    }
}

bool cp_writer_put(CpWriter *writer, CpMap *map, uint64_t block,
                   const void *data)
{
    CpPut put = { block, data };

    cp_writer_put_many(writer, map, &put, 1);
    return put.changed;
}

bool cp_writer_put_again(CpWriter *writer, CpMap *map, uint64_t block,
                         CpRef ref)
{
    if (!cp_writer_begin(writer) || !cp_live_has(&writer->packer->live, ref)) {
        return false;
    }
    note_result(writer, cp_map_fill(map, block, 1, ref, &writer->err));
    return true;
}

void cp_writer_put_blob(CpWriter *writer, const char *name, const void *data,
                        size_t size)
{
    /* Every block is put, so the last version serves only for deltas. */
    const CpMapRoot *last = committed_root(writer, name, size);
    CpMap *map = cp_writer_map(writer, name,
                               last ? *last : (CpMapRoot) { .size = size });
    size_t whole = size / CP_BLOCK_SIZE;

    for (size_t i = 0; i < whole; i++) {
        cp_writer_put(writer, map, i, data + i * CP_BLOCK_SIZE);
    }
    if (size % CP_BLOCK_SIZE) {
        uint8_t tail[CP_BLOCK_SIZE] = {};

        memcpy(tail, data + whole * CP_BLOCK_SIZE, size % CP_BLOCK_SIZE);
        cp_writer_put(writer, map, whole, tail);
    }
}

int64_t cp_writer_new_id(CpWriter *writer)
{
    int64_t id = CP_NO_ID;

    if (cp_writer_begin(writer)) {
        id = cp_catalog_take_id(writer->store, writer->packer->least_id,
                                &writer->err);
    }
    note_result(writer, id != CP_NO_ID);
    return id;
}

static bool flush_maps(CpWriter *writer, CpManifest *manifest, Error **errp)
{
    GHashTableIter iter;
    CpMap *map;
    void *name;

    cp_writer_begin(writer);
    if (!cp_writer_check(writer, errp)) {
        return false;
    }
    g_hash_table_iter_init(&iter, writer->maps);
    while (g_hash_table_iter_next(&iter, &name, (void **)&map)) {
        const CpMapEntry *copied = g_hash_table_lookup(manifest->maps, name);

        if (!cp_map_flush(map, writer->packer, errp)) {
            return false;
        }
        map->entry.counts = copied ? copied->counts : map->entry.counts;
        g_hash_table_insert(manifest->maps, g_strdup(name),
                            g_memdup2(&map->entry, sizeof(map->entry)));
    }
    assert(g_hash_table_size(manifest->maps) ==
           g_hash_table_size(writer->maps));
    return true;
}

/* Returns 0 on an error. */
static CpRef put_manifest(CpWriter *writer, const CpManifest *manifest,
                          Error **errp)
{
    g_autoptr(GByteArray) record = cp_manifest_encode(manifest, errp);
    CpRef ref;

    return record &&
           cp_packer_put(writer->packer,
                         &(CpPiece) { record->data, record->len, &ref }, 1,
                         CP_ENCODING_ZSTD, errp) ? ref : 0;
}

/* Write out all that @manifest needs, and fill in @commit but for its lock. */
static bool plan_commit(CpWriter *writer, CpManifest *manifest,
                        uint64_t more_bytes, int64_t since, CpCommit *commit,
                        Error **errp)
{
    *commit = (CpCommit) {
        .manifest = manifest,
        .ref = put_manifest(writer, manifest, errp),
        .copy = manifest->uid,
        .followed = writer->follower,
        .since = since,
    };
    if (commit->ref) {
        commit->chunks = cp_appender_hand_over(writer->appender,
                                               &writer->stored_bytes, errp);
    }
    if (commit->chunks) {
        manifest->stored_bytes = writer->stored_bytes + more_bytes +
                                 sizeof(CpSlot);
        manifest->uid = manifest->uid ?: cp_random() | 1;
    }
    return commit->chunks;
}

static bool run_commit(CpWriter *writer, const CpCommit *commit, Error **errp)
{
    cp_commit_unref(cp_committer_add(writer->committer, commit));
    return cp_committer_finish(writer->committer, errp);
}

static bool commit(CpWriter *writer, CpManifest *manifest, uint64_t more_bytes,
                   int64_t since, Error **errp)
{
    CpCommit plan;

    return plan_commit(writer, manifest, more_bytes, since, &plan, errp) &&
           run_commit(writer, &plan, errp);
}

/* Sync the chunks so far, and offer them to other writers. */
static bool share(CpWriter *writer, Error **errp)
{
    CpCommit plan = {
        .chunks = cp_appender_hand_over(writer->appender, &writer->stored_bytes,
                                        errp),
    };

    return plan.chunks && run_commit(writer, &plan, errp);
}

static void end_transaction(CpWriter *writer)
{
    /* Files that a prune replaces keep their space while they are open. */
    cp_segments_close(writer->store);
    g_clear_pointer(&writer->lock, cp_file_close);
    g_hash_table_remove_all(writer->maps);
    writer->expected = writer->stored_bytes = 0;
    g_clear_pointer(&writer->err, error_free);
    qatomic_set(&writer->failed, false);
}

static void end_committed(CpWriter *writer, CpManifest *manifest, bool sealed)
{
    GHashTable *outdated = writer->committed;

    cp_manifest_unref(writer->last);
    writer->last = cp_manifest_ref(manifest);
    writer->last_sealed = sealed;
    writer->committed = writer->maps;
    writer->maps = outdated;
    g_hash_table_remove_all(writer->parents);
    end_transaction(writer);
}

bool cp_writer_commit(CpWriter *writer, CpManifest *manifest, int64_t since,
                      Error **errp)
{
    if (!flush_maps(writer, manifest, errp) ||
        !commit(writer, manifest, 0, since, errp)) {
        cp_writer_abort(writer);
        return false;
    }
    end_committed(writer, manifest, false);
    return true;
}

CpCommit *cp_writer_seal(CpWriter *writer, CpManifest *manifest, int64_t since,
                         Error **errp)
{
    CpCommit plan;

    if (!flush_maps(writer, manifest, errp) ||
        !plan_commit(writer, manifest, 0, since, &plan, errp)) {
        cp_writer_abort(writer);
        return NULL;
    }
    plan.lock = g_steal_pointer(&writer->lock);
    end_committed(writer, manifest, true);
    return cp_committer_add(writer->committer, &plan);
}

void cp_writer_sync(CpWriter *writer)
{
    cp_committer_step(writer->committer);
}

void cp_writer_abort(CpWriter *writer)
{
    if (!cp_committer_finish(writer->committer, NULL)) {
        cp_committer_take_back(writer->committer, writer->appender);
        if (writer->last_sealed) {
            g_hash_table_remove_all(writer->committed);
        }
    }
    cp_packer_rollback(writer->packer);
    cp_committer_reset(writer->committer);
    end_transaction(writer);
}

void cp_writer_start_over(CpWriter *writer)
{
    g_hash_table_remove_all(writer->maps);
}

void cp_writer_be_follower(CpWriter *writer)
{
    writer->follower = true;
}

CpPacker *cp_writer_packer(CpWriter *writer, Error **errp)
{
    cp_writer_begin(writer);
    return cp_writer_check(writer, errp) ? writer->packer : NULL;
}

bool cp_writer_suspend(CpWriter *writer, Error **errp)
{
    uint64_t stored_bytes;

    cp_writer_share(writer);
    if (!cp_writer_check(writer, errp)) {
        cp_writer_abort(writer);
        return false;
    }
    /* They count towards the checkpoint that comes to use them. */
    stored_bytes = writer->stored_bytes;
    end_transaction(writer);
    writer->stored_bytes = stored_bytes;
    return true;
}

void cp_writer_be_member(CpWriter *writer)
{
    writer->member = true;
}

void cp_writer_share(CpWriter *writer)
{
    note_result(writer, cp_writer_begin(writer) && share(writer, &writer->err));
}

void cp_writer_catch_up(CpWriter *writer)
{
    if (cp_writer_begin(writer)) {
        cp_packer_catch_up(writer->packer);
    }
}

CpRef cp_writer_prepare(CpWriter *writer, CpManifest *prepared, Error **errp)
{
    CpRef ref;

    prepared->id = CP_PREPARED_ID;
    ref = flush_maps(writer, prepared, errp)
          ? put_manifest(writer, prepared, errp) : 0;
    if (!ref || !share(writer, errp)) {
        return 0;
    }
    prepared->stored_bytes = writer->stored_bytes;
    writer->stored_bytes = 0;
    return ref;
}

bool cp_writer_commit_prepared(CpWriter *writer, CpManifest *group,
                               const char *name, GBytes *blob, int64_t since,
                               Error **errp)
{
    g_autoptr(GArray) segments = cp_segments_list(writer->store, errp);
    CpMap *map;
    bool ok;

    if (!segments) {
        return false;
    }
    /* No chunk may be in a later segment than its checkpoint's manifest. */
    if (segments->len) {
        cp_appender_overtake(writer->appender,
                             g_array_index(segments, uint32_t,
                                           segments->len - 1));
    }
    cp_writer_put_blob(writer, name, g_bytes_get_data(blob, NULL),
                       g_bytes_get_size(blob));
    group->id = cp_writer_new_id(writer);
    map = g_hash_table_lookup(writer->maps, name);
    ok = cp_writer_check(writer, errp) &&
         cp_map_flush(map, writer->packer, errp);
    g_hash_table_insert(group->maps, g_strdup(name),
                        g_memdup2(&map->entry, sizeof(map->entry)));
    return ok && commit(writer, group, group->stored_bytes, since, errp);
}

static gboolean is_missing(void *name, void *entry, void *committed)
{
    const CpMapRoot *root = cp_manifest_map(committed, name, NULL);

    return !root || root->ref != ((CpMapEntry *)entry)->root.ref;
}

bool cp_writer_join(CpWriter *writer, CpManifest *prepared,
                    const CpManifest *committed, Error **errp)
{
    if (!committed->pin ||
        g_hash_table_find(prepared->maps, is_missing, (void *)committed)) {
        error_setg(errp, "Checkpoint %" PRId64 " does not have the part that "
                   "was prepared", committed->id);
        return false;
    }
    prepared->id = committed->id;
    prepared->uid = committed->uid;
    prepared->parent = committed->parent;
    prepared->label = g_strdup(committed->label);
    prepared->write_us = committed->write_us;
    prepared->pin = cp_pin_ref(committed->pin);
    end_committed(writer, prepared, false);
    return true;
}
