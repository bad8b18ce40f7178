/*
 * KVM's memory slots and their dirty log
 *
 * QEMU clears that log by range, which protects every dirty page in the range.
 * We clear it page by page, so that hot pages can stay unprotected.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <linux/kvm.h>
#include "checkpoint/exports.h"
#include "cp/checkpoint/store/store.h"
#include "qemu/bitmap.h"
#include "qemu/range.h"
#include "system/kvm.h"
#include "system/kvm_int.h"
#include "slots.h"

/* KVM's mask must be aligned to this many pages, except at a slot's end. */
#define MASK_ALIGN 64

typedef struct Rearm {
    uint64_t first; /* the block's first page among all RAM */
    const uint32_t *pages;
    size_t count;
} Rearm;

bool cp_kvm_rearms_by_page(void)
{
    return kvm_enabled() && kvm_state->manual_dirty_log_protect;
}

static void rearm_slot(KVMSlot *slot, void *opaque)
{
    const Rearm *r = opaque;
    int64_t shift = r->first - slot->ram_start_offset / CP_BLOCK_SIZE;
    int64_t start = MAX(r->pages[0] + shift, 0) & -MASK_ALIGN;
    int64_t end = MIN((r->pages[r->count - 1] + shift + MASK_ALIGN) &
                      -MASK_ALIGN,
                      (int64_t)(slot->memory_size / CP_BLOCK_SIZE));
    g_autofree unsigned long *mask = NULL;

    if (!slot->dirty_bmap || start >= end) {
        return;
    }
    for (size_t i = 0; i < r->count; i++) {
        int64_t page = r->pages[i] + shift;

        /* Clear only bits that a sync has passed on to QEMU's dirty log. */
        if (page >= start && page < end &&
            test_and_clear_bit(page, slot->dirty_bmap)) {
            mask = mask ?: bitmap_new(end - start);
            set_bit(page - start, mask);
        }
    }
    /* If this fails, the pages stay dirty, which is safe. */
    if (mask) {
        kvm_vm_ioctl(kvm_state, KVM_CLEAR_DIRTY_LOG,
                     &(struct kvm_clear_dirty_log) {
                         .slot = slot->slot | slot->as_id << 16,
                         .first_page = start,
                         .num_pages = end - start,
                         .dirty_bitmap = mask,
                     });
    }
}

void cp_kvm_rearm(uint64_t first, const uint32_t *pages, size_t count)
{
    if (count && cp_kvm_rearms_by_page()) {
        cp_kvm_foreach_slot(rearm_slot, &(Rearm) { first, pages, count });
    }
}

typedef struct Search {
    struct kvm_userspace_memory_region region;
    bool moved;
} Search;

static void avoid_slot(KVMSlot *slot, void *opaque)
{
    Search *search = opaque;
    struct kvm_userspace_memory_region *region = &search->region;

    if (!slot->memory_size) {
        return;
    }
    if (slot->slot == region->slot) {
        region->slot++;
        search->moved = true;
    }
    if (range_covers_byte(slot->start_addr, slot->memory_size,
                          region->guest_phys_addr)) {
        region->guest_phys_addr = slot->start_addr + slot->memory_size;
        search->moved = true;
    }
}

int cp_kvm_add_and_delete_slot(uint64_t lowest)
{
    static uint8_t page[CP_BLOCK_SIZE] QEMU_ALIGNED(CP_BLOCK_SIZE);
    Search search = {
        .region.guest_phys_addr = lowest,
        .region.memory_size = sizeof(page),
        .region.userspace_addr = (uintptr_t)page,
    };
    int ret;

    /* In a target without KVM, this also keeps the calls below unlinked. */
    assert(kvm_enabled());
    do {
        search.moved = false;
        cp_kvm_foreach_slot(avoid_slot, &search);
    } while (search.moved);
    ret = kvm_vm_ioctl(kvm_state, KVM_SET_USER_MEMORY_REGION, &search.region);
    search.region.memory_size = 0;
    return ret ?: kvm_vm_ioctl(kvm_state, KVM_SET_USER_MEMORY_REGION,
                               &search.region);
}
