/*
 * Slowing the guest down, so that a capture can catch up with its writes
 *
 * Everything needs the BQL.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_ACCEL_THROTTLE_H
#define CP_ACCEL_THROTTLE_H

#define CP_LEAST_SHARE (1.0 / 40)

/* Is the guest running, and outside of record/replay? */
bool cp_can_throttle(void);
/*
 * If so, let the vCPUs run for only @share of the time, with naps of at most
 * @longest_us between.  A @share of 1 ends that at once.
 */
void cp_throttle(double share, int64_t longest_us);
/* How long all naps since QEMU started have been */
int64_t cp_throttled_ms(void);

#endif
