/*
 * Finding the chunks that other writers have stored
 *
 * Indexing them takes the writer's time, and most will never be asked for.  So
 * they get a table of their own that is quick to fill: it never grows, and a
 * slot is a single word, with the reference and a few bits of the hash.  A
 * match is only a guess, which the chunk's entry in its segment must confirm.
 *
 * The table is filled from the newest segment back, as far as the writer asks.
 * So the newest copy of a chunk is found first; an older one may be damaged.
 *
 * A segment that cannot be read, or a lack of memory, only costs some
 * deduplication.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/bswap.h"
#include "qemu/host-utils.h"
#include "qemu/madvise.h"
#include "internal.h"

#define REF_MASK (((uint64_t)CP_SEGMENT_CHUNKS << 32) - 1)
/* Insertions miss the cache, so they look this far ahead. */
#define LOOKAHEAD 32
/* Of many copies of one chunk, only so many of the newest get a slot. */
#define MAX_ALIKE 4

struct CpForeign {
    CpStore *store;
    const CpLive *live;
    GHashTable *seen; /* a segment -> how many of its chunks */
    GArray *left; /* of uint32_t, ascending: the segments yet to be indexed */
    uint64_t visited; /* chunks, whether they are live or not */
    uint64_t room; /* for so many more */
    uint64_t *slots; /* 0 is unused, and at least one is; or NULL */
    uint64_t capacity;
};

static uint64_t tag_of(CpHash hash)
{
    return hash.high & ~REF_MASK;
}

static uint64_t *home_of(CpForeign *foreign, CpHash hash)
{
    uint64_t fraction, slot;

    mulu64(&fraction, &slot, hash.low, foreign->capacity);
    return &foreign->slots[slot];
}

static uint64_t *next_slot(CpForeign *foreign, uint64_t *slot)
{
    return ++slot == foreign->slots + foreign->capacity ? foreign->slots : slot;
}

static void insert(CpForeign *foreign, CpHash hash, CpRef ref)
{
    uint64_t *slot = home_of(foreign, hash);

    for (int alike = 0; *slot; slot = next_slot(foreign, slot)) {
        if ((*slot & ~REF_MASK) == tag_of(hash) && ++alike == MAX_ALIKE) {
            return;
        }
    }
    *slot = tag_of(hash) | ref;
}

static uint32_t chunks_seen(CpForeign *foreign, uint32_t number)
{
    return GPOINTER_TO_UINT(g_hash_table_lookup(foreign->seen,
                                                GUINT_TO_POINTER(number)));
}

/* Returns how many chunks of the segment may be reused, if they are live. */
static uint32_t see_segment(CpForeign *foreign, uint32_t number,
                            int64_t *least_id)
{
    g_autoptr(CpSegment) segment = cp_segment_get(foreign->store, number, NULL);
    const CpSegmentHeader *header = cp_segment_header(segment);
    uint32_t count;

    if (!header) {
        return 0;
    }
    *least_id = MAX(*least_id, MIN(le64_to_cpu(header->slots), CP_ID_LIMIT));
    count = MIN(le32_to_cpu(header->durable), CP_SEGMENT_CHUNKS);
    g_hash_table_insert(foreign->seen, GUINT_TO_POINTER(number),
                        GUINT_TO_POINTER(count));
    return count;
}

static bool read_entries(CpForeign *foreign, uint32_t number, uint32_t first,
                         uint32_t end, CpChunkEntry *entries)
{
    g_autoptr(CpSegment) segment =
        first < end ? cp_segment_get(foreign->store, number, NULL) : NULL;

    return segment &&
           cp_segment_entries(segment, first, end - first, entries + first,
                              NULL);
}

static uint32_t count_live(const CpLive *live, uint32_t number, uint32_t end)
{
    return number >= live->limit
           ? end : MIN(end, cp_chunk_set_count(live->chunks, number));
}

static void insert_segment(CpForeign *foreign, uint32_t number,
                           CpChunkEntry *entries)
{
    uint32_t count = chunks_seen(foreign, number);
    bool all_live = number >= foreign->live->limit;

    foreign->visited += count;
    if (!read_entries(foreign, number, 0, count, entries)) {
        return;
    }
    for (uint32_t i = count; i--;) {
        CpRef ref = cp_ref(number, i);

        if (i >= LOOKAHEAD) {
            __builtin_prefetch(home_of(foreign, entries[i - LOOKAHEAD].hash),
                               1);
        }
        /* The segment may have grown since its chunks were counted. */
        if (entries[i].encoding && foreign->room &&
            (all_live || cp_live_has(foreign->live, ref))) {
            insert(foreign, entries[i].hash, ref);
            foreign->room--;
        }
    }
}

static size_t table_bytes(CpForeign *foreign)
{
    return ROUND_UP(foreign->capacity * sizeof(*foreign->slots),
                    qemu_real_host_page_size());
}

CpForeign *cp_foreign_new(CpStore *store, const CpLive *live, GArray *segments,
                          int64_t *least_id)
{
    CpForeign *foreign = g_new0(CpForeign, 1);
    uint64_t count = 0;

    foreign->store = store;
    foreign->live = live;
    foreign->seen = g_hash_table_new(NULL, NULL);
    cp_segments_close(store);
    for (unsigned i = 0; i < segments->len; i++) {
        uint32_t number = g_array_index(segments, uint32_t, i);

        count += count_live(live, number,
                            see_segment(foreign, number, least_id));
    }

    foreign->room = count;
    foreign->capacity = count + count / 2 + 1;
    foreign->slots = count ? qemu_anon_ram_alloc(table_bytes(foreign), NULL,
                                                 false, false) : NULL;
    foreign->left = g_array_new(false, false, sizeof(uint32_t));
    if (foreign->slots) {
        qemu_madvise(foreign->slots, table_bytes(foreign), QEMU_MADV_HUGEPAGE);
        g_array_append_vals(foreign->left, segments->data, segments->len);
    }
    return foreign;
}

static uint32_t newest_left(CpForeign *foreign)
{
    GArray *left = foreign->left;

    return left->len ? g_array_index(left, uint32_t, left->len - 1) : 0;
}

bool cp_foreign_extend(CpForeign *foreign, uint64_t chunks)
{
    g_autofree CpChunkEntry *entries = NULL;

    while (foreign->left->len && foreign->visited < chunks) {
        entries = entries ?: g_new(CpChunkEntry, CP_SEGMENT_CHUNKS);
        insert_segment(foreign, newest_left(foreign), entries);
        g_array_set_size(foreign->left, foreign->left->len - 1);
    }
    return !foreign->left->len;
}

void cp_foreign_free(CpForeign *foreign)
{
    if (!foreign) {
        return;
    }
    if (foreign->slots) {
        qemu_anon_ram_free(foreign->slots, table_bytes(foreign));
    }
    g_hash_table_unref(foreign->seen);
    g_array_unref(foreign->left);
    g_free(foreign);
}

static CpIndexEntry *adopt_if_equal(CpForeign *foreign, CpIndex *index,
                                    CpHash hash, CpRef ref)
{
    CpChunkEntry entry;

    if (!cp_live_has(foreign->live, ref) ||
        !cp_chunk_entry(foreign->store, ref, &entry, NULL) ||
        memcmp(&entry.hash, &hash, sizeof(hash))) {
        return NULL;
    }
    cp_index_insert(index, (CpIndexEntry) { hash, ref });
    return cp_index_lookup(index, hash);
}

CpIndexEntry *cp_foreign_adopt(CpForeign *foreign, CpIndex *index, CpHash hash,
                               CpRef likely)
{
    CpIndexEntry *found = NULL;

    for (uint64_t *slot = foreign->slots ? home_of(foreign, hash) : NULL;
         !found && slot && *slot; slot = next_slot(foreign, slot)) {
        if ((*slot & ~REF_MASK) == tag_of(hash)) {
            found = adopt_if_equal(foreign, index, hash, *slot & REF_MASK);
        }
    }
    if (!found && cp_ref_is_chunk(likely) &&
        cp_ref_segment(likely) <= newest_left(foreign) &&
        cp_ref_ordinal(likely) < chunks_seen(foreign, cp_ref_segment(likely))) {
        found = adopt_if_equal(foreign, index, hash, likely);
    }
    return found;
}

void cp_foreign_catch_up(CpForeign *foreign, CpIndex *index, int64_t *least_id)
{
    g_autofree CpChunkEntry *entries = g_new(CpChunkEntry, CP_SEGMENT_CHUNKS);
    g_autoptr(GArray) segments = cp_segments_list(foreign->store, NULL);

    cp_segments_close(foreign->store);
    for (unsigned i = 0; segments && i < segments->len; i++) {
        uint32_t number = g_array_index(segments, uint32_t, i);
        uint32_t first = chunks_seen(foreign, number);
        uint32_t end = first < CP_SEGMENT_CHUNKS
                       ? see_segment(foreign, number, least_id) : first;

        if (!read_entries(foreign, number, first, end, entries)) {
            continue;
        }
        for (uint32_t at = first; at < end; at++) {
            CpIndexEntry entry = { entries[at].hash, cp_ref(number, at) };

            if (entries[at].encoding && cp_live_has(foreign->live, entry.ref) &&
                !cp_index_lookup(index, entry.hash)) {
                cp_index_insert(index, entry);
            }
        }
    }
}
