/*
 * Showing plugins the accesses of instructions that work on a range of memory
 *
 * Where a plugin watches, QEMU treats RAM as if it were a device, so that each
 * byte is accessed on its own.  Some instructions then give another result, and
 * a replay would diverge.  Those that clear a block would count for hundreds.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/sim.h"
#include "exec/memopidx.h"
#include "hw/core/cpu.h"
#include "qemu/plugin.h"

#define LINE_SIZE 64

void *cp_plugins_look_away(CPUState *cpu)
{
    return g_steal_pointer(&cpu->neg.plugin_mem_cbs);
}

void cp_plugins_look_back(CPUState *cpu, void *watchers)
{
    cpu->neg.plugin_mem_cbs = watchers;
}

void cp_plugins_show_range(CPUState *cpu, uint64_t address, uint64_t size,
                           int mmu_idx, bool write)
{
    uint64_t done = 0;

    while (cpu->neg.plugin_mem_cbs && done < size) {
        qemu_plugin_vcpu_mem_cb(cpu, address + done, 0, 0,
                                make_memop_idx(MO_8, mmu_idx),
                                write ? QEMU_PLUGIN_MEM_W : QEMU_PLUGIN_MEM_R);
        done += LINE_SIZE - (address + done) % LINE_SIZE;
    }
}
