/*
 * The page tables of 64-bit Arm
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/target/arch.h"
#include "elf.h"
#include "qemu/bitops.h"

/* TCR has these fields twice: for TTBR0, and this much higher for TTBR1. */
#define TCR_UPPER_SHIFT 16
#define TCR_UNUSED_BITS(tcr) extract64(tcr, 0, 6)
#define TCR_DISABLED BIT_ULL(7)
#define TCR_GRANULE(tcr) extract64(tcr, 14, 2)

#define ENTRY_SIZE_BITS 3
#define ENTRY_VALID BIT_ULL(0)
#define ENTRY_NO_BLOCK BIT_ULL(1)
#define ENTRY_USER BIT_ULL(6)
/* The machine has no memory that would need more bits. */
#define ADDRESS_BITS 48
#define ENTRY_ADDRESS MAKE_64BIT_MASK(12, ADDRESS_BITS - 12)

static CpTree tree_of(uint64_t ttbr, uint64_t tcr, bool upper)
{
    /* The two halves number the sizes of pages differently. */
    static const int page_bits[2][4] = {
        { 12, 16, 14, 12 }, { 12, 14, 12, 16 }
    };
    CpTree tree = {
        .address_bits = CLAMP(64 - TCR_UNUSED_BITS(tcr), 17, 52),
        .page_bits = page_bits[upper][TCR_GRANULE(tcr)],
        .entry_size = 1 << ENTRY_SIZE_BITS,
        .largest = 3,
    };
    uint64_t root_size;

    tree.index_bits = tree.page_bits - ENTRY_SIZE_BITS;
    tree.start = upper ? -BIT_ULL(tree.address_bits) : 0;
    root_size = cp_tree_entries(&tree, cp_tree_top_level(&tree)) *
                tree.entry_size;
    tree.root = ROUND_DOWN(extract64(ttbr, 0, ADDRESS_BITS), root_size);
    return tree;
}

static int trees(const CpMmu *mmu, CpTree *trees)
{
    uint64_t upper_tcr = mmu->features >> TCR_UPPER_SHIFT;

    if (!mmu->features) {
        return 0;
    }
    trees[0] = tree_of(mmu->page_table, mmu->features, false);
    trees[1] = tree_of(mmu->upper_table, upper_tcr, true);
    return upper_tcr & TCR_DISABLED ? 1 : 2;
}

static CpTreeEntry decode(uint64_t entry, int level, uint64_t virtual)
{
    bool is_page = level == 0 || !(entry & ENTRY_NO_BLOCK);

    return (CpTreeEntry) {
        .target = entry & ENTRY_ADDRESS,
        .present = (entry & ENTRY_VALID) &&
                   (level > 0 || (entry & ENTRY_NO_BLOCK)),
        .is_page = is_page,
        .user = !is_page || (entry & ENTRY_USER),
    };
}

const CpArch cp_arch_aarch64 = {
    .name = "aarch64",
    .regs = 32,
    .elf_machine_32 = EM_AARCH64,
    .elf_machine_64 = EM_AARCH64,
    .trees = trees,
    .decode = decode,
};
