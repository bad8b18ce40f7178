/*
 * The encodings of a chunk
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <lz4.h>
#include <zstd.h>
#include "qemu/bswap.h"
#include "internal.h"

#define ZSTD_LEVEL 1

struct CpEncoder {
    ZSTD_CCtx *zstd;
    unsigned results;
    char buffers[2][CP_CHUNK_MAX];
};

static void decoder_free(void *decoder)
{
    ZSTD_freeDCtx(decoder);
}

static GPrivate thread_decoder = G_PRIVATE_INIT(decoder_free);

CpEncoder *cp_encoder_new(void)
{
    CpEncoder *encoder = g_new0(CpEncoder, 1);

    encoder->zstd = ZSTD_createCCtx();
    g_assert(encoder->zstd);
    ZSTD_CCtx_setParameter(encoder->zstd, ZSTD_c_compressionLevel, ZSTD_LEVEL);
    return encoder;
}

void cp_encoder_free(CpEncoder *encoder)
{
    ZSTD_freeCCtx(encoder->zstd);
    g_free(encoder);
}

/* @source is a prefix, since zstd parses a dictionary that has its magic. */
static size_t zstd_encode(ZSTD_CCtx *zstd, const void *data, size_t size,
                          const void *source, void *out)
{
    size_t packed;

    ZSTD_CCtx_reset(zstd, ZSTD_reset_session_only);
    ZSTD_CCtx_refPrefix(zstd, source, source ? size : 0);
    packed = ZSTD_compress2(zstd, out, size - 1, data, size);
    return ZSTD_isError(packed) ? 0 : packed;
}

static ssize_t zstd_decode(const void *data, size_t size, const void *source,
                           void *out, size_t room)
{
    ZSTD_DCtx *zstd = g_private_get(&thread_decoder);

    if (!zstd) {
        zstd = ZSTD_createDCtx();
        g_assert(zstd);
        g_private_set(&thread_decoder, zstd);
    }
    ZSTD_DCtx_reset(zstd, ZSTD_reset_session_only);
    ZSTD_DCtx_refPrefix(zstd, source, source ? CP_BLOCK_SIZE : 0);
    size = ZSTD_decompressDCtx(zstd, out, room, data, size);
    return ZSTD_isError(size) ? -1 : size;
}

CpEncoded cp_encode(CpEncoder *encoder, int encoding, const void *data,
                    size_t size, const void *source)
{
    char *out = encoder->buffers[encoder->results++ % 2];
    size_t packed = 0;

    assert(size > 0 && size <= CP_CHUNK_MAX);
    if (encoding == CP_ENCODING_LZ4) {
        packed = LZ4_compress_default(data, out, size, size - 1);
    } else if (encoding != CP_ENCODING_RAW) {
        packed = zstd_encode(encoder->zstd, data, size, source, out);
    }
    return (CpEncoded) {
        .entry.encoding = packed ? encoding : CP_ENCODING_RAW,
        .entry.size = cpu_to_le16(packed ?: size),
        .data = packed ? out : data,
    };
}

ssize_t cp_decode(const CpChunkEntry *entry, const void *data,
                  const void *source, void *out, size_t room)
{
    size_t size = le16_to_cpu(entry->size);

    switch (entry->encoding) {
    case CP_ENCODING_RAW:
        if (size > room) {
            return -1;
        }
        memcpy(out, data, size);
        return size;
    case CP_ENCODING_LZ4:
        return MAX(LZ4_decompress_safe(data, out, size, room), -1);
    case CP_ENCODING_ZSTD:
    case CP_ENCODING_DELTA:
        return zstd_decode(data, size, source, out, room);
    default:
        return -1;
    }
}
