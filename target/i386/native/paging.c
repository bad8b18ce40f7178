/*
 * Reading the guest's page tables
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "paging.h"

#define FOR_USERS (PG_PRESENT_MASK | PG_USER_MASK)
#define KEY_DENIES_ALL 1
#define KEY_DENIES_WRITES 2

CpPaging cp_paging_get(const CPUX86State *env)
{
    return (CpPaging) {
        .root = env->cr[3] & PG_ADDRESS_MASK,
        .reserved = env->efer & MSR_EFER_NXE ? 0 : PG_NX_MASK,
        .levels = env->cr[4] & CR4_LA57_MASK ? 5 : 4,
        .keys = env->cr[4] & CR4_PKE_MASK ? env->pkru : 0,
    };
}

/* @entry with no more rights than the one @above it; 0 if it gives none. */
static uint64_t limited(const CpPaging *paging, uint64_t entry, uint64_t above)
{
    if ((entry & (FOR_USERS | paging->reserved)) != FOR_USERS) {
        return 0;
    }
    return (entry & (above | ~PG_RW_MASK)) | (above & PG_NX_MASK);
}

CpGuestRegion cp_paging_region(const CpPaging *paging, const CpGuestRam *ram,
                               uint64_t address)
{
    uint64_t entry = paging->root | PG_RW_MASK;

    for (int level = paging->levels; address < CP_USER_END; level--) {
        int shift = TARGET_PAGE_BITS + 9 * (level - 1);
        uint64_t inside = MAKE_64BIT_MASK(0, shift) & PG_ADDRESS_MASK;
        const uint64_t *table = cp_guest_ram_host(ram, entry & PG_ADDRESS_MASK,
                                                  TARGET_PAGE_SIZE);

        if (!table) {
            break;
        }
        if (level == 1) {
            return (CpGuestRegion) { entry, table };
        }
        entry = limited(paging, table[extract64(address, shift, 9)], entry);
        if (entry & PG_PSE_MASK) {
            if (level > 3 || entry & inside & ~PG_PSE_PAT_MASK) {
                break;
            }
            return (CpGuestRegion) {
                (entry & ~inside) | ROUND_DOWN(address & inside, CP_REGION_SIZE)
            };
        }
        if (!(entry & PG_ACCESSED_MASK)) {
            break;
        }
    }
    return (CpGuestRegion) {};
}

uint64_t cp_paging_page(const CpPaging *paging, const CpGuestRegion *region,
                        unsigned index)
{
    uint64_t entry = region->table
                     ? limited(paging, region->table[index], region->entry)
                     : region->entry + index * TARGET_PAGE_SIZE;
    unsigned key = paging->keys >> 2 * extract64(entry, PG_PKRU_BIT, 4);

    if (!(entry & PG_PRESENT_MASK) || key & KEY_DENIES_ALL) {
        return 0;
    }
    return entry & (PG_ADDRESS_MASK | FOR_USERS | PG_NX_MASK |
                    PG_ACCESSED_MASK | PG_DIRTY_MASK |
                    (key & KEY_DENIES_WRITES ? 0 : PG_RW_MASK));
}

uint64_t cp_paging_look_up(const CpPaging *paging, const CpGuestRam *ram,
                           uint64_t address)
{
    CpGuestRegion region = cp_paging_region(paging, ram, address);

    return cp_paging_page(paging, &region,
                          extract64(address, TARGET_PAGE_BITS, 9));
}
