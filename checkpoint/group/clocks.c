/*
 * Leaving host time out of the clocks of a group's member
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "system/cpu-timers.h"
#include "system/runstate.h"
#include "system/tcg.h"
#include "internal.h"

static unsigned depth;

static void vm_state_changed(void *unused, bool running, RunState state)
{
    if (running && depth) {
        cpu_disable_ticks();
    }
}

void cp_standstill_begin(void)
{
    static VMChangeStateEntry *handler;

    if (!handler) {
        handler = qemu_add_vm_change_state_handler_prio(vm_state_changed, NULL,
                                                        INT_MIN);
    }
    depth++;
    cpu_disable_ticks();
}

void cp_standstill_end(void)
{
    assert(depth);
    if (--depth == 0 && runstate_is_live(runstate_get())) {
        cpu_enable_ticks();
    }
}

bool cp_standstill_is_whole(void)
{
    return tcg_enabled() && !icount_enabled();
}
