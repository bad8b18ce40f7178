/*
 * Storing bytes once, in as little room as there is time for
 *
 * A packer reuses the chunks that were durable when it started, and its own.
 * Before it first reuses a chunk that it did not write, it reads it back, so
 * that damage to old checkpoints does not spread to new ones.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/bswap.h"
#include "internal.h"

/* A delta this small is taken without trying the block alone. */
#define SMALL_DELTA 256
/* Others must save a quarter: a whole block is a better source next time. */
#define DELTA_PERCENT 75

CpPacker *cp_packer_new(CpStore *store, CpAppender *app)
{
    CpPacker *packer = g_new0(CpPacker, 1);

    packer->store = store;
    packer->app = app;
    packer->encoder = cp_encoder_new();
    return packer;
}

void cp_packer_free(CpPacker *packer)
{
    g_clear_pointer(&packer->index, cp_index_free);
    cp_chunk_set_free(packer->live.chunks);
    cp_encoder_free(packer->encoder);
    cp_foreign_free(packer->foreign);
    g_free(packer);
}

bool cp_packer_begin(CpPacker *packer, Error **errp)
{
    int changed = cp_live_update(packer->store, &packer->live, errp);
    g_autoptr(GArray) segments = NULL;
    uint32_t highest;

    packer->outdated |= changed > 0;
    if (changed < 0 || !packer->outdated) {
        return changed == 0;
    }
    segments = cp_segments_list(packer->store, errp);
    if (!segments) {
        return false;
    }
    highest = segments->len
              ? g_array_index(segments, uint32_t, segments->len - 1) : 0;
    if (packer->live.damaged) {
        packer->live.limit = highest + 1ULL;
    }
    /* The collection may be rewriting any segment that it saw, ours too. */
    cp_appender_restart(packer->app,
                        MAX(highest + 1ULL, packer->live.limit) - 1);
    if (!packer->index) {
        packer->index = cp_index_new(&packer->live);
        packer->foreign = cp_foreign_new(packer->store, &packer->live, segments,
                                         &packer->least_id);
    }
    packer->outdated = false;
    return true;
}

void cp_packer_catch_up(CpPacker *packer)
{
    cp_foreign_catch_up(packer->foreign, packer->index, &packer->least_id);
}

/* Sets *@ref to a chunk that holds @data, or to 0. */
static bool find(CpPacker *packer, CpHash hash, const void *data, size_t size,
                 CpRef *ref, Error **errp)
{
    CpIndexEntry *known = cp_index_lookup(packer->index, hash) ?:
        cp_foreign_adopt(packer->foreign, packer->index, hash);

    if (known && (!known->trusted || packer->compare_bytes)) {
        if (!cp_appender_flush_ref(packer->app, known->ref, errp)) {
            return false;
        }
        known->trusted = cp_chunk_read(packer->store, known->ref,
                                       packer->scratch, size, NULL) == size &&
                         !memcmp(packer->scratch, data, size);
    }
    *ref = known && known->trusted ? known->ref : 0;
    return true;
}

static bool add(CpPacker *packer, CpHash hash, CpEncoded chunk, CpRef *ref,
                Error **errp)
{
    chunk.entry.hash = hash;
    if (!cp_appender_add(packer->app, &chunk, ref, errp)) {
        return false;
    }
    cp_index_insert(packer->index, (CpIndexEntry) { hash, *ref, true });
    return true;
}

bool cp_packer_put(CpPacker *packer, const void *data, size_t size,
                   int encoding, CpRef *ref, Error **errp)
{
    CpHash hash = cp_store_hash(packer->store, data, size);

    return find(packer, hash, data, size, ref, errp) &&
           (*ref || add(packer, hash, cp_encode(packer->encoder, encoding, data,
                                                size, NULL), ref, errp));
}

/*
 * Choose a delta's source: @earlier or, if that is too deep, its own source.
 * Read it into the scratch buffer, set *@ref, and return its depth, or -1.
 */
static int read_source(CpPacker *packer, CpRef earlier, CpRef *ref)
{
    CpChunkEntry entry;

    if (!cp_ref_is_chunk(earlier) ||
        !cp_chunk_entry(packer->store, earlier, &entry, NULL)) {
        return -1;
    }
    *ref = earlier;
    if (entry.depth == CP_DEPTH_MAX) {
        *ref = le64_to_cpu(entry.source);
        if (!cp_chunk_entry(packer->store, *ref, &entry, NULL) ||
            entry.depth == CP_DEPTH_MAX) {
            return -1;
        }
    }
    return cp_store_read_blocks(packer->store, ref, 1, packer->scratch, NULL)
           ? entry.depth : -1;
}

static CpEncoded encode_tightly(CpPacker *packer, const void *data,
                                CpRef earlier)
{
    CpEncoded delta = {}, whole;
    CpRef source;
    int depth = read_source(packer, earlier, &source);
    size_t delta_size = SIZE_MAX;

    if (depth >= 0) {
        delta = cp_encode(packer->encoder, CP_ENCODING_DELTA, data,
                          CP_BLOCK_SIZE, packer->scratch);
    }
    if (delta.entry.encoding == CP_ENCODING_DELTA) {
        delta.entry.source = cpu_to_le64(source);
        delta.entry.depth = depth + 1;
        delta_size = le16_to_cpu(delta.entry.size);
    }
    if (delta_size <= SMALL_DELTA) {
        return delta;
    }
    whole = cp_encode(packer->encoder, CP_ENCODING_ZSTD, data, CP_BLOCK_SIZE,
                      NULL);
    return delta_size <= le16_to_cpu(whole.entry.size) * DELTA_PERCENT / 100
           ? delta : whole;
}

bool cp_packer_put_block(CpPacker *packer, const void *data, CpRef earlier,
                         bool hurry, CpRef *ref, CpCounts *counts, Error **errp)
{
    CpHash hash = cp_store_hash(packer->store, data, CP_BLOCK_SIZE);
    CpEncoded chunk;

    if (!find(packer, hash, data, CP_BLOCK_SIZE, ref, errp)) {
        return false;
    }
    if (*ref) {
        counts->duplicates++;
        return true;
    }

    if (hurry) {
        chunk = cp_encode(packer->encoder, CP_ENCODING_LZ4, data, CP_BLOCK_SIZE,
                          NULL);
    } else if (cp_appender_flush_ref(packer->app, earlier, errp)) {
        chunk = encode_tightly(packer, data, earlier);
    } else {
        return false;
    }
    counts->deltas += chunk.entry.encoding == CP_ENCODING_DELTA;
    counts->whole += chunk.entry.encoding != CP_ENCODING_DELTA;
    return add(packer, hash, chunk, ref, errp);
}

void cp_packer_rollback(CpPacker *packer)
{
    CpRef first = cp_appender_rollback(packer->app);

    /* Our references only grow.  This forgets others' too, which is safe. */
    if (first) {
        cp_index_forget_from(packer->index, first);
    }
}
