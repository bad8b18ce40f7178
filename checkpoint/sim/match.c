/*
 * Comparing the pages that changed between two checkpoints with the VM's
 *
 * Halted and spinning CPUs repeat their registers, so memory has to say which
 * time is meant.  That may be asked every few instructions.  So a page that has
 * failed keeps a witness, the word that was wrong, and until that is right
 * nothing else is looked at.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "exec/address-spaces.h"
#include "exec/memory.h"
#include "hw/core/cpu.h"
#include "internal.h"

#define PAGE_WORDS (CP_BLOCK_SIZE / sizeof(uint64_t))
#define SAMPLE_PAGES 64
/* Of a sample, one in this many may differ, or still be as at the start. */
#define DIFFERING_ONE_IN 4
#define UNTOUCHED_ONE_IN 32
/* A spinning guest's pages are looked up anew only every so many times. */
#define TRANSLATE_EVERY 1024
#define TABLES_MAX 65536

typedef struct Page {
    uint64_t physical;
    uint64_t virtual; /* if @mapped */
    CpRef before, after;
    bool mapped; /* for the user-mode program that the vCPU is in */
    bool table; /* a page table; accelerators differ in its accessed bits */

    const uint64_t *host; /* in this VM; NULL if nowhere */
    unsigned witness;
    uint64_t expected; /* of the witness, if @failed */
    bool failed;
} Page;

struct CpMatch {
    CpRun *run;
    CPUState *cpu;
    const CpVcpu *end;

    /* Set up by the first comparison */
    GArray *pages; /* by physical address */
    unsigned next; /* the page that failed last */
    GArray *sample;
    uint64_t comparisons;

    /* Only within prepare() */
    const CpMapping *mapping;
    GHashTable *maps; /* a RAM block's name -> its CpMap at the end */
    unsigned tables;
};

CpMatch *cp_match_new(CpRun *run, CPUState *cpu, const CpVcpu *end)
{
    CpMatch *match = g_new(CpMatch, 1);

    *match = (CpMatch) { .run = run, .cpu = cpu, .end = end };
    return match;
}

void cp_match_free(CpMatch *match)
{
    if (match->pages) {
        g_array_unref(match->pages);
        g_array_unref(match->sample);
    }
    g_free(match);
}

static const uint64_t *host_page(uint64_t physical)
{
    hwaddr offset, size = CP_BLOCK_SIZE;
    MemoryRegion *mr;

    RCU_READ_LOCK_GUARD();
    mr = address_space_translate(&address_space_memory, physical, &offset,
                                 &size, false, MEMTXATTRS_UNSPECIFIED);
    return memory_region_is_ram(mr) && size == CP_BLOCK_SIZE
           ? memory_region_get_ram_ptr(mr) + offset : NULL;
}

static bool add_change(void *opaque, uint64_t block, uint64_t count, CpRef a,
                       CpRef b, Error **errp)
{
    CpMatch *match = opaque;
    const CpMapping *m = match->mapping;
    uint64_t at = block * CP_BLOCK_SIZE - m->offset;
    Page page = { .physical = m->address + at, .before = a, .after = b };

    if (at < m->size) {
        page.host = host_page(page.physical);
        g_array_append_val(match->pages, page);
    }
    return true;
}

static bool find_changes(CpMatch *match, Error **errp)
{
    CpRun *run = match->run;

    for (CpMappingList *l = run->machine->memory; l; l = l->next) {
        g_autofree char *name = g_strconcat(CP_RAM_PREFIX, l->value->block,
                                            NULL);
        const CpMapRoot *a = cp_manifest_map(run->from, name, NULL);
        const CpMapRoot *b = cp_manifest_map(run->to, name, NULL);

        match->mapping = l->value;
        if (!l->value->main || !a || !b) {
            continue;
        }
        if (!cp_map_diff(run->store, *a, *b, add_change, match, errp)) {
            return false;
        }
        g_hash_table_insert(match->maps, l->value->block,
                            cp_map_open(run->store, *b));
    }
    return true;
}

/* The changed pages from @physical on */
static Page *pages_from(CpMatch *match, uint64_t physical, Page **end)
{
    Page *low = (Page *)match->pages->data;
    Page *high = *end = low + match->pages->len;

    while (low < high) {
        Page *middle = low + (high - low) / 2;

        if (middle->physical < physical) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

static bool read_table(void *opaque, uint64_t address, void *table, size_t size,
                       Error **errp)
{
    CpMatch *match = opaque;
    uint64_t physical = ROUND_DOWN(address, CP_BLOCK_SIZE);
    Page *end, *page = pages_from(match, physical, &end);
    uint8_t data[CP_BLOCK_SIZE];

    if (page < end && page->physical == physical) {
        page->table = true;
    }
    if (++match->tables > TABLES_MAX) {
        return true;
    }
    for (CpMappingList *l = match->run->machine->memory; l; l = l->next) {
        CpMap *map = g_hash_table_lookup(match->maps, l->value->block);
        uint64_t at = physical - l->value->address;

        if (map && at < l->value->size) {
            if (!cp_map_read(map, (l->value->offset + at) / CP_BLOCK_SIZE, 1,
                             data, errp)) {
                return false;
            }
            memcpy(table, data + (address - physical), size);
        }
    }
    return true;
}

static void note_mapping(void *opaque, uint64_t virtual, uint64_t physical,
                         uint64_t size, bool user)
{
    Page *end, *page = pages_from(opaque, physical, &end);

    for (; user && page < end && page->physical - physical < size; page++) {
        page->mapped = true;
        page->virtual = virtual + (page->physical - physical);
    }
}

/* In user mode, sample the program's pages: the kernel's are full of times. */
static void take_sample(CpMatch *match, bool in_program)
{
    g_autoptr(GPtrArray) eligible = g_ptr_array_new();

    FOR_EACH_ELEMENT(Page, page, match->pages) {
        page->mapped &= in_program;
        if (!page->table && page->mapped == in_program) {
            g_ptr_array_add(eligible, page);
        }
    }
    for (uint64_t i = 0, n = MIN(eligible->len, SAMPLE_PAGES); i < n; i++) {
        g_array_append_vals(match->sample,
                            eligible->pdata[i * eligible->len / n], 1);
    }
}

/* Find the pages only once they are needed: many runs never get this far. */
static bool prepare(CpMatch *match)
{
    const CpMmu *mmu = &match->end->mmu;
    Error **errp = &match->run->err;

    if (match->pages) {
        return !*errp;
    }
    match->pages = g_array_new(false, false, sizeof(Page));
    match->sample = g_array_new(false, false, sizeof(Page));
    match->maps = g_hash_table_new_full(g_str_hash, g_str_equal, NULL,
                                        (GDestroyNotify)cp_map_free);
    if (find_changes(match, errp)) {
        cp_paging_walk(cp_arch, mmu, read_table, note_mapping, match, errp);
    }
    g_hash_table_unref(match->maps);
    take_sample(match, cp_paging_on(cp_arch, mmu) &&
                       (mmu->mode & CP_MODE_PRIVILEGE) == CP_MODE_PRIVILEGE);
    return !*errp;
}

static bool still_fails(const Page *page)
{
    return !page->host ||
           (page->failed && page->host[page->witness] != page->expected);
}

static bool read_page(CpMatch *match, CpRef ref, uint64_t *data)
{
    return !match->run->err &&
           cp_store_read_blocks(match->run->store, &ref, 1, data,
                                &match->run->err);
}

static bool agrees(CpMatch *match, Page *page)
{
    uint64_t data[PAGE_WORDS];

    if (still_fails(page) || !read_page(match, page->after, data)) {
        return false;
    }
    /* Begin after the last witness: a counter that wraps makes a poor one. */
    for (unsigned n = 1; n <= PAGE_WORDS; n++) {
        unsigned i = (page->witness + n) % PAGE_WORDS;

        if (page->host[i] != data[i]) {
            page->failed = true;
            page->witness = i;
            page->expected = data[i];
            return false;
        }
    }
    return true;
}

bool cp_match_all(CpMatch *match)
{
    if (!prepare(match)) {
        return false;
    }
    for (unsigned n = 0; n < match->pages->len; n++) {
        Page *page = &g_array_index(match->pages, Page, match->next);

        if (!page->table && !agrees(match, page)) {
            return false;
        }
        match->next = (match->next + 1) % match->pages->len;
    }
    return true;
}

/* The guest may have given the program other pages this time. */
static void translate(CpMatch *match)
{
    FOR_EACH_ELEMENT(Page, page, match->sample) {
        hwaddr physical;

        if (page->mapped) {
            physical = cpu_get_phys_page_debug(match->cpu, page->virtual);
            page->host = physical == -1 ? NULL : host_page(physical);
        }
    }
}

static bool untouched(CpMatch *match, Page *page)
{
    uint64_t data[PAGE_WORDS];

    return !page->host || (read_page(match, page->before, data) &&
                           !memcmp(data, page->host, CP_BLOCK_SIZE));
}

double cp_match_most(CpMatch *match)
{
    unsigned size, failing = 0, differing = 0, as_before = 0;
    Page *sample;

    if (!prepare(match)) {
        return -1;
    }
    sample = (Page *)match->sample->data;
    size = match->sample->len;
    if (match->comparisons++ < TRANSLATE_EVERY ||
        match->comparisons % TRANSLATE_EVERY == 0) {
        translate(match);
    }
    for (unsigned i = 0; i < size; i++) {
        if (still_fails(&sample[i]) && ++failing > size / DIFFERING_ONE_IN) {
            return -1;
        }
    }
    /* Pages known to fail come first: they may spare us reading the others. */
    for (unsigned i = 0; i < size; i++) {
        if (still_fails(&sample[i]) && untouched(match, &sample[i]) &&
            ++as_before > size / UNTOUCHED_ONE_IN) {
            return -1;
        }
    }
    for (unsigned i = 0; i < size; i++) {
        bool counted = still_fails(&sample[i]);

        if (!agrees(match, &sample[i])) {
            differing++;
            as_before += !counted && untouched(match, &sample[i]);
        }
    }
    if (match->run->err || differing > size / DIFFERING_ONE_IN ||
        as_before > size / UNTOUCHED_ONE_IN) {
        return -1;
    }
    return size ? 1 - (double)differing / size : 1;
}
