/*
 * The guest's virtual addresses, for a core
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "export.h"

/* More than gdb would open, and 128 MiB of our memory. */
#define SEGMENTS_MAX (1 << 22)

typedef struct Walk {
    GArray *physical;
    const Guest *guest;
    uint64_t tables;
    GArray *virtual;
} Walk;

static void add_page(void *opaque, uint64_t virtual, uint64_t physical,
                     uint64_t size, bool user)
{
    Walk *walk = opaque;

    for (unsigned i = 0; i < walk->physical->len; i++) {
        const Segment *s = &g_array_index(walk->physical, Segment, i);
        uint64_t start = MAX(physical, s->physical);
        uint64_t end = MIN(physical + size, s->physical + s->size);

        if (start < end) {
            segments_add(walk->virtual, (Segment) {
                .virtual = virtual + start - physical,
                .physical = start,
                .size = end - start,
                .offset = s->offset + start - s->physical,
            });
        }
    }
}

static bool read_table(void *opaque, uint64_t address, void *table, size_t size,
                       Error **errp)
{
    Walk *walk = opaque;

    if (walk->virtual->len > SEGMENTS_MAX || ++walk->tables > SEGMENTS_MAX) {
        error_setg(errp, "The guest's page tables are too many for a core; "
                   "leave out --paging");
        return false;
    }
    return guest_read_memory(walk->guest, address, table, size, errp);
}

GArray *walk_page_tables(const Guest *guest, const CpVcpu *regs,
                         GArray *physical, Error **errp)
{
    g_autoptr(GArray) virtual = g_array_new(false, false, sizeof(Segment));
    Walk walk = { .physical = physical, .guest = guest, .virtual = virtual };

    return cp_paging_walk(regs, read_table, add_page, &walk, errp)
           ? g_steal_pointer(&virtual) : NULL;
}
