/*
 * Finding the pages of the task that a vCPU runs
 *
 * Only RAM is read, so nothing here has an effect that the guest could see.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "exec/address-spaces.h"
#include "exec/memory.h"
#include "qemu/xxhash.h"
#include "internal.h"

#define PAGE CP_BLOCK_SIZE
/* A guest could link the same empty tables millions of times. */
#define TABLES_PER_SEARCH 64
/* Its entries cover 1 GiB or more, so Linux never merges them into a page. */
#define ANCHOR_LEVEL 2

typedef struct Search {
    const CpTree *tree;
    uint64_t below;
    int tables_left;
    CpUserPage *page;
} Search;

/* NULL unless all @size bytes are in RAM. */
static const uint8_t *in_ram(hwaddr address, hwaddr size)
{
    hwaddr offset, found = size;
    MemoryRegion *region = address_space_translate(
        &address_space_memory, address, &offset, &found, false,
        MEMTXATTRS_UNSPECIFIED);

    if (found < size || !memory_region_is_ram(region) ||
        memory_region_is_ram_device(region)) {
        return NULL;
    }
    return memory_region_get_ram_ptr(region) + offset;
}

const uint8_t *cp_ram_page(uint64_t address)
{
    return in_ram(ROUND_DOWN(address, PAGE), PAGE);
}

static bool search_table(Search *search, hwaddr address, int level,
                         uint64_t start)
{
    const CpTree *tree = search->tree;
    int shift = cp_tree_shift(tree, level);
    int entries = cp_tree_entries(tree, level);
    const uint8_t *table = search->tables_left-- > 0
                           ? in_ram(address, entries * sizeof(uint64_t)) : NULL;
    int last = MIN((search->below - 1 - start) >> shift, entries - 1);
    CpUserPage *page = search->page;

    for (int i = last; table && i >= 0; i--) {
        uint64_t bits = ldq_le_p(table + i * sizeof(bits));
        uint64_t virtual = start + ((uint64_t)i << shift);
        CpTreeEntry entry;

        /* Most are empty, and a simulation searches at each switch of tasks. */
        if (!bits) {
            continue;
        }
        entry = cp_arch->decode(bits, level, virtual);
        if (!entry.present || !entry.user) {
            continue;
        }
        if (level >= MIN(ANCHOR_LEVEL, cp_tree_top_level(tree))) {
            page->anchor = address + i * sizeof(bits);
        }
        if (cp_tree_maps_page(tree, level, entry)) {
            page->virtual = MIN(virtual + BIT_ULL(shift), search->below) - PAGE;
            page->data = cp_ram_page(ROUND_DOWN(entry.target, BIT_ULL(shift)) +
                                     page->virtual - virtual);
            page->tables = 0;
            return true;
        }
        if (search_table(search, entry.target, level - 1, virtual)) {
            page->tables = qemu_xxhash64_4(page->tables, entry.target, 0, 0);
            return true;
        }
    }
    return false;
}

bool cp_vcpu_user_page(CPUState *cpu, uint64_t below, CpUserPage *page)
{
    CpMmu mmu = cp_vcpu_mmu(cpu);
    CpTree trees[CP_TREES_MAX];
    Search search = {
        .tree = trees, .tables_left = TABLES_PER_SEARCH, .page = page
    };

    if (!below || !(mmu.mode & CP_MODE_64_BIT) ||
        !cp_arch->trees(&mmu, trees)) {
        return false;
    }
    search.below = MIN(below, BIT_ULL(trees->address_bits - trees->split));
    return search_table(&search, trees->root, cp_tree_top_level(trees), 0);
}

uint64_t cp_anchor_read(uint64_t anchor)
{
    const uint8_t *entry = in_ram(ROUND_DOWN(anchor, sizeof(uint64_t)),
                                  sizeof(uint64_t));

    return entry ? cp_arch->decode(ldq_le_p(entry), ANCHOR_LEVEL, 0).target : 0;
}
