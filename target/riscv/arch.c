/*
 * The page tables of 64-bit RISC-V
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/target/arch.h"
#include "elf.h"
#include "qemu/bitops.h"

#define PAGE_BITS 12
#define INDEX_BITS 9
#define FRAME_BITS 44

/* Each mode from Sv39 to Sv57 has one more level than the last. */
#define SATP_MODE(satp) extract64(satp, 60, 4)
#define MODE_SV39 8
#define MODE_SV57 10

#define ENTRY_VALID BIT_ULL(0)
#define ENTRY_ACCESS MAKE_64BIT_MASK(1, 3)
#define ENTRY_USER BIT_ULL(4)
#define ENTRY_FRAME(entry) extract64(entry, 10, FRAME_BITS)
/* Sixteen equal entries then map 64 KiB between them. */
#define ENTRY_NAPOT BIT_ULL(63)
#define NAPOT_BITS 16

static int trees(const CpMmu *mmu, CpTree *tree)
{
    int mode = SATP_MODE(mmu->page_table);
    int levels = 3 + mode - MODE_SV39;

    *tree = (CpTree) {
        .root = extract64(mmu->page_table, 0, FRAME_BITS) << PAGE_BITS,
        .split = true,
        .address_bits = PAGE_BITS + levels * INDEX_BITS,
        .page_bits = PAGE_BITS,
        .index_bits = INDEX_BITS,
        .entry_size = 8,
        .largest = levels - 1,
    };
    return mode >= MODE_SV39 && mode <= MODE_SV57;
}

static CpTreeEntry decode(uint64_t entry, int level, uint64_t virtual)
{
    uint64_t target = ENTRY_FRAME(entry) << PAGE_BITS;
    bool is_page = entry & ENTRY_ACCESS;

    if (level == 0 && (entry & ENTRY_NAPOT)) {
        target = deposit64(target, 0, NAPOT_BITS, virtual);
    }
    return (CpTreeEntry) {
        .target = target,
        .present = (entry & ENTRY_VALID) && (level > 0 || is_page),
        .is_page = is_page,
        .user = !is_page || (entry & ENTRY_USER),
    };
}

const CpArch cp_arch_riscv64 = {
    .name = "riscv64",
    .regs = 32,
    .elf_machine_32 = EM_RISCV,
    .elf_machine_64 = EM_RISCV,
    .trees = trees,
    .decode = decode,
};
