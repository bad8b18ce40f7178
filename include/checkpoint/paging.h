/*
 * x86 page tables, read from wherever a guest's memory is; also part of qemu-cp
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_PAGING_H
#define CHECKPOINT_PAGING_H

typedef struct CpPaging {
    bool long_mode;
    uint64_t cr0, cr3, cr4;
} CpPaging;

/* @table starts out as zeros, and stays so if it is not in memory. */
typedef bool CpTableFunc(void *opaque, uint64_t address, void *table,
                         size_t size, Error **errp);
typedef void CpPageFunc(void *opaque, uint64_t virtual, uint64_t physical,
                        uint64_t size, bool user);

bool cp_paging_on(const CpPaging *regs);
/* Visit the mapped pages in the order of their virtual addresses. */
bool cp_paging_walk(const CpPaging *regs, CpTableFunc *read_table,
                    CpPageFunc *visit, void *opaque, Error **errp);

#endif
