/*
 * The list of live chunks
 *
 * A collection writes it while no transaction is open, and each transaction
 * reads it first.  From then on no writer reuses a chunk that is not on it,
 * so the collection can take its time over removing those.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/bswap.h"
#include "qemu/units.h"
#include "internal.h"

#define CHECK_SIZE 8
#define FILE_MAX (1 * GiB)

bool cp_live_has(const CpLive *live, CpRef ref)
{
    return cp_ref_segment(ref) >= live->limit ||
           cp_chunk_set_has(live->chunks, ref);
}

/* Returns 1, or 0 if the file is damaged, or -1. */
static int read_chunks(CpFile *file, const CpLiveHead *head, CpChunkSet *chunks,
                       Error **errp)
{
    uint64_t count = le32_to_cpu(head->segments);
    uint64_t size = sizeof(*head) + count * sizeof(CpLiveSegment) + CHECK_SIZE;
    int64_t actual = cp_file_size(file, errp);
    g_autofree uint8_t *data = NULL;
    const CpLiveSegment *segments;

    if (actual != size || size > FILE_MAX) {
        return actual < 0 ? -1 : 0;
    }
    data = g_try_malloc(size);
    if (!data) {
        return 0;
    }
    if (cp_file_read_some(file, data, size, 0, errp) < 0) {
        return -1;
    }
    if (!cp_record_intact(data, size)) {
        return 0;
    }
    segments = (void *)data + sizeof(*head);
    for (uint64_t i = 0; i < count; i++) {
        memcpy(cp_chunk_set_bits(chunks, le64_to_cpu(segments[i].number), true),
               segments[i].bits, sizeof(segments[i].bits));
    }
    return 1;
}

int cp_live_update(CpStore *store, CpLive *live, Error **errp)
{
    Error *err = NULL;
    g_autoptr(CpFile) file = cp_file_open(store, CP_LIVE_FILE, O_RDONLY, &err);
    g_autoptr(CpChunkSet) chunks = NULL;
    CpLiveHead head = {};
    int intact;

    if (!file || cp_file_read_some(file, &head, sizeof(head), 0, &err) < 0) {
        if (errno != ENOENT) {
            error_propagate(errp, err);
            return -1;
        }
        error_free(err);
        g_clear_pointer(&file, cp_file_close);
    }
    if (live->chunks && live->generation == head.generation) {
        return 0;
    }

    chunks = cp_chunk_set_new();
    intact = file ? read_chunks(file, &head, chunks, errp) : 0;
    if (intact < 0) {
        return -1;
    }
    cp_chunk_set_free(live->chunks);
    *live = (CpLive) {
        .generation = head.generation,
        .damaged = !intact,
        .voided = !head.limit && le32_to_cpu(head.segments) == CP_LIVE_VOID,
        .limit = intact ? le32_to_cpu(head.limit) : UINT64_MAX,
        .chunks = g_steal_pointer(&chunks),
    };
    return 1;
}

bool cp_live_write(CpStore *store, GArray *segments, CpChunkSet *chunks,
                   Error **errp)
{
    g_autoptr(GByteArray) out = g_byte_array_new();
    uint32_t count = 0, number = 0;

    g_byte_array_set_size(out, sizeof(CpLiveHead));
    for (unsigned i = 0; segments && i < segments->len; i++) {
        CpLiveSegment segment;
        const uint8_t *bits;

        number = g_array_index(segments, uint32_t, i);
        bits = cp_chunk_set_bits(chunks, number, false);
        if (bits) {
            segment.number = cpu_to_le64(number);
            memcpy(segment.bits, bits, sizeof(segment.bits));
            g_byte_array_append(out, (void *)&segment, sizeof(segment));
            count++;
        }
    }
    *(CpLiveHead *)out->data = (CpLiveHead) {
        .generation = cp_random(),
        .limit = cpu_to_le32(MIN(number, UINT32_MAX - 1) + 1),
        .segments = cpu_to_le32(count),
    };
    g_byte_array_set_size(out, out->len + CHECK_SIZE);
    cp_record_set_check(out->data, out->len);
    return cp_file_replace(store, CP_LIVE_FILE, out->data, out->len, errp);
}

bool cp_live_void(CpStore *store, Error **errp)
{
    g_autoptr(CpFile) file = cp_file_open(store, CP_LIVE_FILE, O_WRONLY, errp);
    CpLiveHead head = { cp_random(), 0, cpu_to_le32(CP_LIVE_VOID) };

    return file && cp_file_write(file, &head, sizeof(head), 0, errp) &&
           cp_file_sync(file, errp);
}
