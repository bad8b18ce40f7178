/*
 * Marking a task with events of perf
 *
 * SPDX-License-Identifier: MIT
 */

#ifndef QEMUCP_MARK_PERF_H
#define QEMUCP_MARK_PERF_H

#include <linux/perf_event.h>
#include "device.h"

/* Give this thread, and all that it starts, @count events.  0, or -1. */
__attribute__((visibility("hidden")))
int qemucp_mark_with(struct perf_event_attr event, int count);

#endif
