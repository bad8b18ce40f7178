/*
 * Memory that the guest has excluded from checkpoints, or wants left alone
 *
 * A region is runs of whole pages, and a fragment of a page at either end.
 * Captures and loads skip the whole pages; fragments.c sees to the rest.
 *
 * The table is the guest's, and is saved with it.  So it has guest-physical
 * addresses, and is checked wherever it is used.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <xxhash.h>
#include "cp/guest/port.h"
#include "exec/memory.h"
#include "migration/vmstate.h"
#include "qemu/bitmap.h"
#include "system/replay.h"
#include "regions.h"

typedef struct Region {
    uint64_t key;
    uint64_t fragments[CP_PORT_MAX_FRAGMENTS]; /* 0 where unused */
    uint32_t run_count;
    bool persistent;
    const uint64_t *runs; /* not saved; it points into the table's */
} Region;

struct CpRegions {
    uint32_t count;
    Region regions[CP_PORT_MAX_REGIONS];
    Region next; /* as far as the guest has described it */
    bool overflow;
    uint32_t run_count;
    uint64_t *runs; /* of each region in turn, then of @next */
};

/* A cached bitmap of the pages of some regions, by number among all RAM */
typedef struct PageSet {
    uint64_t source; /* a hash of those regions and of the RAM blocks */
    unsigned long *pages;
} PageSet;

static CpRegions table;

#define FOR_EACH_REGION(r) \
    for (Region *r = table.regions; r < table.regions + table.count; r++)

static uint64_t run_pages(uint64_t run)
{
    return extract64(run, 0, CP_PORT_PAGES_BITS);
}

static hwaddr run_address(uint64_t run)
{
    return (run >> CP_PORT_PAGES_BITS) * CP_PORT_PAGE;
}

static ram_addr_t locate_run(uint64_t run)
{
    return cp_ram_locate(run_address(run), run_pages(run) * CP_PORT_PAGE);
}

/* Its size is 0 if it is unused, or not in main memory. */
static CpFragment decode_fragment(uint64_t value)
{
    CpFragment f = {
        .address = value >> CP_PORT_BYTES_BITS,
        .size = extract64(value, 0, CP_PORT_BYTES_BITS),
    };

    return cp_ram_locate(f.address, f.size) == RAM_ADDR_INVALID
           ? (CpFragment) {} : f;
}

/* Regions overlap while one replaces another, so allow twice the RAM. */
static bool within_budget(void)
{
    uint64_t pages = 0;

    for (uint32_t i = 0; i < table.run_count; i++) {
        pages += run_pages(table.runs[i]);
    }
    return pages <= 2 * cp_ram_page_limit();
}

CpRegions *cp_regions_init(void)
{
    table.runs = table.runs ?: g_new(uint64_t, CP_PORT_MAX_RUNS);
    return &table;
}

void cp_regions_reset(void)
{
    table = (CpRegions) { .runs = table.runs };
}

void cp_regions_begin(uint64_t key)
{
    table.run_count -= table.next.run_count;
    table.next = (Region) { .key = key };
    table.overflow = false;
}

void cp_regions_add_pages(uint64_t value)
{
    table.overflow |= table.run_count == CP_PORT_MAX_RUNS;
    if (!table.overflow) {
        table.runs[table.run_count++] = value;
        table.next.run_count++;
    }
}

void cp_regions_add_bytes(uint64_t value)
{
    uint64_t *fragments = table.next.fragments;

    table.overflow |= fragments[1] != 0;
    fragments[fragments[0] ? 1 : 0] = value;
}

static int check_new(const Region *r, bool persistent)
{
    if (table.overflow || table.count == CP_PORT_MAX_REGIONS) {
        return CP_PORT_TOO_MANY;
    }
    for (int i = 0; i < CP_PORT_MAX_FRAGMENTS; i++) {
        if (r->fragments[i] && !decode_fragment(r->fragments[i]).size) {
            return CP_PORT_NOT_RAM;
        }
    }
    for (uint32_t i = 0; i < r->run_count; i++) {
        if (locate_run(r->runs[i]) == RAM_ADDR_INVALID ||
            (persistent && !cp_ram_survives_reset(run_address(r->runs[i])))) {
            return CP_PORT_NOT_RAM;
        }
    }
    return within_budget() ? CP_PORT_DONE : CP_PORT_TOO_MANY;
}

int cp_regions_finish(bool persistent)
{
    Region *r = &table.next;
    int status;

    r->runs = table.runs + table.run_count - r->run_count;
    status = check_new(r, persistent);
    if (status == CP_PORT_DONE) {
        r->persistent = persistent;
        /* The next checkpoint has zeros there, whatever the last had. */
        for (uint32_t i = 0; !persistent && i < r->run_count; i++) {
            cp_ram_log_mark(locate_run(r->runs[i]),
                            run_pages(r->runs[i]) * CP_PORT_PAGE);
        }
        table.regions[table.count++] = *r;
        r->run_count = 0;
    }
    cp_regions_begin(0);
    return status;
}

void cp_regions_drop(uint64_t key)
{
    /* A key whose lower half is 0 stands for all with its upper half. */
    uint64_t mask = (uint32_t)key ? UINT64_MAX : UINT64_MAX << 32;
    const uint64_t *next = table.runs + table.run_count - table.next.run_count;
    uint32_t count = 0, runs = 0;

    FOR_EACH_REGION(r) {
        if ((r->key & mask) != key) {
            r->runs = memmove(table.runs + runs, r->runs,
                              r->run_count * sizeof(*r->runs));
            runs += r->run_count;
            table.regions[count++] = *r;
        }
    }
    memmove(table.runs + runs, next, table.next.run_count * sizeof(*next));
    table.count = count;
    table.run_count = runs + table.next.run_count;
}

static uint64_t identity(const Region *r)
{
    return XXH3_64bits_withSeed(r->runs, r->run_count * sizeof(*r->runs),
                                XXH3_64bits_withSeed(r->fragments,
                                                     sizeof(r->fragments),
                                                     r->key));
}

/* Is it a persistent one of @described, or if that is NULL an excluded one? */
static bool is_chosen(const Region *r, const uint64List *described)
{
    uint64_t id = r->persistent && described ? identity(r) : 0;

    /* A replay must find all that its recording had, so nothing is excluded. */
    if (!described) {
        return !r->persistent && replay_mode == REPLAY_MODE_NONE;
    }
    while (described && described->value != id) {
        described = described->next;
    }
    /* Nor may it bring anything along from another moment. */
    return r->persistent && described && replay_mode != REPLAY_MODE_PLAY;
}

/* The chosen regions' pages, from the block's on; NULL if none is chosen. */
static const unsigned long *pages_of(PageSet *set, const uint64List *described,
                                     const CpRamBlock *block)
{
    uint64_t source = 0;

    FOR_EACH_REGION(r) {
        if (is_chosen(r, described)) {
            /* Any odd factor makes the hash depend on the order. */
            source = 3 * source + identity(r) + cp_ram_generation();
        }
    }
    if (source != set->source) {
        g_free(set->pages);
        set->source = source;
        set->pages = source ? bitmap_new(cp_ram_page_limit()) : NULL;
        FOR_EACH_REGION(r) {
            uint32_t count = is_chosen(r, described) ? r->run_count : 0;

            for (uint32_t i = 0; set->pages && i < count; i++) {
                ram_addr_t at = locate_run(r->runs[i]);

                if (at != RAM_ADDR_INVALID) {
                    bitmap_set(set->pages, at / CP_PORT_PAGE,
                               run_pages(r->runs[i]));
                }
            }
        }
    }
    return set->pages ? set->pages + BIT_WORD(block->first) : NULL;
}

uint64_t cp_regions_move_excluded(const CpRamBlock *block, unsigned long *from,
                                  unsigned long *to)
{
    static PageSet set;
    const unsigned long *excluded = pages_of(&set, NULL, block);
    uint64_t count = 0;

    for (uint64_t i = 0; excluded && i < BITS_TO_LONGS(block->pages); i++) {
        count += ctpopl(from[i] & excluded[i]);
        to[i] |= from[i] & excluded[i];
        from[i] &= ~excluded[i];
    }
    return count;
}

uint64List *cp_regions_describe(void)
{
    uint64List *described = NULL;

    FOR_EACH_REGION(r) {
        if (r->persistent) {
            QAPI_LIST_PREPEND(described, identity(r));
        }
    }
    return described;
}

unsigned long *cp_regions_persistent(const uint64List *described,
                                     const CpRamBlock *block)
{
    static PageSet set;
    const unsigned long *pages = described ? pages_of(&set, described, block)
                                           : NULL;

    return pages ? g_memdup2(pages, BITS_TO_LONGS(block->pages) * sizeof(long))
                 : NULL;
}

void cp_regions_fragments(const uint64List *described, GArray *fragments)
{
    FOR_EACH_REGION(r) {
        for (int i = 0; i < CP_PORT_MAX_FRAGMENTS; i++) {
            CpFragment f = decode_fragment(r->fragments[i]);

            if (f.size && is_chosen(r, described)) {
                g_array_append_val(fragments, f);
            }
        }
    }
}

static bool counts_fit(void *opaque, int version_id)
{
    if (table.count > CP_PORT_MAX_REGIONS ||
        table.run_count > CP_PORT_MAX_RUNS) {
        cp_regions_reset();
        return false;
    }
    return true;
}

static int regions_post_load(void *opaque, int version_id)
{
    uint64_t runs = 0;

    FOR_EACH_REGION(r) {
        r->runs = table.runs + MIN(runs, table.run_count);
        runs += r->run_count;
    }
    if (runs + table.next.run_count != table.run_count) {
        cp_regions_reset();
        return -EINVAL;
    }
    return 0;
}

static const VMStateDescription vmstate_region = {
    .name = "checkpoint-port/region",
    .fields = (const VMStateField[]) {
        VMSTATE_UINT64(key, Region),
        VMSTATE_UINT64_ARRAY(fragments, Region, CP_PORT_MAX_FRAGMENTS),
        VMSTATE_UINT32(run_count, Region),
        VMSTATE_BOOL(persistent, Region),
        VMSTATE_END_OF_LIST()
    }
};

const VMStateDescription vmstate_cp_regions = {
    .name = "checkpoint-port/regions",
    .post_load = regions_post_load,
    .fields = (const VMStateField[]) {
        VMSTATE_UINT32(count, CpRegions),
        VMSTATE_UINT32(run_count, CpRegions),
        VMSTATE_VALIDATE("counts", counts_fit),
        VMSTATE_STRUCT_VARRAY_UINT32(regions, CpRegions, count, 0,
                                     vmstate_region, Region),
        VMSTATE_STRUCT(next, CpRegions, 0, vmstate_region, Region),
        VMSTATE_BOOL(overflow, CpRegions),
        VMSTATE_VARRAY_UINT32(runs, CpRegions, run_count, 0,
                              vmstate_info_uint64, uint64_t),
        VMSTATE_END_OF_LIST()
    }
};
