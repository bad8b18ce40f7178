/*
 * The count of instructions that a checkpoint carries
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_COUNTER_H
#define CHECKPOINT_COUNTER_H

/* Why the host's PMU gives no count for this KVM guest; or else NULL. */
const char *cp_counter_problem(void);

#endif
