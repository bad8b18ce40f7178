/*
 * For 32-bit Arm and RISC-V, which are built without checkpoints
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hooks.h"
#include "qemu/timer.h"
#include "system/cpu-timers.h"

uint64_t cp_clock_instructions(void)
{
    return icount_enabled() ? icount_get_raw() : cpu_get_host_ticks();
}
