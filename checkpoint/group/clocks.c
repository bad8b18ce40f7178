/*
 * Leaving host time out of the clocks of a group's member
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/target/target.h"
#include "system/cpu-timers.h"
#include "system/kvm.h"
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

void cp_clocks_stop(void)
{
    static VMChangeStateEntry *handler;

    if (!handler) {
        handler = qemu_add_vm_change_state_handler_prio(vm_state_changed, NULL,
                                                        INT_MIN);
    }
    depth++;
    cpu_disable_ticks();
}

void cp_clocks_resume(void)
{
    assert(depth);
    if (--depth == 0 && runstate_is_live(runstate_get())) {
        cpu_enable_ticks();
    }
}

bool cp_clocks_can_stop(void)
{
    return tcg_enabled() && !icount_enabled();
}

/* KVM's clocks cannot be stopped, so they are set back instead. */
void cp_clocks_pause_step(CpPauseStep step)
{
    if (step == CP_PAUSE_BEGINS) {
        cp_clocks_stop();
    } else if (step == CP_PAUSE_ENDS) {
        cp_clocks_resume();
    } else if (kvm_enabled() && step == CP_PAUSE_VCPUS_STOPPED) {
        cp_kvm_mark_clocks();
    } else if (kvm_enabled()) {
        /* Once before they are saved, and once before the vCPUs resume. */
        cp_kvm_rewind_clocks();
    }
}
