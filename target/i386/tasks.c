/*
 * What an x86 vCPU shows of the task that it runs
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/guest/port.h"
#include "x86.h"

#define TSS_BITMAP_OFFSET 0x66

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
    const uint8_t *page = physical == -1 ? NULL : cp_ram_page(physical);

    return page ? page[address & ~TARGET_PAGE_MASK] : -1;
}

/*
 * The mark is the permission to use one I/O port, and none of its neighbours.
 * Linux hands that on through fork() and exec(), and shows it in the TSS from a
 * task's return to user mode until it switches to another.
 */
bool cp_vcpu_is_marked(CPUState *cpu, bool space_is_new)
{
    int low, high;

    /* In a switch of tasks, the new page tables come before the new mark. */
    if (space_is_new) {
        return false;
    }
    low = tss_byte(cpu, TSS_BITMAP_OFFSET);
    high = tss_byte(cpu, TSS_BITMAP_OFFSET + 1);
    return low >= 0 && high >= 0 &&
           tss_byte(cpu, (high << 8 | low) + CP_MARK_IO_PORT / 8) ==
           (uint8_t)~BIT(CP_MARK_IO_PORT % 8);
}
