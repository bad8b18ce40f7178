/*
 * Setting QEMU's clocks; the only way to its timers_state
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_ACCEL_TIMERS_H
#define CP_ACCEL_TIMERS_H

/* For a stopped VM: set the virtual clock, and cpu_get_ticks(). */
void cp_timers_set(int64_t virtual_ns, int64_t ticks);
/* Under TCG: undo the last @ns, in which nothing may have read a clock. */
void cp_timers_take_back(int64_t ns, int64_t ticks);
/* Are the clocks running, as after cpu_enable_ticks()? */
bool cp_timers_ticking(void);

/* The rest is for -icount. */

/* Let @ns of the guest's time pass. */
void cp_timers_skip(int64_t ns);
/* Restart QEMU's count of instructions from 0, without moving the clock. */
void cp_timers_restart_icount(void);
/* Set that count back by @count, and the clock with it. */
void cp_timers_uncount(int64_t count);
/* The instructions that the vCPUs have run, whatever became of that count. */
int64_t cp_timers_instructions(void);

#endif
