/*
 * Memory that the guest has excluded from checkpoints, or wants left alone
 *
 * A region is runs of whole pages, and scraps of the pages at its two ends.
 * Captures and loads skip the pages.  Scraps are saved, and put right after a
 * load.
 *
 * The table is the guest's, and is saved with it.  So it holds guest-physical
 * addresses, and is checked wherever it is used.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <xxhash.h>
#include "checkpoint/replay.h"
#include "cp/checkpoint/engine/load.h"
#include "cp/guest/port.h"
#include "exec/address-spaces.h"
#include "exec/ram_addr.h"
#include "migration/vmstate.h"
#include "qemu/bitmap.h"
#include "system/hostmem.h"
#include "regions.h"

typedef struct Region {
    uint64_t key;
    uint64_t scraps[CP_PORT_MAX_FRAGMENTS]; /* 0 where unused */
    uint32_t runs;
    bool persistent;
} Region;

struct CpRegions {
    uint32_t count;
    Region regions[CP_PORT_MAX_REGIONS];
    Region next; /* as far as the guest has described it */
    bool overflow;
    uint32_t run_count;
    uint64_t *runs; /* of each region in turn, then of @next */
};

/* Pages by their number among all RAM, made anew when what they came from is */
typedef struct PageSet {
    uint64_t source;
    unsigned long *pages;
} PageSet;

typedef struct Scrap {
    hwaddr address;
    GBytes *bytes;
} Scrap;

static CpRegions table;

#define FOR_EACH_REGION(r, runs_of_r) \
    for (Region *r = (runs_of_r = table.runs, table.regions); \
         r < table.regions + table.count; runs_of_r += r++->runs)

static uint64_t run_pages(uint64_t run)
{
    return extract64(run, 0, CP_PORT_PAGES_BITS);
}

static hwaddr run_address(uint64_t run)
{
    return (run >> CP_PORT_PAGES_BITS) * CP_PORT_PAGE;
}

/* Among all RAM; RAM_ADDR_INVALID unless the whole range is main memory. */
static ram_addr_t locate(hwaddr address, hwaddr size)
{
    hwaddr offset, found = size;
    MemoryRegion *mr;

    RCU_READ_LOCK_GUARD();
    mr = address_space_translate(&address_space_memory, address, &offset,
                                 &found, true, MEMTXATTRS_UNSPECIFIED);
    return size && found == size && memory_region_is_ram(mr) &&
           object_dynamic_cast(mr->owner, TYPE_MEMORY_BACKEND) &&
           qemu_ram_is_migratable(mr->ram_block) &&
           (offset - address) % CP_PORT_PAGE == 0
           ? memory_region_get_ram_addr(mr) + offset : RAM_ADDR_INVALID;
}

static ram_addr_t locate_run(uint64_t run)
{
    return locate(run_address(run), run_pages(run) * CP_PORT_PAGE);
}

/* 0 if it is unused, or not in main memory. */
static size_t scrap_size(uint64_t scrap)
{
    size_t size = extract64(scrap, 0, CP_PORT_BYTES_BITS);

    return locate(scrap >> CP_PORT_BYTES_BITS, size) == RAM_ADDR_INVALID
           ? 0 : size;
}

static uint64_t page_limit(void)
{
    uint64_t limit = 0;
    RAMBlock *rb;

    RCU_READ_LOCK_GUARD();
    RAMBLOCK_FOREACH(rb) {
        limit = MAX(limit, (rb->offset + rb->max_length) / CP_PORT_PAGE);
    }
    return limit;
}

/* Regions overlap while one replaces another, but need no more than this. */
static bool within_budget(void)
{
    uint64_t pages = 0;

    for (uint32_t i = 0; i < table.run_count; i++) {
        pages += run_pages(table.runs[i]);
    }
    return pages <= 2 * page_limit();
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
    table.run_count -= table.next.runs;
    table.next = (Region) { .key = key };
    table.overflow = false;
}

void cp_regions_add_pages(uint64_t value)
{
    table.overflow |= table.run_count == CP_PORT_MAX_RUNS;
    if (!table.overflow) {
        table.runs[table.run_count++] = value;
        table.next.runs++;
    }
}

void cp_regions_add_bytes(uint64_t value)
{
    uint64_t *scraps = table.next.scraps;

    table.overflow |= scraps[1] != 0;
    scraps[scraps[0] != 0] = value;
}

/* The reset of a load unplugs virtio-mem's memory, and so empties it. */
static bool survives_reset(uint64_t run)
{
    hwaddr offset, size = CP_PORT_PAGE;

    RCU_READ_LOCK_GUARD();
    return !memory_region_has_ram_discard_manager(
        address_space_translate(&address_space_memory, run_address(run),
                                &offset, &size, true, MEMTXATTRS_UNSPECIFIED));
}

static int check_new(const Region *r, const uint64_t *runs, bool persistent)
{
    if (table.overflow || table.count == CP_PORT_MAX_REGIONS) {
        return CP_PORT_TOO_MANY;
    }
    for (int i = 0; i < CP_PORT_MAX_FRAGMENTS; i++) {
        if (r->scraps[i] && !scrap_size(r->scraps[i])) {
            return CP_PORT_NOT_RAM;
        }
    }
    for (uint32_t i = 0; i < r->runs; i++) {
        if (locate_run(runs[i]) == RAM_ADDR_INVALID ||
            (persistent && !survives_reset(runs[i]))) {
            return CP_PORT_NOT_RAM;
        }
    }
    return within_budget() ? CP_PORT_DONE : CP_PORT_TOO_MANY;
}

int cp_regions_finish(bool persistent)
{
    Region *r = &table.next;
    const uint64_t *runs = table.runs + table.run_count - r->runs;
    int status = check_new(r, runs, persistent);

    if (status == CP_PORT_DONE) {
        r->persistent = persistent;
        /* The next checkpoint has zeros there, whatever the last had. */
        for (uint32_t i = 0; !persistent && i < r->runs; i++) {
            cpu_physical_memory_set_dirty_range(locate_run(runs[i]),
                                                run_pages(runs[i]) *
                                                CP_PORT_PAGE,
                                                1 << DIRTY_MEMORY_CHECKPOINT);
        }
        table.regions[table.count++] = *r;
        r->runs = 0;
    }
    cp_regions_begin(0);
    return status;
}

void cp_regions_drop(uint64_t key)
{
    uint64_t mask = (uint32_t)key ? UINT64_MAX : UINT64_MAX << 32;
    uint32_t count = 0, from = 0, to = 0;

    for (uint32_t i = 0; i < table.count; i++) {
        Region r = table.regions[i];

        if ((r.key & mask) != key) {
            memmove(table.runs + to, table.runs + from,
                    r.runs * sizeof(*table.runs));
            table.regions[count++] = r;
            to += r.runs;
        }
        from += r.runs;
    }
    memmove(table.runs + to, table.runs + from,
            table.next.runs * sizeof(*table.runs));
    table.count = count;
    table.run_count = to + table.next.runs;
}

static uint64_t identity(const Region *r, const uint64_t *runs)
{
    return XXH3_64bits_withSeed(runs, r->runs * sizeof(*runs),
                                XXH3_64bits_withSeed(r->scraps,
                                                     sizeof(r->scraps),
                                                     r->key));
}

/* A persistent one of @described, or if that is NULL an excluded one? */
static bool is_chosen(const Region *r, const uint64_t *runs,
                      const uint64List *described)
{
    uint64_t id = r->persistent && described ? identity(r, runs) : 0;

    /* A replay must find all that its recording had. */
    if (!described) {
        return !r->persistent && !cp_replay_on;
    }
    while (described && described->value != id) {
        described = described->next;
    }
    return r->persistent && described;
}

/* The block's part of the chosen regions' pages; NULL if none is chosen. */
static const unsigned long *pages_of(PageSet *set, const uint64List *described,
                                     const CpRamBlock *block)
{
    uint64_t source = 0;
    const uint64_t *runs;

    FOR_EACH_REGION(r, runs) {
        if (is_chosen(r, runs, described)) {
            source = 3 * source + identity(r, runs) + ram_list.version;
        }
    }
    if (source != set->source) {
        g_free(set->pages);
        *set = (PageSet) { source, source ? bitmap_new(page_limit()) : NULL };
        FOR_EACH_REGION(r, runs) {
            uint32_t count = is_chosen(r, runs, described) ? r->runs : 0;

            for (uint32_t i = 0; set->pages && i < count; i++) {
                ram_addr_t at = locate_run(runs[i]);

                if (at != RAM_ADDR_INVALID) {
                    bitmap_set(set->pages, at / CP_PORT_PAGE,
                               run_pages(runs[i]));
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
    const uint64_t *runs;

    FOR_EACH_REGION(r, runs) {
        if (r->persistent) {
            QAPI_LIST_PREPEND(described, identity(r, runs));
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

typedef struct ScrapLoad {
    const uint64List *described;
    GArray *kept; /* of Scrap */
} ScrapLoad;

static void *scraps_check(CpLoad *load, Error **errp)
{
    ScrapLoad *sl = g_new(ScrapLoad, 1);

    *sl = (ScrapLoad) {
        load->machine->persistent, g_array_new(false, false, sizeof(Scrap))
    };
    return sl;
}

/* Those of the chosen regions: as they are now, or if excluded as zeros. */
static void list_scraps(GArray *scraps, const uint64List *described)
{
    const uint64_t *runs;

    FOR_EACH_REGION(r, runs) {
        for (int i = 0; i < CP_PORT_MAX_FRAGMENTS; i++) {
            hwaddr address = r->scraps[i] >> CP_PORT_BYTES_BITS;
            size_t size = scrap_size(r->scraps[i]);

            if (size && is_chosen(r, runs, described)) {
                void *data = g_malloc0(size);
                Scrap scrap = { address, g_bytes_new_take(data, size) };

                if (described) {
                    cpu_physical_memory_read(address, data, size);
                }
                g_array_append_val(scraps, scrap);
            }
        }
    }
}

static bool scraps_apply(void *opaque, Error **errp)
{
    ScrapLoad *sl = opaque;

    if (sl->described) {
        list_scraps(sl->kept, sl->described);
    }
    return true;
}

static void scraps_end(void *opaque, bool loaded)
{
    ScrapLoad *sl = opaque;

    if (loaded) {
        list_scraps(sl->kept, NULL);
    }
    for (unsigned i = 0; i < sl->kept->len; i++) {
        Scrap *scrap = &g_array_index(sl->kept, Scrap, i);

        if (loaded) {
            cpu_physical_memory_write(scrap->address,
                                      g_bytes_get_data(scrap->bytes, NULL),
                                      g_bytes_get_size(scrap->bytes));
        }
        g_bytes_unref(scrap->bytes);
    }
    g_array_unref(sl->kept);
    g_free(sl);
}

const CpLoadOps cp_load_scraps = {
    .check = scraps_check,
    .apply = scraps_apply,
    .end = scraps_end,
};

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
    uint64_t runs = table.next.runs;

    for (uint32_t i = 0; i < table.count; i++) {
        runs += table.regions[i].runs;
    }
    if (runs != table.run_count) {
        cp_regions_reset();
        return -EINVAL;
    }
    return 0;
}

static const VMStateDescription vmstate_region = {
    .name = "checkpoint-port/region",
    .fields = (const VMStateField[]) {
        VMSTATE_UINT64(key, Region),
        VMSTATE_UINT64_ARRAY(scraps, Region, CP_PORT_MAX_FRAGMENTS),
        VMSTATE_UINT32(runs, Region),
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
