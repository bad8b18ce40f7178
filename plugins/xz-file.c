/*
 * A file that is compressed as it is written
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include <errno.h>
#include <lzma.h>
#include "xz-file.h"

#define BUFFER_SIZE (1 << 16)
#define FASTEST_PRESET 0

struct XzFile {
    const char *name;
    FILE *file;
    lzma_stream stream;
    size_t used;
    uint8_t plain[BUFFER_SIZE];
};

static void check(const XzFile *xz, lzma_ret ret)
{
    if (ret != LZMA_OK && ret != LZMA_STREAM_END) {
        errno = ret == LZMA_MEM_ERROR ? ENOMEM : EINVAL;
        fail_to_write(xz->name);
    }
}

XzFile *xz_create(const char *name)
{
    XzFile *xz = g_new0(XzFile, 1);

    xz->name = name;
    xz->file = create_file(name);
    check(xz, lzma_easy_encoder(&xz->stream, FASTEST_PRESET, LZMA_CHECK_CRC64));
    return xz;
}

static void compress(XzFile *xz, lzma_action action)
{
    uint8_t packed[BUFFER_SIZE];
    lzma_ret ret;

    xz->stream.next_in = xz->plain;
    xz->stream.avail_in = xz->used;
    xz->used = 0;
    do {
        size_t size;

        xz->stream.next_out = packed;
        xz->stream.avail_out = sizeof(packed);
        ret = lzma_code(&xz->stream, action);
        check(xz, ret);
        size = sizeof(packed) - xz->stream.avail_out;
        if (fwrite(packed, 1, size, xz->file) != size) {
            fail_to_write(xz->name);
        }
    } while (action == LZMA_RUN ? xz->stream.avail_in : ret != LZMA_STREAM_END);
}

void xz_write(XzFile *xz, const void *data, size_t size)
{
    if (xz->used + size > BUFFER_SIZE) {
        compress(xz, LZMA_RUN);
    }
    memcpy(xz->plain + xz->used, data, size);
    xz->used += size;
}

void xz_close(XzFile *xz)
{
    compress(xz, LZMA_FINISH);
    lzma_end(&xz->stream);
    close_file(xz->file, xz->name);
    g_free(xz);
}
