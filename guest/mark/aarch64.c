/*
 * Marking a task on Arm: with a watchpoint that nothing ever hits
 *
 * SPDX-License-Identifier: MIT
 */

#include <linux/hw_breakpoint.h>
#include "perf.h"

int qemucp_mark(void)
{
    return qemucp_mark_with((struct perf_event_attr) {
        .type = PERF_TYPE_BREAKPOINT,
        .bp_type = HW_BREAKPOINT_W,
        .bp_addr = CP_MARK_ADDRESS,
        .bp_len = HW_BREAKPOINT_LEN_1,
    }, 1);
}
