/*
 * Keeping gdb's breakpoints out of checkpoints
 *
 * Under KVM a software breakpoint is an INT3 written over the guest's code.
 * QEMU remembers only its virtual address, which may lead elsewhere by the time
 * of a checkpoint, so this remembers its place in RAM.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hooks.h"
#include "exec/ram_addr.h"
#include "system/hw_accel.h"
#include "system/kvm.h"
#include "system/kvm_int.h"
#include "x86.h"

#define INT3 0xcc

typedef struct Place {
    vaddr pc;
    uint8_t own; /* the guest's byte */
    bool lifted;
    /* The RAM block by name, since it may be unplugged; empty if none. */
    char block[sizeof_field(RAMBlock, idstr)];
    hwaddr offset;
} Place;

/* By their pc.  One that gdb has removed stays until it is replaced. */
static GHashTable *places;

static void locate(Place *place, CPUState *cpu)
{
    MemTxAttrs attrs;
    hwaddr page, size = 1;
    MemoryRegion *mr;

    cpu_synchronize_state(cpu);
    page = cpu_get_phys_page_attrs_debug(cpu, place->pc & TARGET_PAGE_MASK,
                                         &attrs);
    place->block[0] = 0;
    if (page == -1) {
        return;
    }
    RCU_READ_LOCK_GUARD();
    mr = address_space_translate(
        cpu_get_address_space(cpu, cpu_asidx_from_attrs(cpu, attrs)),
        page | (place->pc & ~TARGET_PAGE_MASK), &place->offset, &size, false,
        attrs);
    if (mr->ram_block && !(mr->ram_block->flags & RAM_READONLY)) {
        g_strlcpy(place->block, mr->ram_block->idstr, sizeof(place->block));
    }
}

static bool replace(const Place *place, uint8_t old, uint8_t new)
{
    RAMBlock *rb = *place->block ? qemu_ram_block_by_name(place->block) : NULL;

    if (!rb || place->offset >= rb->used_length ||
        rb->host[place->offset] != old) {
        return false;
    }
    rb->host[place->offset] = new;
    memory_region_set_dirty(rb->mr, place->offset, 1);
    return true;
}

void cp_breakpoint_inserted(CPUState *cpu, uint64_t pc, uint8_t saved)
{
    Place *place = g_new(Place, 1);

    *place = (Place) { .pc = pc, .own = saved };
    locate(place, cpu);
    places = places ?: g_hash_table_new_full(g_int64_hash, g_int64_equal, NULL,
                                             g_free);
    g_hash_table_replace(places, &place->pc, place);
}

void cp_breakpoints_lift(void)
{
    struct kvm_sw_breakpoint *bp;

    if (!places) {
        return;
    }
    /* The newest come first, so two at one place are undone in order. */
    QTAILQ_FOREACH(bp, &kvm_state->kvm_sw_breakpoints, entry) {
        Place *place = g_hash_table_lookup(places, &bp->pc);

        place->lifted = replace(place, INT3, place->own);
    }
}

/* If the loaded guest has another byte there, or no page, it is left unset. */
static void plant_anew(struct kvm_sw_breakpoint *bp, Place *place)
{
    CPUState *cpu;

    CPU_FOREACH(cpu) {
        locate(place, cpu);
        if (replace(place, place->own, INT3)) {
            bp->saved_insn = place->own;
            return;
        }
    }
    place->block[0] = 0;
    /* Removing it must not overwrite an INT3 of the guest's own. */
    bp->saved_insn = INT3;
}

void cp_breakpoints_plant(bool loaded)
{
    struct kvm_sw_breakpoint *bp;

    if (!places) {
        return;
    }
    QTAILQ_FOREACH_REVERSE(bp, &kvm_state->kvm_sw_breakpoints, entry) {
        Place *place = g_hash_table_lookup(places, &bp->pc);

        if (loaded) {
            plant_anew(bp, place);
        } else if (place->lifted) {
            replace(place, place->own, INT3);
        }
    }
}
