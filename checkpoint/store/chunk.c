/*
 * Encoding chunks, and reading them back
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <lz4.h>
#include "qapi/error.h"
#include "qemu/bswap.h"
#include "qemu/lockable.h"
#include "internal.h"

/* Chunks that were written one after another are read with two calls. */
#define RUN_MAX 64

char *cp_segment_name(uint64_t number)
{
    return g_strdup_printf(CP_SEGMENT_DIR "/%08" PRIx64, number);
}

static CpFile *segment_get(CpStore *store, uint64_t number, Error **errp)
{
    typeof(&store->segments[0]) s = &store->segments[number % CP_OPEN_SEGMENTS];

    QEMU_LOCK_GUARD(&store->lock);
    if (!s->file || s->number != number) {
        g_autofree char *name = cp_segment_name(number);

        cp_file_unref(s->file);
        s->number = number;
        s->file = cp_file_open(store, name, O_RDONLY, errp);
    }
    return s->file ? cp_file_ref(s->file) : NULL;
}

void cp_chunk_encode(const void *data, size_t size, void *out,
                     CpChunkEntry *entry)
{
    int packed = LZ4_compress_default(data, out, size, size - 1);

    if (packed > 0) {
        entry->encoding = CP_ENCODING_LZ4;
        entry->size = cpu_to_le16(packed);
    } else {
        memcpy(out, data, size);
        entry->encoding = CP_ENCODING_RAW;
        entry->size = cpu_to_le16(size);
    }
}

/* Returns the decoded size, or -1 unless the bytes are those that were put. */
static ssize_t decode(CpStore *store, const CpChunkEntry *entry,
                      const void *data, void *out, size_t room)
{
    ssize_t size = le16_to_cpu(entry->size);
    CpHash hash;

    if (entry->encoding == CP_ENCODING_LZ4) {
        size = LZ4_decompress_safe(data, out, size, room);
    } else if (entry->encoding == CP_ENCODING_RAW && size <= room) {
        memcpy(out, data, size);
    } else {
        return -1;
    }
    if (size < 0) {
        return -1;
    }
    hash = cp_store_hash(store, out, size);
    return memcmp(&hash, &entry->hash, sizeof(hash)) ? -1 : size;
}

/*
 * Read @count chunks of one segment, from @first on, into @room bytes each.
 * All must decode to @least bytes or more.  Returns the last one's size.
 */
static ssize_t read_run(CpStore *store, CpRef first, size_t count, void *buf,
                        size_t least, size_t room, Error **errp)
{
    g_autoptr(CpFile) file = segment_get(store, cp_ref_segment(first), errp);
    g_autofree uint8_t *data = NULL;
    CpChunkEntry entries[RUN_MAX];
    size_t total = 0;
    ssize_t size = -1;

    if (!file || !cp_file_read(file, entries, count * sizeof(entries[0]),
                               CP_ENTRY_OFFSET(cp_ref_ordinal(first)), errp)) {
        return -1;
    }
    for (size_t i = 0; i < count; i++) {
        total += le16_to_cpu(entries[i].size);
    }
    data = g_malloc(total + 1);
    if (!cp_file_read(file, data, total, le32_to_cpu(entries[0].offset),
                      errp)) {
        return -1;
    }

    for (size_t i = 0, at = 0; i < count; i++) {
        size = decode(store, &entries[i], data + at, buf + i * room, room);
        if (size < (ssize_t)least) {
            cp_store_damaged(store, errp, "chunk %u of segment %08" PRIx64
                             " fails its checksum", cp_ref_ordinal(first + i),
                             cp_ref_segment(first));
            return -1;
        }
        at += le16_to_cpu(entries[i].size);
    }
    return size;
}

ssize_t cp_chunk_read(CpStore *store, CpRef ref, void *buf, size_t room,
                      Error **errp)
{
    return read_run(store, ref, 1, buf, 0, room, errp);
}

bool cp_store_read_blocks(CpStore *store, const CpRef *refs, size_t count,
                          void *buf, Error **errp)
{
    size_t run;

    for (size_t i = 0; i < count; i += run) {
        void *out = buf + i * CP_BLOCK_SIZE;

        run = 1;
        if (refs[i] == CP_REF_ZERO) {
            memset(out, 0, CP_BLOCK_SIZE);
            continue;
        }
        while (run < RUN_MAX && i + run < count &&
               refs[i + run] == refs[i] + run &&
               cp_ref_ordinal(refs[i + run]) != 0) {
            run++;
        }
        if (read_run(store, refs[i], run, out, CP_BLOCK_SIZE, CP_BLOCK_SIZE,
                     errp) < 0) {
            return false;
        }
    }
    return true;
}
