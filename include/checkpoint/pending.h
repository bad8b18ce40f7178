/*
 * What the guest has asked of the main loop, and not yet got
 *
 * Everything here needs the BQL.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_PENDING_H
#define CHECKPOINT_PENDING_H

#include "system/runstate.h"

void cp_pending_init(void);
/* Must the vCPUs wait, since the main loop is about to stop or reset them? */
bool cp_pending_holds_vcpus(void);

/* A subsection of the first vCPU's section.  Drop them before it is loaded. */
extern const VMStateDescription vmstate_cp_pending;
void cp_pending_drop(void);

/* The main loop's variables; see exports/ */
typedef struct CpMainLoopRequests {
    ShutdownCause *reset;
    ShutdownCause *shutdown;
    int *signal;
    int *suspend;
    int *debug;
    WakeupReason *wakeup;
    RunState *stop;
} CpMainLoopRequests;

extern const CpMainLoopRequests cp_main_loop_requests;

#endif
