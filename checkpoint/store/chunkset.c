/*
 * Sets of chunks, at 4 KiB for each segment that has a member
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/bswap.h"
#include "qemu/host-utils.h"
#include "internal.h"

struct CpChunkSet {
    GHashTable *segments; /* of CpLiveSegment, which starts with its key */
    CpLiveSegment *last; /* members come in runs */
};

CpChunkSet *cp_chunk_set_new(void)
{
    CpChunkSet *set = g_new0(CpChunkSet, 1);

    set->segments = g_hash_table_new_full(g_int64_hash, g_int64_equal, g_free,
                                          NULL);
    return set;
}

void cp_chunk_set_free(CpChunkSet *set)
{
    if (set) {
        g_hash_table_unref(set->segments);
        g_free(set);
    }
}

uint8_t *cp_chunk_set_bits(CpChunkSet *set, uint64_t segment, bool create)
{
    if (!set->last || set->last->number != segment) {
        set->last = g_hash_table_lookup(set->segments, &segment);
    }
    if (!set->last && create) {
        set->last = g_new0(CpLiveSegment, 1);
        set->last->number = segment;
        g_hash_table_add(set->segments, set->last);
    }
    return set->last ? set->last->bits : NULL;
}

bool cp_chunk_set_has(CpChunkSet *set, CpRef ref)
{
    const uint8_t *bits = cp_chunk_set_bits(set, cp_ref_segment(ref), false);

    return bits && bits[cp_ref_ordinal(ref) / 8] & 1 << ref % 8;
}

uint32_t cp_chunk_set_count(CpChunkSet *set, uint64_t segment)
{
    const uint8_t *bits = cp_chunk_set_bits(set, segment, false);
    uint32_t count = 0;

    for (size_t at = 0; bits && at < CP_SEGMENT_CHUNKS / 8; at += 8) {
        count += ctpop64(ldq_he_p(bits + at));
    }
    return count;
}

uint32_t cp_chunk_set_end(CpChunkSet *set, uint64_t segment)
{
    const uint8_t *bits = cp_chunk_set_bits(set, segment, false);
    uint32_t bytes = bits ? CP_SEGMENT_CHUNKS / 8 : 0;

    while (bytes && !bits[bytes - 1]) {
        bytes--;
    }
    return bytes ? bytes * 8 - clz8(bits[bytes - 1]) : 0;
}

bool cp_chunk_set_add(CpChunkSet *set, CpRef ref)
{
    uint8_t *byte = cp_chunk_set_bits(set, cp_ref_segment(ref), true) +
                    cp_ref_ordinal(ref) / 8;
    bool is_new = !(*byte & 1 << ref % 8);

    *byte |= 1 << ref % 8;
    return is_new;
}
