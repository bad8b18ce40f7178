/*
 * Stopping the VM for a moment, unnoticed
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block.h"
#include "checkpoint/hooks.h"
#include "checkpoint/pause.h"
#include "migration/global_state.h"
#include "system/cpus.h"
#include "system/runstate.h"

static bool in_pause;
static RunState state_before;

bool cp_in_pause(void)
{
    return in_pause;
}

void cp_pause_begin(void)
{
    if (runstate_is_running()) {
        pause_all_vcpus();
    }
    state_before = runstate_get();
    global_state_store();
    if (runstate_is_live(state_before)) {
        /* Devices settle here; vhost hands over its rings and dirty bits. */
        in_pause = true;
        runstate_set(RUN_STATE_SAVE_VM);
        vm_state_notify(false, RUN_STATE_SAVE_VM);
    }
    bdrv_drain_all_begin();
}

void cp_pause_end(void)
{
    bdrv_drain_all_end();
    if (in_pause) {
        runstate_set(state_before);
        vm_state_notify(true, state_before);
        in_pause = false;
        resume_all_vcpus();
    }
}
