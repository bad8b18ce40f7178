/*
 * Walking a guest's x86 page tables, for a core with virtual addresses
 *
 * A table is followed only from the first entry that leads to it.  Linux maps
 * some many thousand times over, and a guest can make that all but endless.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/bitops.h"
#include "qemu/bswap.h"
#include "export.h"

#define PAGE_BITS 12

#define CR0_PAGING BIT_ULL(31)
#define CR4_LARGE_PAGES BIT_ULL(4)
#define CR4_PAE BIT_ULL(5)
#define CR4_FIVE_LEVELS BIT_ULL(12)

#define ENTRY_PRESENT BIT_ULL(0)
#define ENTRY_LARGE BIT_ULL(7)
#define ENTRY_ADDRESS MAKE_64BIT_MASK(PAGE_BITS, 40)

/* More than gdb would open, and 128 MiB of our memory. */
#define SEGMENTS_MAX (1 << 22)

typedef struct Walk {
    GArray *physical;
    OutFile *out;
    int entry_size;
    int index_bits;
    int address_bits;
    int largest; /* the highest level that may map a page; the lowest is 0 */

    GHashTable *seen; /* a table's address, plus its level */
    GArray *virtual;
} Walk;

static void add_page(Walk *walk, uint64_t virtual, uint64_t physical,
                     uint64_t size)
{
    if (walk->address_bits > 32) {
        virtual = sextract64(virtual, 0, walk->address_bits);
    }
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

/* A table that is not in memory maps nothing. */
static bool read_table(Walk *walk, uint64_t address, void *table, size_t size,
                       Error **errp)
{
    memset(table, 0, size);
    for (unsigned i = 0; i < walk->physical->len; i++) {
        const Segment *s = &g_array_index(walk->physical, Segment, i);
        uint64_t at = address - s->physical;

        if (at < s->size && size <= s->size - at &&
            pread(walk->out->fd, table, size, s->offset + at) < 0) {
            error_setg_errno(errp, errno, "Cannot read '%s'", walk->out->name);
            return false;
        }
    }
    return true;
}

static bool walk_table(Walk *walk, uint64_t address, int level, uint64_t base,
                       Error **errp)
{
    int shift = PAGE_BITS + level * walk->index_bits;
    int entries = 1 << MIN(walk->index_bits, walk->address_bits - shift);
    uint64_t span = 1ULL << shift;
    uint8_t table[1 << PAGE_BITS];

    if (!g_hash_table_add(walk->seen, GSIZE_TO_POINTER(address + level))) {
        return true;
    }
    if (walk->virtual->len > SEGMENTS_MAX ||
        g_hash_table_size(walk->seen) > SEGMENTS_MAX) {
        error_setg(errp, "The guest's page tables are too many for a core; "
                   "leave out --paging");
        return false;
    }
    if (!read_table(walk, address, table, entries * walk->entry_size, errp)) {
        return false;
    }
    for (int i = 0; i < entries; i++) {
        uint64_t entry = ldn_le_p(table + i * walk->entry_size,
                                  walk->entry_size);
        uint64_t target = entry & ENTRY_ADDRESS;

        if (!(entry & ENTRY_PRESENT)) {
            continue;
        }
        if (level == 0 || (level <= walk->largest && (entry & ENTRY_LARGE))) {
            add_page(walk, base + i * span, ROUND_DOWN(target, span), span);
        } else if (!walk_table(walk, target, level - 1, base + i * span,
                               errp)) {
            return false;
        }
    }
    return true;
}

GArray *walk_page_tables(const ControlRegisters *regs, GArray *physical,
                         OutFile *out, Error **errp)
{
    g_autoptr(GArray) virtual = g_array_new(false, false, sizeof(Segment));
    g_autoptr(GHashTable) seen = g_hash_table_new(NULL, NULL);
    Walk walk = {
        .physical = physical,
        .out = out,
        .entry_size = 8,
        .index_bits = 9,
        .address_bits = 32,
        .seen = seen,
        .virtual = virtual,
    };
    uint64_t root = regs->cr3 & ENTRY_ADDRESS;
    int levels;

    if (!(regs->cr0 & CR0_PAGING)) {
        return g_array_ref(physical);
    }
    if (regs->long_mode) {
        walk.address_bits = regs->cr4 & CR4_FIVE_LEVELS ? 57 : 48;
        walk.largest = 2;
    } else if (regs->cr4 & CR4_PAE) {
        walk.largest = 1;
        root = regs->cr3 & MAKE_64BIT_MASK(5, 27);
    } else {
        walk.entry_size = 4;
        walk.index_bits = 10;
        walk.largest = !!(regs->cr4 & CR4_LARGE_PAGES);
    }
    levels = DIV_ROUND_UP(walk.address_bits - PAGE_BITS, walk.index_bits);
    return walk_table(&walk, root, levels - 1, 0, errp)
           ? g_steal_pointer(&virtual) : NULL;
}
