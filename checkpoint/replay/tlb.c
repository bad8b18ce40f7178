/*
 * A TLB that forgets only when it is told to
 *
 * A guest can see what the TLB holds.  Linux clears accessed bits without a
 * flush, and they are set again only after a miss; and while one vCPU changes
 * a page table, another may or may not use the old entry.  But what TCG's own
 * TLB holds depends on the host's time, on the dirty log and on which code
 * happens to be translated, none of which a replay repeats.
 *
 * So the result of each walk of the page tables is kept here until the guest
 * flushes it, and TCG's TLB is filled from here.  A walk then happens at the
 * first use of a page after a flush, which the guest's instructions alone
 * decide.  TCG's TLB is a mere cache of this one, and may have any size.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/exports.h"
#include "exec/cpu-all.h"
#include "exec/cpu_ldst.h"
#include "exec/cputlb.h"
#include "exec/tb-flush.h"
#include "hw/core/cpu.h"
#include "replay.h"

#define FIRST_BITS 9
/* A table with this many pages starts afresh.  Replay logs depend on it. */
#define MAX_PAGES (1 << 19)
/* Logs also depend on this: a flush of more pages than that is one of all. */
#define MAX_FLUSHED_PAGES 64
/* The bits above these may be a tag, which a flush ignores. */
#define UNTAGGED_BITS 56
/* Neighbouring pages are neighbours in the table, and share cache lines. */
#define LINE_BITS 2
/* TCG's TLB is direct-mapped, so it needs more entries than there are pages. */
#define SLACK 4

typedef struct Entry {
    uint64_t key; /* the page's last address; 0 in a free entry */
    /* The rest is as in a CPUTLBEntryFull. */
    hwaddr phys_addr;
    MemTxAttrs attrs;
    uint8_t prot; /* 0 once the page is flushed */
    uint8_t lg_page_size;
    uint8_t tlb_fill_flags;
    typeof_field(CPUTLBEntryFull, extra) extra;
} Entry;

/* A hash table with linear probing, which is at most half full */
typedef struct Table {
    Entry *entries; /* 1 << @bits, or NULL */
    unsigned bits;
    unsigned pages;
    unsigned refills; /* since TCG's TLB was flushed or grown */
} Table;

bool cp_tlb_on;
bool cp_tlb_old;

/* NB_MMU_MODES for each vCPU.  Only one thread at a time runs under rr=. */
static Table *tables;
static unsigned n_tables;

void cp_tlb_choose(bool old)
{
    /* An old log began with no translated code, and has its own jump cache. */
    if (old || cp_tlb_old) {
        tb_flush(first_cpu);
    }
    cp_tlb_old = old;
    cp_tlb_on = !old;
}

static Table *table_of(CPUState *cpu, int mmu_idx)
{
    unsigned first = cpu->cpu_index * NB_MMU_MODES;

    if (first >= n_tables) {
        tables = g_renew(Table, tables, first + NB_MMU_MODES);
        while (n_tables < first + NB_MMU_MODES) {
            tables[n_tables++] = (Table) {};
        }
    }
    return &tables[first + mmu_idx];
}

static uint64_t key_of(vaddr addr)
{
    return addr | ~TARGET_PAGE_MASK;
}

/* Where the search for @addr begins, whatever its tag */
static Entry *first_place(const Table *t, vaddr addr)
{
    uint64_t page = extract64(addr, 0, UNTAGGED_BITS) >> TARGET_PAGE_BITS;
    uint64_t hash = (page >> LINE_BITS) * 0x9e3779b97f4a7c15ull;

    return &t->entries[deposit64(hash >> (64 - t->bits), 0, LINE_BITS, page)];
}

static Entry *next_place(const Table *t, const Entry *entry)
{
    return &t->entries[(entry + 1 - t->entries) & (BIT(t->bits) - 1)];
}

/* The entry for @addr, or the free one where it belongs */
static Entry *find(const Table *t, vaddr addr)
{
    Entry *entry = first_place(t, addr);

    while (entry->key && entry->key != key_of(addr)) {
        entry = next_place(t, entry);
    }
    return entry;
}

static void grow(Table *t)
{
    g_autofree Entry *old = t->entries;
    size_t size = old ? BIT(t->bits) : 0;

    t->bits = old ? t->bits + 1 : FIRST_BITS;
    t->entries = g_new0(Entry, BIT(t->bits));
    for (size_t i = 0; i < size; i++) {
        if (old[i].key) {
            *find(t, old[i].key) = old[i];
        }
    }
}

static void put(Table *t, Entry entry)
{
    Entry *place;

    if (!t->entries || t->pages == BIT(t->bits - 1)) {
        grow(t);
    }
    place = find(t, entry.key);
    t->pages += !place->key;
    *place = entry;
}

void cp_tlb_flush(CPUState *cpu, int mmu_idx)
{
    Table *t = cp_replay_on ? table_of(cpu, mmu_idx) : NULL;

    if (t && t->entries) {
        g_free(t->entries);
        *t = (Table) {};
        /* Or a hit there would decide whether a page of code is walked. */
        cp_tcg_expire_jmp_cache(cpu, BIT(mmu_idx));
    }
}

void cp_tlb_flush_page(CPUState *cpu, int mmu_idx, vaddr addr, vaddr mask)
{
    Table *t = cp_replay_on ? table_of(cpu, mmu_idx) : NULL;

    if (!t || !t->entries) {
        return;
    }
    for (Entry *e = first_place(t, addr); e->key; e = next_place(t, e)) {
        if (!((e->key ^ key_of(addr)) & mask)) {
            e->prot = 0;
        }
    }
}

bool cp_tlb_range_is_all(vaddr size, unsigned bits)
{
    return bits < UNTAGGED_BITS || size > MAX_FLUSHED_PAGES * TARGET_PAGE_SIZE;
}

/* In a copy, the entries of @table follow. */
typedef struct TableCopy {
    Table table;
    /* Whether TCG passes a flush on, and which kind, depends on these. */
    vaddr large_page_addr, large_page_mask;
    bool dirty;
} TableCopy;

static size_t size_of_entries(const Table *t)
{
    return t->entries ? sizeof(Entry) << t->bits : 0;
}

GBytes *cp_tlb_copy(void)
{
    GByteArray *bytes = g_byte_array_new();
    CPUState *cpu;

    CPU_FOREACH(cpu) {
        for (int i = 0; i < NB_MMU_MODES; i++) {
            TableCopy copy = {
                .table = *table_of(cpu, i),
                .large_page_addr = cpu->neg.tlb.d[i].large_page_addr,
                .large_page_mask = cpu->neg.tlb.d[i].large_page_mask,
                .dirty = cpu->neg.tlb.c.dirty & BIT(i),
            };

            g_byte_array_append(bytes, (void *)&copy, sizeof(copy));
            g_byte_array_append(bytes, (void *)copy.table.entries,
                                size_of_entries(&copy.table));
        }
    }
    return g_byte_array_free_to_bytes(bytes);
}

void cp_tlb_put_back(GBytes *bytes)
{
    const void *next = g_bytes_get_data(bytes, NULL);
    CPUState *cpu;

    CPU_FOREACH(cpu) {
        tlb_flush(cpu);
        for (int i = 0; i < NB_MMU_MODES; i++) {
            const TableCopy *copy = next;
            size_t size = size_of_entries(&copy->table);
            Table *t = table_of(cpu, i);

            cp_tlb_flush(cpu, i);
            *t = copy->table;
            t->entries = g_memdup2(copy + 1, size);
            cpu->neg.tlb.d[i].large_page_addr = copy->large_page_addr;
            cpu->neg.tlb.d[i].large_page_mask = copy->large_page_mask;
            cpu->neg.tlb.c.dirty |= copy->dirty << i;
            next += sizeof(*copy) + size;
        }
    }
}

/* The blocks of this page may be chained, and then do not look it up. */
void cp_tlb_fetch_again(CPUState *cpu)
{
    if (cp_tlb_on) {
        tlb_vaddr_to_host(cpu_env(cpu), cpu->cc->get_pc(cpu), MMU_INST_FETCH,
                          cpu_mmu_index(cpu, true));
    }
}

/* For the same reason, the page of the running code stays. */
static void make_room(CPUState *cpu, int mmu_idx)
{
    Table *t = table_of(cpu, mmu_idx);
    Entry running = *find(t, cpu->cc->get_pc(cpu));

    cp_tlb_flush(cpu, mmu_idx);
    cp_tcg_tlb_empty(cpu, mmu_idx);
    if (running.key) {
        put(t, running);
    }
}

void cp_tlb_keep(CPUState *cpu, int mmu_idx, vaddr addr,
                 const CPUTLBEntryFull *full)
{
    Table *t = table_of(cpu, mmu_idx);

    /* QEMU walks for each access to such a page, in a replay as well. */
    if (full->lg_page_size < TARGET_PAGE_BITS) {
        return;
    }
    if (t->pages == MAX_PAGES) {
        make_room(cpu, mmu_idx);
    }
    put(t, (Entry) {
        .key = key_of(addr),
        .phys_addr = full->phys_addr & TARGET_PAGE_MASK,
        .attrs = full->attrs,
        .prot = full->prot,
        .lg_page_size = full->lg_page_size,
        .tlb_fill_flags = full->tlb_fill_flags,
        .extra = full->extra,
    });
}

bool cp_tlb_find(CPUState *cpu, int mmu_idx, vaddr addr, MMUAccessType access,
                 CPUTLBEntryFull *full)
{
    Table *t = table_of(cpu, mmu_idx);
    const Entry *entry = t->entries ? find(t, addr) : NULL;
    size_t size;

    if (!entry || !(entry->prot & (1 << access))) {
        return false;
    }
    /* QEMU would wait for the next flush, which may be seconds away. */
    size = cp_tcg_tlb_size(cpu, mmu_idx);
    if (++t->refills > size && size < SLACK * t->pages) {
        cp_tcg_tlb_grow(cpu, mmu_idx);
        t->refills = 0;
    }
    *full = (CPUTLBEntryFull) {
        .phys_addr = entry->phys_addr,
        .attrs = entry->attrs,
        .prot = entry->prot,
        .lg_page_size = entry->lg_page_size,
        .tlb_fill_flags = entry->tlb_fill_flags,
        .extra = entry->extra,
    };
    return true;
}
