/*
 * What an x86 vCPU shows of the task that it runs
 *
 * Only RAM is read, so nothing here has an effect that the guest could see.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/guest/port.h"
#include "exec/address-spaces.h"
#include "qemu/xxhash.h"
#include "x86.h"

#define INDEX_BITS 9
#define ENTRIES (1 << INDEX_BITS)
#define TSS_BITMAP_OFFSET 0x66
/* A guest could link the same empty tables millions of times. */
#define TABLES_PER_SEARCH 64
/* Its entries cover 1 GiB, so Linux never merges them into a large page. */
#define ANCHOR_LEVEL 2

typedef struct Search {
    uint64_t below;
    int tables_left;
    CpUserPage *page;
} Search;

static const uint8_t *ram_page(hwaddr address)
{
    hwaddr offset, size = TARGET_PAGE_SIZE;
    MemoryRegion *region = address_space_translate(
        &address_space_memory, address & TARGET_PAGE_MASK, &offset, &size,
        false, MEMTXATTRS_UNSPECIFIED);

    if (size < TARGET_PAGE_SIZE || !memory_region_is_ram(region) ||
        memory_region_is_ram_device(region)) {
        return NULL;
    }
    return memory_region_get_ram_ptr(region) + offset;
}

CpContext cp_vcpu_context(CPUState *cpu)
{
    const CPUX86State *env = cpu_env(cpu);

    return (CpContext) {
        .page_table = env->cr[0] & CR0_PG_MASK ? env->cr[3] & PG_ADDRESS_MASK
                                               : 0,
        .user = (env->hflags & HF_CPL_MASK) == 3,
        /* Linux switches tasks with interrupts off, and then runs STI. */
        .may_have_switched = env->hflags & HF_INHIBIT_IRQ_MASK,
    };
}

/* -1 if it is not in RAM. */
static int tss_byte(CPUState *cpu, uint32_t offset)
{
    const SegmentCache *tss = &cpu_env(cpu)->tr;
    vaddr address = tss->base + offset;
    hwaddr physical = offset > tss->limit ? -1 :
        cpu_get_phys_page_debug(cpu, address & TARGET_PAGE_MASK);
    const uint8_t *page = physical == -1 ? NULL : ram_page(physical);

    return page ? page[address & ~TARGET_PAGE_MASK] : -1;
}

/*
 * The mark is the permission to use one I/O port, and none of its neighbours.
 * Linux hands that on through fork() and exec(), and shows it in the TSS from a
 * task's return to user mode until it switches to another.
 */
bool cp_vcpu_is_marked(CPUState *cpu)
{
    int low = tss_byte(cpu, TSS_BITMAP_OFFSET);
    int high = tss_byte(cpu, TSS_BITMAP_OFFSET + 1);

    return low >= 0 && high >= 0 &&
           tss_byte(cpu, (high << 8 | low) + CP_MARK_IO_PORT / 8) ==
           (uint8_t)~BIT(CP_MARK_IO_PORT % 8);
}

static bool search_table(Search *search, hwaddr address, int level,
                         uint64_t start)
{
    int shift = TARGET_PAGE_BITS + level * INDEX_BITS;
    const uint8_t *table = search->tables_left-- > 0 ? ram_page(address) : NULL;
    int last = MIN((search->below - 1 - start) >> shift, ENTRIES - 1);
    CpUserPage *page = search->page;

    for (int i = last; table && i >= 0; i--) {
        uint64_t entry = ldq_le_p(table + i * sizeof(entry));
        uint64_t virtual = start + ((uint64_t)i << shift);
        hwaddr target = entry & PG_ADDRESS_MASK;

        if (!(entry & PG_PRESENT_MASK) || !(entry & PG_USER_MASK)) {
            continue;
        }
        if (level >= ANCHOR_LEVEL) {
            page->anchor = address + i * sizeof(entry);
        }
        if (level == 0 || (entry & PG_PSE_MASK)) {
            page->virtual = MIN(virtual + BIT_ULL(shift), search->below) -
                            TARGET_PAGE_SIZE;
            page->data = ram_page(ROUND_DOWN(target, BIT_ULL(shift)) +
                                  page->virtual - virtual);
            page->tables = 0;
            return true;
        }
        if (search_table(search, target, level - 1, virtual)) {
            page->tables = qemu_xxhash64_4(page->tables, target, 0, 0);
            return true;
        }
    }
    return false;
}

bool cp_vcpu_user_page(CPUState *cpu, uint64_t below, CpUserPage *page)
{
    const CPUX86State *env = cpu_env(cpu);
    int levels = env->cr[4] & CR4_LA57_MASK ? 5 : 4;
    Search search = {
        .below = MIN(below,
                     BIT_ULL(TARGET_PAGE_BITS + levels * INDEX_BITS - 1)),
        .tables_left = TABLES_PER_SEARCH,
        .page = page,
    };

    return below && (env->hflags & HF_LMA_MASK) &&
           search_table(&search, env->cr[3] & PG_ADDRESS_MASK, levels - 1, 0);
}

uint64_t cp_anchor_read(uint64_t anchor)
{
    const uint8_t *table = ram_page(anchor);
    int offset = ROUND_DOWN(anchor & ~TARGET_PAGE_MASK, sizeof(uint64_t));

    return table ? ldq_le_p(table + offset) & PG_ADDRESS_MASK : 0;
}
