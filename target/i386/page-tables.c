/*
 * Walking a guest's x86 page tables
 *
 * A table is followed only from the first entry that leads to it.  Linux links
 * some tables thousands of times, and a hostile guest could do far worse.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/target/target.h"
#include "qemu/bitops.h"
#include "qemu/bswap.h"

#define PAGE_BITS 12

#define CR0_PAGING BIT_ULL(31)
#define CR4_LARGE_PAGES BIT_ULL(4)
#define CR4_PAE BIT_ULL(5)
#define CR4_FIVE_LEVELS BIT_ULL(12)

#define ENTRY_PRESENT BIT_ULL(0)
#define ENTRY_USER BIT_ULL(2)
#define ENTRY_LARGE BIT_ULL(7)
#define ENTRY_ADDRESS MAKE_64BIT_MASK(PAGE_BITS, 40)

typedef struct Walk {
    CpTableFunc *read_table;
    CpPageFunc *visit;
    void *opaque;
    int entry_size;
    int index_bits;
    int address_bits;
    int largest; /* the highest level that may map a page; the lowest is 0 */
    GHashTable *seen; /* a table's address, plus its level */
} Walk;

bool cp_paging_on(const CpVcpu *vcpu)
{
    return vcpu->mmu_mode & CR0_PAGING;
}

static bool walk_table(Walk *walk, uint64_t address, int level, uint64_t start,
                       Error **errp)
{
    int shift = PAGE_BITS + level * walk->index_bits;
    int entries = 1 << MIN(walk->index_bits, walk->address_bits - shift);
    uint64_t span = 1ULL << shift;
    uint8_t table[1 << PAGE_BITS] = {};

    if (!g_hash_table_add(walk->seen, GSIZE_TO_POINTER(address + level))) {
        return true;
    }
    if (!walk->read_table(walk->opaque, address, table,
                          entries * walk->entry_size, errp)) {
        return false;
    }
    for (int i = 0; i < entries; i++) {
        uint64_t entry = ldn_le_p(table + i * walk->entry_size,
                                  walk->entry_size);
        uint64_t target = entry & ENTRY_ADDRESS;
        uint64_t virtual = start + i * span;

        if (!(entry & ENTRY_PRESENT)) {
            continue;
        }
        if (level == 0 || (level <= walk->largest && (entry & ENTRY_LARGE))) {
            if (walk->address_bits > 32) {
                virtual = sextract64(virtual, 0, walk->address_bits);
            }
            walk->visit(walk->opaque, virtual, ROUND_DOWN(target, span), span,
                        entry & ENTRY_USER);
        } else if (!walk_table(walk, target, level - 1, virtual, errp)) {
            return false;
        }
    }
    return true;
}

bool cp_paging_walk(const CpVcpu *vcpu, CpTableFunc *read_table,
                    CpPageFunc *visit, void *opaque, Error **errp)
{
    g_autoptr(GHashTable) seen = g_hash_table_new(NULL, NULL);
    Walk walk = {
        .read_table = read_table,
        .visit = visit,
        .opaque = opaque,
        .entry_size = 8,
        .index_bits = 9,
        .address_bits = 32,
        .seen = seen,
    };
    uint64_t root = vcpu->page_table & ENTRY_ADDRESS;
    int levels;

    if (vcpu->mode & CP_MODE_64_BIT) {
        walk.address_bits = vcpu->mmu_features & CR4_FIVE_LEVELS ? 57 : 48;
        walk.largest = 2;
    } else if (vcpu->mmu_features & CR4_PAE) {
        walk.largest = 1;
        root = vcpu->page_table & MAKE_64BIT_MASK(5, 27);
    } else {
        walk.entry_size = 4;
        walk.index_bits = 10;
        walk.largest = !!(vcpu->mmu_features & CR4_LARGE_PAGES);
    }
    levels = DIV_ROUND_UP(walk.address_bits - PAGE_BITS, walk.index_bits);
    return walk_table(&walk, root, levels - 1, 0, errp);
}
