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
#define MIN_CAPACITY 16

typedef struct Entry {
    CpHash hash;
    CpRef ref; /* CP_REF_ZERO: unused */
} Entry;

typedef struct Table {
    Entry *entries;
    uint32_t capacity;
    uint32_t used;
} Table;

struct CpIndex {
    Table tables[TABLES];
};

static Table *table_of(CpIndex *index, CpHash hash)
{
    return &index->tables[hash.high % TABLES];
}

/* The entry that holds @hash, or the unused one where it belongs. */
static Entry *probe(Table *t, CpHash hash)
{
    Entry *e = &t->entries[(hash.low >> 32) * t->capacity >> 32];

    while (e->ref && (e->hash.low != hash.low || e->hash.high != hash.high)) {
        if (++e == t->entries + t->capacity) {
            e = t->entries;
        }
    }
    return e;
}

/* Move the entries whose reference is below @limit to a new array. */
static void rebuild(Table *t, uint32_t capacity, CpRef limit)
{
    Table old = *t;

    *t = (Table) { .entries = g_new0(Entry, capacity), .capacity = capacity };
    for (uint32_t i = 0; i < old.capacity; i++) {
        Entry *e = &old.entries[i];

        if (e->ref && e->ref < limit) {
            *probe(t, e->hash) = *e;
            t->used++;
        }
    }
    g_free(old.entries);
}

CpIndex *cp_index_new(void)
{
    CpIndex *index = g_new0(CpIndex, 1);

    for (int i = 0; i < TABLES; i++) {
        rebuild(&index->tables[i], MIN_CAPACITY, 0);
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

CpRef cp_index_lookup(CpIndex *index, CpHash hash)
{
    return probe(table_of(index, hash), hash)->ref;
}

void cp_index_insert(CpIndex *index, CpHash hash, CpRef ref)
{
    Table *t = table_of(index, hash);
    Entry *e;

    if (t->used >= t->capacity - t->capacity / 5) {
        rebuild(t, t->capacity + t->capacity / 4, UINT64_MAX);
    }
    e = probe(t, hash);
    if (!e->ref) {
        *e = (Entry) { .hash = hash, .ref = ref };
        t->used++;
    }
}

void cp_index_forget_from(CpIndex *index, CpRef first)
{
    for (int i = 0; i < TABLES; i++) {
        rebuild(&index->tables[i], index->tables[i].capacity, first);
    }
}
