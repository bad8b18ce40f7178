/*
 * Part of system/runstate.c
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "checkpoint/exports.h"

void cp_runstate_force(RunState state)
{
    current_run_state = state;
}

const CpMainLoopRequests cp_main_loop_requests = {
    .reset = &reset_requested,
    .shutdown = &shutdown_requested,
    .signal = &shutdown_signal,
    .suspend = &suspend_requested,
    .debug = &debug_requested,
    .wakeup = &wakeup_reason,
    .stop = &vmstop_requested,
};
