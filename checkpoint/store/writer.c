/*
 * Transactions: one checkpoint each
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/cutils.h"
#include "internal.h"

struct CpWriter {
    CpStore *store;
    CpAppender *appender;
    GHashTable *maps; /* name -> CpMap, of this transaction */
    GHashTable *committed; /* those of the last, to save reading their nodes */
    Error *err;
    bool failed; /* atomic: @err is set */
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
    writer->maps = map_table_new();
    writer->committed = map_table_new();
    return writer;
}

void cp_writer_free(CpWriter *writer)
{
    cp_writer_abort(writer);
    g_hash_table_unref(writer->maps);
    g_hash_table_unref(writer->committed);
    cp_appender_free(writer->appender);
    cp_store_unref(writer->store);
    g_free(writer);
}

bool cp_writer_uses_io_uring(CpWriter *writer)
{
    return cp_appender_uses_io_uring(writer->appender);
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

CpMap *cp_writer_map(CpWriter *writer, const char *name, CpMapRoot from)
{
    CpMap *map = g_hash_table_lookup(writer->committed, name);
    void *key;

    if (map && cp_map_root(map).size == from.size &&
        cp_map_root(map).ref == from.ref) {
        g_hash_table_steal_extended(writer->committed, name, &key, NULL);
    } else {
        key = g_strdup(name);
        map = cp_map_open(writer->store, from);
    }
    assert(!g_hash_table_contains(writer->maps, name));
    g_hash_table_insert(writer->maps, key, map);
    return map;
}

void cp_writer_put(CpWriter *writer, CpMap *map, uint64_t block,
                   const void *data)
{
    CpRef ref = CP_REF_ZERO;

    note_result(writer,
                !writer->err &&
                (buffer_is_zero(data, CP_BLOCK_SIZE) ||
                 cp_appender_put(writer->appender, data, CP_BLOCK_SIZE, &ref,
                                 &writer->err)) &&
                cp_map_fill(map, block, 1, ref, &writer->err));
}

void cp_writer_put_zeros(CpWriter *writer, CpMap *map, uint64_t block,
                         uint64_t count)
{
    note_result(writer, !writer->err && cp_map_fill(map, block, count,
                                                    CP_REF_ZERO, &writer->err));
}

void cp_writer_put_blob(CpWriter *writer, const char *name, const void *data,
                        size_t size)
{
    CpMap *map = cp_writer_map(writer, name, (CpMapRoot) { .size = size });
    size_t whole = size / CP_BLOCK_SIZE;

    for (size_t i = 0; i < whole; i++) {
        cp_writer_put(writer, map, i, data + i * CP_BLOCK_SIZE);
    }
    if (size % CP_BLOCK_SIZE) {
        uint8_t last[CP_BLOCK_SIZE] = {};

        memcpy(last, data + whole * CP_BLOCK_SIZE, size % CP_BLOCK_SIZE);
        cp_writer_put(writer, map, whole, last);
    }
}

int64_t cp_writer_new_id(CpWriter *writer)
{
    int64_t id = writer->err ? CP_NO_ID
                             : cp_catalog_reserve(writer->store, &writer->err);

    note_result(writer, id != CP_NO_ID);
    return id;
}

static bool flush_maps(CpWriter *writer, CpManifest *manifest, Error **errp)
{
    GHashTableIter iter;
    void *name, *map;

    g_hash_table_iter_init(&iter, writer->maps);
    while (g_hash_table_iter_next(&iter, &name, &map)) {
        CpMapRoot root;

        if (!cp_map_flush(map, writer->appender, errp)) {
            return false;
        }
        root = cp_map_root(map);
        g_hash_table_insert(manifest->maps, g_strdup(name),
                            g_memdup2(&root, sizeof(root)));
    }
    return true;
}

/* All that a checkpoint refers to is durable before the catalog names it. */
static bool commit(CpWriter *writer, CpManifest *manifest, int64_t since,
                   Error **errp)
{
    g_autoptr(GByteArray) record = NULL;
    int64_t bytes;
    CpRef ref;

    if (!cp_writer_check(writer, errp) || !flush_maps(writer, manifest, errp)) {
        return false;
    }
    record = cp_manifest_encode(manifest, errp);
    if (!record || !cp_appender_put(writer->appender, record->data, record->len,
                                    &ref, errp)) {
        return false;
    }
    bytes = cp_appender_sync(writer->appender, errp);
    if (bytes < 0) {
        return false;
    }
    manifest->stored_bytes = bytes + sizeof(CpSlot);
    manifest->write_us = g_get_monotonic_time() - since;
    return cp_catalog_commit(writer->store, manifest, ref, errp);
}

bool cp_writer_commit(CpWriter *writer, CpManifest *manifest, int64_t since,
                      Error **errp)
{
    if (!commit(writer, manifest, since, errp)) {
        cp_writer_abort(writer);
        return false;
    }
    g_hash_table_unref(writer->committed);
    writer->committed = writer->maps;
    writer->maps = map_table_new();
    return true;
}

void cp_writer_abort(CpWriter *writer)
{
    cp_appender_rollback(writer->appender);
    g_hash_table_remove_all(writer->maps);
    g_clear_pointer(&writer->err, error_free);
    qatomic_set(&writer->failed, false);
}
