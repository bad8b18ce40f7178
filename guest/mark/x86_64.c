/*
 * Marking a task on x86
 *
 * The mark is a permission that Linux hands on to new tasks and programs, and
 * that the host can see in the vCPU.  Nothing ever uses it.
 *
 * SPDX-License-Identifier: MIT
 */

#include <sys/io.h>
#include "device.h"

int qemucp_mark(void)
{
    return ioperm(CP_MARK_IO_PORT, 1, 1);
}
