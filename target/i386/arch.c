/*
 * The page tables of x86
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/target/arch.h"
#include "elf.h"
#include "qemu/bitops.h"

#define PAGE_BITS 12

#define CR0_PAGING BIT_ULL(31)
#define CR4_LARGE_PAGES BIT_ULL(4)
#define CR4_PAE BIT_ULL(5)
#define CR4_FIVE_LEVELS BIT_ULL(12)

#define ENTRY_PRESENT BIT_ULL(0)
#define ENTRY_USER BIT_ULL(2)
#define ENTRY_LARGE BIT_ULL(7)
#define ENTRY_ADDRESS MAKE_64BIT_MASK(PAGE_BITS, 40)

static int trees(const CpMmu *mmu, CpTree *tree)
{
    *tree = (CpTree) {
        .root = mmu->page_table & ENTRY_ADDRESS,
        .address_bits = 32,
        .page_bits = PAGE_BITS,
        .index_bits = 9,
        .entry_size = 8,
    };
    if (mmu->mode & CP_MODE_64_BIT) {
        tree->address_bits = mmu->features & CR4_FIVE_LEVELS ? 57 : 48;
        tree->split = true;
        tree->largest = 2;
    } else if (mmu->features & CR4_PAE) {
        tree->root = mmu->page_table & MAKE_64BIT_MASK(5, 27);
        tree->largest = 1;
    } else {
        tree->index_bits = 10;
        tree->entry_size = 4;
        tree->largest = !!(mmu->features & CR4_LARGE_PAGES);
    }
    return !!(mmu->control & CR0_PAGING);
}

static CpTreeEntry decode(uint64_t entry, int level, uint64_t virtual)
{
    return (CpTreeEntry) {
        .target = entry & ENTRY_ADDRESS,
        .present = entry & ENTRY_PRESENT,
        .is_page = entry & ENTRY_LARGE,
        .user = entry & ENTRY_USER,
    };
}

const CpArch cp_arch_x86_64 = {
    .name = "x86_64",
    .regs = 16,
    .elf_machine_32 = EM_386,
    .elf_machine_64 = EM_X86_64,
    .trees = trees,
    .decode = decode,
};
