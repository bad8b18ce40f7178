/*
 * Part of accel/kvm/kvm-all.c
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "checkpoint/exports.h"

void cp_kvm_foreach_slot(void (*fn)(KVMSlot *slot, void *opaque), void *opaque)
{
    kvm_slots_lock();
    for (int as = 0; as < kvm_state->nr_as; as++) {
        KVMMemoryListener *kml = kvm_state->as[as].ml;

        for (int i = 0; kml && i < kml->nr_slots_allocated; i++) {
            fn(&kml->slots[i], opaque);
        }
    }
    kvm_slots_unlock();
}
