/*
 * Finding the guest's ordinary RAM
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cpu.h"
#include "exec/address-spaces.h"
#include "exec/memory-internal.h"
#include "system/hostmem.h"
#include "ram.h"

static bool is_guest_ram(const MemoryRegion *mr)
{
    return mr->ram && !mr->readonly &&
           object_dynamic_cast(mr->owner, TYPE_MEMORY_BACKEND);
}

static bool add_range(Int128 start, Int128 size, const MemoryRegion *const_mr,
                      hwaddr offset, void *opaque)
{
    MemoryRegion *mr = (MemoryRegion *)const_mr;
    uint64_t first = ROUND_UP(int128_get64(start), TARGET_PAGE_SIZE);
    CpGuestRam *ram = opaque;
    MemoryRegionSection section;
    uint64_t end;

    if (!is_guest_ram(mr)) {
        return false;
    }
    end = ROUND_DOWN(int128_get64(int128_add(start, size)), TARGET_PAGE_SIZE);
    offset += first - int128_get64(start);
    if (first >= end || offset % TARGET_PAGE_SIZE) {
        return false;
    }
    /* The chipset may show RAM as read-only, as it does for the firmware. */
    section = memory_region_find(get_system_memory(), first, 1);
    memory_region_unref(section.mr);
    if (section.readonly) {
        return false;
    }
    ram->ranges = g_renew(CpRamRange, ram->ranges, ram->count + 1);
    ram->ranges[ram->count++] = (CpRamRange) {
        .physical = first,
        .size = end - first,
        .host = memory_region_get_ram_ptr(mr) + offset,
        .offset = memory_region_get_ram_addr(mr) + offset,
    };
    ram->physical_end = end;
    ram->offset_end = MAX(ram->offset_end, memory_region_get_ram_addr(mr) +
                                           offset + (end - first));
    return false;
}

void cp_guest_ram_init(CpGuestRam *ram)
{
    RCU_READ_LOCK_GUARD();
    *ram = (CpGuestRam) {
        .view = address_space_get_flatview(&address_space_memory),
    };
    flatview_for_each_range(ram->view, add_range, ram);
}

void cp_guest_ram_clear(CpGuestRam *ram)
{
    g_clear_pointer(&ram->view, flatview_unref);
    g_free(ram->ranges);
    *ram = (CpGuestRam) {};
}

bool cp_guest_ram_is_current(CpGuestRam *ram)
{
    CpGuestRam now;
    bool same;

    if (ram->view == qatomic_read(&address_space_memory.current_map)) {
        return true;
    }
    cp_guest_ram_init(&now);
    same = now.count == ram->count &&
           !memcmp(now.ranges, ram->ranges, now.count * sizeof(*now.ranges));
    if (same) {
        FlatView *old = ram->view;

        ram->view = now.view;
        now.view = old;
    }
    cp_guest_ram_clear(&now);
    return same;
}
