/*
 * Leaving host time out of the clocks of a group's member
 *
 * This is about QEMU's own clocks, which under TCG are all that a guest has.
 * Everything needs the BQL.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_STANDSTILL_H
#define CHECKPOINT_STANDSTILL_H

/* These nest. */
void cp_standstill_begin(void);
void cp_standstill_end(void);

/* Whether they may stand while vCPUs run: no other clock would go on. */
bool cp_standstill_is_whole(void);

/*
 * If they may: leave out the time for which the guest waits for the main loop,
 * or for the host to wake it.  These nest too.
 */
void cp_hide_late_wakes(void);
void cp_show_late_wakes_in(int64_t ms);

/* Is every vCPU's thread in its wait for work? */
bool cp_all_vcpus_sleep(void);

/* After a load: whether the time that TCG needs to warm up is left out. */
void cp_hide_cold_start(bool hide);

#endif
