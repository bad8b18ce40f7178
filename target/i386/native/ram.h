/*
 * Where the guest's ordinary RAM is
 *
 * That is all of its memory back ends, and no ROM or memory of a device.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_NATIVE_RAM_H
#define CP_NATIVE_RAM_H

#include "exec/memory.h"

typedef struct CpRamRange {
    uint64_t physical;
    uint64_t size;
    uint8_t *host;
    ram_addr_t offset; /* in QEMU's dirty logs */
} CpRamRange;

/* A copy of the memory map, which is good until that changes. */
typedef struct CpGuestRam {
    FlatView *view; /* the last that was found to agree, with a reference */
    CpRamRange *ranges;
    unsigned count;
    uint64_t physical_end;
    ram_addr_t offset_end;
} CpGuestRam;

void cp_guest_ram_init(CpGuestRam *ram);
void cp_guest_ram_clear(CpGuestRam *ram);
/* This is quick unless something has been mapped or unmapped. */
bool cp_guest_ram_is_current(CpGuestRam *ram);

/* The range that has all @size bytes from @physical, or NULL. */
static inline const CpRamRange *cp_guest_ram_find(const CpGuestRam *ram,
                                                  uint64_t physical,
                                                  uint64_t size)
{
    for (unsigned i = ram->count; i--;) {
        const CpRamRange *range = &ram->ranges[i];
        uint64_t at = physical - range->physical;

        if (at < range->size) {
            return size <= range->size - at ? range : NULL;
        }
    }
    return NULL;
}

static inline void *cp_guest_ram_host(const CpGuestRam *ram, uint64_t physical,
                                      uint64_t size)
{
    const CpRamRange *range = cp_guest_ram_find(ram, physical, size);

    return range ? range->host + (physical - range->physical) : NULL;
}

static inline ram_addr_t cp_guest_ram_offset(const CpGuestRam *ram,
                                             uint64_t physical)
{
    const CpRamRange *range = cp_guest_ram_find(ram, physical, 1);

    return range ? range->offset + (physical - range->physical)
                 : RAM_ADDR_INVALID;
}

#endif
