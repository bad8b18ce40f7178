/*
 * Reading what the guest's page tables give to user code, without side effects
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_NATIVE_PAGING_H
#define CP_NATIVE_PAGING_H

#include "sandbox.h"

/* What one page table of the last level maps */
#define CP_REGION_SIZE (CP_TABLE_ENTRIES * TARGET_PAGE_SIZE)

/* The registers that page tables depend on, in long mode */
typedef struct CpPaging {
    uint64_t root;
    uint64_t reserved; /* the bits that make an entry invalid */
    uint32_t levels;
    uint32_t keys; /* PKRU, or 0 */
} CpPaging;

typedef struct CpGuestRegion {
    /* A large page or a table, with the rights of all levels above; or 0 */
    uint64_t entry;
    const uint64_t *table; /* if it is one */
} CpGuestRegion;

CpPaging cp_paging_get(const CPUX86State *env);
/* Nothing is found below an entry whose accessed bit is still to be set. */
CpGuestRegion cp_paging_region(const CpPaging *paging, const CpGuestRam *ram,
                               uint64_t address);
/* A page's address, true rights, and accessed and dirty bits; or 0. */
uint64_t cp_paging_page(const CpPaging *paging, const CpGuestRegion *region,
                        unsigned index);
uint64_t cp_paging_look_up(const CpPaging *paging, const CpGuestRam *ram,
                           uint64_t address);

static inline bool cp_entry_is_code(uint64_t entry)
{
    return entry && !(entry & PG_NX_MASK);
}

#endif
