/*
 * Choosing a block's encoding
 *
 * Encrypted or compressed data comes in long runs, and trying to compress it
 * takes longer than writing it.  So after some blocks that did not shrink, ever
 * fewer of those that look like noise are tried, until one does shrink.  Looks
 * alone would not do: noise may repeat itself, or be an edit of earlier noise.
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

/* So many blocks that did not shrink make a run. */
#define NOISE_RUN 16
/* A run grows by at most this part of it, or this many, between two tries. */
#define SKIP_DIVISOR 2
#define SKIP_MOST 4096
/*
 * A sample of 272 bytes, whose step fits no array of structures.  In noise it
 * has about 168 different values, and nearly always is within these limits.
 */
#define SAMPLE_STEP 61
#define SAMPLE_BYTES 4
#define NOISE_LEAST_VALUES 144
#define NOISE_MOST_ALIKE 10

struct CpCompressor {
    CpStore *store;
    CpEncoder *encoder;
    uint64_t noise; /* how many blocks in a row have not shrunk */
    uint64_t next_try; /* at this value of @noise */
    uint8_t source[CP_BLOCK_SIZE];
};

CpCompressor *cp_compressor_new(CpStore *store)
{
    CpCompressor *c = g_new0(CpCompressor, 1);

    c->store = store;
    c->encoder = cp_encoder_new();
    return c;
}

void cp_compressor_free(CpCompressor *c)
{
    cp_encoder_free(c->encoder);
    g_free(c);
}

void cp_compressor_reset(CpCompressor *c)
{
    c->noise = c->next_try = 0;
}

static bool looks_like_noise(const uint8_t *data)
{
    uint8_t counts[256] = {};
    unsigned values = 0;

    for (size_t at = 0; at < CP_BLOCK_SIZE; at += SAMPLE_STEP) {
        for (size_t i = at; i < at + SAMPLE_BYTES; i++) {
            unsigned seen = counts[data[i]]++;

            if (seen == NOISE_MOST_ALIKE) {
                return false;
            }
            values += !seen;
        }
    }
    return values >= NOISE_LEAST_VALUES;
}

/*
 * Choose a delta's source: @earlier or, if that is too deep, its own source.
 * Read it, set *@ref, and return its depth, or -1.
 */
static int read_source(CpCompressor *c, CpRef earlier, CpRef *ref)
{
    CpChunkEntry entry;

    if (!cp_ref_is_chunk(earlier) ||
        !cp_chunk_entry(c->store, earlier, &entry, NULL)) {
        return -1;
    }
    *ref = earlier;
    if (entry.depth == CP_DEPTH_MAX) {
        *ref = le64_to_cpu(entry.source);
        if (!cp_chunk_entry(c->store, *ref, &entry, NULL) ||
            entry.depth == CP_DEPTH_MAX) {
            return -1;
        }
    }
    return cp_store_read_blocks(c->store, ref, 1, c->source, NULL)
           ? entry.depth : -1;
}

static CpEncoded encode_tightly(CpCompressor *c, const void *data,
                                CpRef earlier)
{
    CpEncoded delta = {}, whole;
    CpRef source;
    int depth = read_source(c, earlier, &source);
    size_t delta_size = SIZE_MAX;

    if (depth >= 0) {
        delta = cp_encode(c->encoder, CP_ENCODING_DELTA, data, CP_BLOCK_SIZE,
                          c->source);
    }
    if (delta.entry.encoding == CP_ENCODING_DELTA) {
        delta.entry.source = cpu_to_le64(source);
        delta.entry.depth = depth + 1;
        delta_size = le16_to_cpu(delta.entry.size);
    }
    if (delta_size <= SMALL_DELTA) {
        return delta;
    }
    whole = cp_encode(c->encoder, CP_ENCODING_ZSTD, data, CP_BLOCK_SIZE, NULL);
    return delta_size <= le16_to_cpu(whole.entry.size) * DELTA_PERCENT / 100
           ? delta : whole;
}

CpEncoded cp_compress(CpCompressor *c, const void *data, CpRef earlier,
                      bool hurry)
{
    CpEncoded chunk;

    if (c->noise < c->next_try && looks_like_noise(data)) {
        c->noise++;
        return cp_encode(c->encoder, CP_ENCODING_RAW, data, CP_BLOCK_SIZE,
                         NULL);
    }
    chunk = hurry ? cp_encode(c->encoder, CP_ENCODING_LZ4, data, CP_BLOCK_SIZE,
                              NULL)
                  : encode_tightly(c, data, earlier);
    if (chunk.entry.encoding != CP_ENCODING_RAW) {
        cp_compressor_reset(c);
    } else if (++c->noise >= NOISE_RUN) {
        c->next_try = c->noise + MIN(c->noise / SKIP_DIVISOR, SKIP_MOST);
    }
    return chunk;
}
