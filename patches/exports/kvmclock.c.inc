/*
 * Part of hw/i386/kvm/clock.c
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "checkpoint/exports.h"

/* It is never plugged later, and the search is too slow for each pause. */
static KVMClockState *cp_kvmclock(void)
{
    static KVMClockState *found;
    static bool searched;

    if (!searched) {
        found = KVM_CLOCK(object_resolve_path_type("", TYPE_KVM_CLOCK, NULL));
        searched = true;
    }
    return found;
}

uint64_t cp_kvmclock_get(void)
{
    KVMClockState *s = cp_kvmclock();

    if (s && !s->clock_valid) {
        kvm_update_clock(s);
    }
    return s ? s->clock : 0;
}

void cp_kvmclock_set(uint64_t ns)
{
    KVMClockState *s = cp_kvmclock();

    if (s) {
        s->clock = ns;
        s->clock_valid = true;
        s->clock_is_reliable = true;
        s->runstate_paused = true;
    }
}
