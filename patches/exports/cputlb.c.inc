/*
 * Part of accel/tcg/cputlb.c
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "checkpoint/exports.h"

size_t cp_tcg_tlb_size(CPUState *cpu, int mmu_idx)
{
    return tlb_n_entries(&cpu->neg.tlb.f[mmu_idx]);
}

void cp_tcg_tlb_empty(CPUState *cpu, int mmu_idx)
{
    CPUTLBDesc *desc = &cpu->neg.tlb.d[mmu_idx];
    vaddr large_addr = desc->large_page_addr;
    vaddr large_mask = desc->large_page_mask;

    qemu_spin_lock(&cpu->neg.tlb.c.lock);
    tlb_mmu_flush_locked(desc, &cpu->neg.tlb.f[mmu_idx]);
    desc->large_page_addr = large_addr;
    desc->large_page_mask = large_mask;
    qemu_spin_unlock(&cpu->neg.tlb.c.lock);
}

void cp_tcg_tlb_grow(CPUState *cpu, int mmu_idx)
{
    CPUTLBDesc *desc = &cpu->neg.tlb.d[mmu_idx];
    CPUTLBDescFast *fast = &cpu->neg.tlb.f[mmu_idx];
    size_t size = tlb_n_entries(fast);

    if (size == 1 << CPU_TLB_DYN_MAX_BITS) {
        return;
    }
    qemu_spin_lock(&cpu->neg.tlb.c.lock);
    fast->table = g_renew(CPUTLBEntry, fast->table, 2 * size);
    fast->mask = (2 * size - 1) << CPU_TLB_ENTRY_BITS;
    desc->fulltlb = g_renew(CPUTLBEntryFull, desc->fulltlb, 2 * size);
    /* An access that crosses pages still needs its first page's full entry. */
    memcpy(desc->fulltlb + size, desc->fulltlb, size * sizeof(*desc->fulltlb));
    memset(fast->table + size, -1, size * sizeof(*fast->table));
    for (CPUTLBEntry *e = fast->table; e < fast->table + size; e++) {
        /* Each of these is the page's address or -1. */
        vaddr page = e->addr_read & e->addr_write & e->addr_code;

        if (tlb_index(cpu, mmu_idx, page) >= size) {
            e[size] = *e;
            memset(e, -1, sizeof(*e));
        }
    }
    qemu_spin_unlock(&cpu->neg.tlb.c.lock);
}
