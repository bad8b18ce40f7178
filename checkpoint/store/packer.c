/*
 * Storing bytes once, in as little room as there is time for
 *
 * A packer reuses the chunks that were durable when it started, and its own.
 * Before it first reuses a chunk that it did not write, it reads it back, so
 * that damage to old checkpoints does not spread to new ones.
 *
 * Blocks come in batches.  Several threads hash them, and then compare or
 * compress them; the caller alone uses the index and appends, in their order.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/bswap.h"
#include "qemu/cutils.h"
#include "internal.h"

/* A lone thread's batch stays in its cache. */
#define BATCH_ALONE 32
/* Otherwise a thread's share has to be worth waking it. */
#define BATCH_SHARE 128

CpPacker *cp_packer_new(CpStore *store, CpAppender *app)
{
    CpPacker *packer = g_new0(CpPacker, 1);

    packer->store = store;
    packer->app = app;
    packer->encoder = cp_encoder_new();
    packer->crew = cp_crew_new();
    packer->threads = 1;
    return packer;
}

void cp_packer_free(CpPacker *packer)
{
    g_clear_pointer(&packer->index, cp_index_free);
    cp_chunk_set_free(packer->live.chunks);
    cp_encoder_free(packer->encoder);
    cp_foreign_free(packer->foreign);
    cp_crew_free(packer->crew);
    for (int i = 0; i < CP_WRITER_THREADS_MAX; i++) {
        g_clear_pointer(&packer->compressors[i], cp_compressor_free);
    }
    g_free(packer->batch);
    g_free(packer);
}

bool cp_packer_begin(CpPacker *packer, Error **errp)
{
    int changed = cp_live_update(packer->store, &packer->live, errp);
    g_autoptr(GArray) segments = NULL;
    uint32_t highest;

    for (int i = 0; i < CP_WRITER_THREADS_MAX; i++) {
        if (packer->compressors[i]) {
            cp_compressor_reset(packer->compressors[i]);
        }
    }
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

static CpIndexEntry *look_up(CpPacker *packer, CpHash hash, CpRef likely)
{
    return cp_index_lookup(packer->index, hash) ?:
           cp_foreign_adopt(packer->foreign, packer->index, hash, likely);
}

static bool must_check(CpPacker *packer, const CpIndexEntry *known)
{
    return known && (!known->trusted || packer->compare_bytes);
}

static bool holds(CpPacker *packer, CpRef ref, const void *data, size_t size,
                  void *scratch)
{
    return cp_chunk_read(packer->store, ref, scratch, size, NULL) == size &&
           !memcmp(scratch, data, size);
}

/* Sets *@ref to a chunk that holds @data, or to 0. */
static bool find(CpPacker *packer, CpHash hash, const void *data, size_t size,
                 CpRef *ref, Error **errp)
{
    CpIndexEntry *known = look_up(packer, hash, CP_REF_ZERO);

    if (must_check(packer, known)) {
        if (!cp_appender_flush_ref(packer->app, known->ref, errp)) {
            return false;
        }
        known->trusted = holds(packer, known->ref, data, size, packer->scratch);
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

bool cp_packer_put(CpPacker *packer, CpPiece *pieces, size_t count,
                   int encoding, Error **errp)
{
    CpPiece *end = pieces + count;

    for (CpPiece *p = pieces; p < end; p++) {
        p->hash = cp_store_hash(packer->store, p->data, p->size);
    }
    /* In a loop of their own, the misses of the cache and the TLB overlap. */
    for (CpPiece *p = pieces; p < end; p++) {
        cp_index_prefetch(packer->index, p->hash);
    }
    for (CpPiece *p = pieces; p < end; p++) {
        if (!find(packer, p->hash, p->data, p->size, p->ref, errp) ||
            (!*p->ref &&
             !add(packer, p->hash, cp_encode(packer->encoder, encoding, p->data,
                                             p->size, NULL), p->ref, errp))) {
            return false;
        }
    }
    return true;
}

bool cp_packer_put_encoded(CpPacker *packer, CpPiece *p,
                           const CpEncoded *encoded, Error **errp)
{
    p->hash = cp_store_hash(packer->store, p->data, p->size);
    return find(packer, p->hash, p->data, p->size, p->ref, errp) &&
           (*p->ref || add(packer, p->hash, *encoded, p->ref, errp));
}

CpPacked *cp_packer_batch(CpPacker *packer, size_t *count)
{
    int threads = qatomic_read(&packer->threads);

    *count = MIN(*count, threads > 1 ? threads * BATCH_SHARE : BATCH_ALONE);
    if (*count > packer->batch_room) {
        g_free(packer->batch);
        packer->batch = g_new(CpPacked, *count);
        packer->batch_room = *count;
    }
    return packer->batch;
}

/* All later steps use the copy, so the hash is that of the bytes stored. */
static void hash_turn(void *opaque, size_t turn, int thread)
{
    CpPacker *packer = opaque;
    CpPacked *b = &packer->batch[turn];

    b->ref = b->unchecked = CP_REF_ZERO;
    b->zero = buffer_is_zero(b->data, CP_BLOCK_SIZE);
    if (!b->zero) {
        memcpy(b->copy, b->data, CP_BLOCK_SIZE);
        b->hash = cp_store_hash(packer->store, b->copy, CP_BLOCK_SIZE);
    }
}

/* Look for a duplicate, and make readable what the next step will read. */
static bool plan_block(CpPacker *packer, CpPacked *b, Error **errp)
{
    CpIndexEntry *known = look_up(packer, b->hash, b->likely);

    if (must_check(packer, known)) {
        b->unchecked = known->ref;
        return cp_appender_flush_ref(packer->app, known->ref, errp);
    }
    b->ref = known ? known->ref : 0;
    return known || packer->hurry ||
           cp_appender_flush_ref(packer->app, b->earlier, errp);
}

static void compress_turn(void *opaque, size_t turn, int thread)
{
    CpPacker *packer = opaque;
    CpCompressor **compressor = &packer->compressors[thread];
    CpPacked *b = &packer->batch[turn];

    if (b->unchecked &&
        holds(packer, b->unchecked, b->copy, CP_BLOCK_SIZE, b->encoded)) {
        b->ref = b->unchecked;
    }
    if (b->zero || b->ref) {
        return;
    }
    *compressor = *compressor ?: cp_compressor_new(packer->store);
    /* For a supposed duplicate, the earlier block may not be readable yet. */
    b->chunk = cp_compress(*compressor, b->copy, b->unchecked ? 0 : b->earlier,
                           packer->hurry);
    /*
     * The page cache would cost more than all other work on noise.  And a block
     * that changes in a checkpoint which is late will mostly change in the
     * next one too, with no time for a delta either.
     */
    b->chunk.uncached = b->chunk.entry.encoding == CP_ENCODING_RAW ||
                        (packer->hurry && qatomic_read(&packer->periodic) &&
                         cp_ref_is_chunk(b->earlier));
    if (b->chunk.data != b->copy) {
        b->chunk.data = memcpy(b->encoded, b->chunk.data,
                               le16_to_cpu(b->chunk.entry.size));
    }
}

static bool finish_block(CpPacker *packer, CpPacked *b, CpCounts *counts,
                         Error **errp)
{
    if (b->unchecked && b->ref) {
        CpIndexEntry *known = cp_index_lookup(packer->index, b->hash);

        if (known && known->ref == b->ref) {
            known->trusted = true;
        }
    }
    /* The batch itself may have had it. */
    if (!b->ref &&
        !find(packer, b->hash, b->copy, CP_BLOCK_SIZE, &b->ref, errp)) {
        return false;
    }
    if (b->ref) {
        counts->duplicates++;
        return true;
    }
    counts->deltas += b->chunk.entry.encoding == CP_ENCODING_DELTA;
    counts->whole += b->chunk.entry.encoding != CP_ENCODING_DELTA;
    return add(packer, b->hash, b->chunk, &b->ref, errp);
}

bool cp_packer_put_batch(CpPacker *packer, size_t count, bool hurry,
                         CpCounts *counts, Error **errp)
{
    int threads = qatomic_read(&packer->threads);
    CpPacked *end = packer->batch + count;

    packer->hurry = hurry;
    cp_crew_run(packer->crew, threads, hash_turn, packer, count);
    for (CpPacked *b = packer->batch; b < end; b++) {
        if (!b->zero) {
            cp_index_prefetch(packer->index, b->hash);
            packer->blocks++;
        }
    }
    for (CpPacked *b = packer->batch; b < end; b++) {
        if (!b->zero && !plan_block(packer, b, errp)) {
            return false;
        }
    }
    cp_crew_run(packer->crew, threads, compress_turn, packer, count);
    for (CpPacked *b = packer->batch; b < end; b++) {
        counts->zeros += b->zero;
        if (!b->zero && !finish_block(packer, b, counts, errp)) {
            return false;
        }
    }
    return true;
}

void cp_packer_rollback(CpPacker *packer)
{
    CpRef first = cp_appender_rollback(packer->app);

    /* Our references only grow.  This forgets others' too, which is safe. */
    if (first) {
        cp_index_forget_from(packer->index, first);
    }
}
