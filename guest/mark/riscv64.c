/*
 * Marking a task on RISC-V: with several counters of the same event
 *
 * SPDX-License-Identifier: MIT
 */

#include "perf.h"

int qemucp_mark(void)
{
    return qemucp_mark_with((struct perf_event_attr) {
        .type = PERF_TYPE_HW_CACHE,
        .config = PERF_COUNT_HW_CACHE_DTLB | PERF_COUNT_HW_CACHE_OP_WRITE << 8 |
                  PERF_COUNT_HW_CACHE_RESULT_MISS << 16,
    }, CP_MARK_COUNTERS);
}
