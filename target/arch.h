/*
 * What a checkpoint's architecture means, for whoever has no VM of it
 *
 * Every emulator and qemu-cp has all architectures' parts of this.  Nothing
 * here needs a lock.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_TARGET_ARCH_H
#define CP_TARGET_ARCH_H

#include "cp/checkpoint/format/format.h"

#define CP_MODE_PRIVILEGE 3 /* the mask; all its bits are set in user mode */
#define CP_MODE_64_BIT 4

/* How a vCPU translates addresses, as stored: hosts are little-endian. */
typedef struct CpMmu {
    union {
        uint64_t control; /* x86: CR0 */
        uint64_t upper_table; /* Arm: TTBR1 */
    };
    uint64_t page_table; /* CR3, TTBR0 or satp */
    uint64_t features; /* x86: CR4.  Arm: TCR, or 0 while the MMU is off. */
    uint64_t mode;
} CpMmu;

/* A tree of page tables.  Its lowest tables are at level 0. */
typedef struct CpTree {
    uint64_t root;
    uint64_t start; /* the virtual address of the root's first entry */
    bool split; /* its upper half lies at the top of the address space */
    int address_bits;
    int page_bits;
    int index_bits;
    int entry_size;
    int largest; /* the highest level that may map a page */
} CpTree;

#define CP_TREES_MAX 2

typedef struct CpTreeEntry {
    uint64_t target;
    bool present;
    bool is_page; /* rather than a table, if its level allows that */
    bool user; /* it does not keep user mode out */
} CpTreeEntry;

typedef struct CpArch {
    const char *name; /* its emulator is qemu-system-NAME */
    int regs; /* how many a CpVcpu has */
    uint16_t elf_machine_32, elf_machine_64;
    /* How many there are: 0 without paging.  User space is in the first. */
    int (*trees)(const CpMmu *mmu, CpTree trees[CP_TREES_MAX]);
    /* @virtual is the first address that @entry covers. */
    CpTreeEntry (*decode)(uint64_t entry, int level, uint64_t virtual);
} CpArch;

extern const CpArch cp_arch_x86_64, cp_arch_aarch64, cp_arch_riscv64;

const char *cp_arch_name(const CpMachine *machine);
/* NULL if it is one that only a later version knows. */
const CpArch *cp_arch_of(const CpMachine *machine, Error **errp);
/* That of the first vCPU in @manifest */
bool cp_arch_read_mmu(const CpArch *arch, CpStore *store,
                      const CpManifest *manifest, CpMmu *mmu, Error **errp);

/* Page tables */

/*
 * Read a part of a table, which lies within 4 KiB.  @table starts out as zeros,
 * and stays so if it is not in memory.
 */
typedef bool CpTableFunc(void *opaque, uint64_t address, void *table,
                         size_t size, Error **errp);
typedef void CpPageFunc(void *opaque, uint64_t virtual, uint64_t physical,
                        uint64_t size, bool user);

bool cp_paging_on(const CpArch *arch, const CpMmu *mmu);
/* Visit the mapped pages in the order of their virtual addresses. */
bool cp_paging_walk(const CpArch *arch, const CpMmu *mmu,
                    CpTableFunc *read_table, CpPageFunc *visit, void *opaque,
                    Error **errp);

static inline int cp_tree_top_level(const CpTree *tree)
{
    return (tree->address_bits - tree->page_bits - 1) / tree->index_bits;
}

/* An entry at @level covers 1 << this many bytes. */
static inline int cp_tree_shift(const CpTree *tree, int level)
{
    return tree->page_bits + level * tree->index_bits;
}

static inline int cp_tree_entries(const CpTree *tree, int level)
{
    return 1 << MIN(tree->index_bits,
                    tree->address_bits - cp_tree_shift(tree, level));
}

static inline bool cp_tree_maps_page(const CpTree *tree, int level,
                                     CpTreeEntry entry)
{
    return level == 0 || (level <= tree->largest && entry.is_page);
}

#endif
