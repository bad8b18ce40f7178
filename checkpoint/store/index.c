/*
 * The writer's index from a chunk's hash to its reference
 *
 * Open addressing with linear probing, split by hash into many small tables.
 * Each grows alone, by a quarter, when it is 80% full: no insertion moves more
 * than a thousandth of the index, and a chunk costs 30 to 38 bytes.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "internal.h"

#define TABLES 1024
#define MIN_CAPACITY 64

typedef struct Table {
    CpIndexEntry *entries;
    uint32_t capacity;
    uint32_t used;
} Table;

struct CpIndex {
    const CpLive *live;
    Table tables[TABLES];
};

static Table *table_of(CpIndex *index, CpHash hash)
{
    return &index->tables[hash.high % TABLES];
}

static CpIndexEntry *home_of(Table *t, CpHash hash)
{
    return &t->entries[(hash.low >> 32) * t->capacity >> 32];
}

/* The entry that holds @hash, or the unused one where it belongs. */
static CpIndexEntry *probe(Table *t, CpHash hash)
{
    CpIndexEntry *e = home_of(t, hash);

    while (e->ref && (e->hash.low != hash.low || e->hash.high != hash.high)) {
        if (++e == t->entries + t->capacity) {
            e = t->entries;
        }
    }
    return e;
}

/* Tables fill evenly; sizes up to a quarter apart stagger their growth. */
static uint32_t capacity_for(CpIndex *index, Table *t, uint64_t entries)
{
    double capacity = MIN_CAPACITY * (1 + (t - index->tables) / 4.0 / TABLES);

    while (capacity * 0.8 < entries) {
        capacity *= 1.25;
    }
    return capacity;
}

/* Move the live entries below @limit to an array with room to spare. */
static void rebuild(CpIndex *index, Table *t, CpRef limit)
{
    CpIndexEntry *old = t->entries;
    uint32_t count = 0;

    for (uint32_t i = 0; i < t->capacity; i++) {
        if (old[i].ref && old[i].ref < limit &&
            cp_live_has(index->live, old[i].ref)) {
            old[count++] = old[i];
        }
    }
    t->capacity = capacity_for(index, t, count + count / 8);
    t->entries = g_new0(CpIndexEntry, t->capacity);
    t->used = count;
    for (uint32_t i = 0; i < count; i++) {
        *probe(t, old[i].hash) = old[i];
    }
    g_free(old);
}

CpIndex *cp_index_new(const CpLive *live)
{
    CpIndex *index = g_new0(CpIndex, 1);

    index->live = live;
    for (Table *t = index->tables; t < index->tables + TABLES; t++) {
        t->capacity = capacity_for(index, t, 0);
        t->entries = g_new0(CpIndexEntry, t->capacity);
    }
    return index;
}

void cp_index_free(CpIndex *index)
{
    for (int i = 0; i < TABLES; i++) {
        g_free(index->tables[i].entries);
    }
    g_free(index);
}

CpIndexEntry *cp_index_lookup(CpIndex *index, CpHash hash)
{
    CpIndexEntry *e = probe(table_of(index, hash), hash);

    return e->ref && cp_live_has(index->live, e->ref) ? e : NULL;
}

void cp_index_insert(CpIndex *index, CpIndexEntry entry)
{
    Table *t = table_of(index, entry.hash);
    CpIndexEntry *e;

    if (t->used >= t->capacity - t->capacity / 5) {
        rebuild(index, t, UINT64_MAX);
    }
    e = probe(t, entry.hash);
    t->used += !e->ref;
    *e = entry;
}

void cp_index_prefetch(CpIndex *index, CpHash hash)
{
    __builtin_prefetch(home_of(table_of(index, hash), hash), 1);
}

void cp_index_forget_from(CpIndex *index, CpRef first)
{
    for (int i = 0; i < TABLES; i++) {
        rebuild(index, &index->tables[i], first);
    }
}
