/*
 * Where devices' bottom halves wait
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_DEVICE_BH_H
#define CHECKPOINT_DEVICE_BH_H

/*
 * If set, those with a reentrancy guard, which only devices have, are made in
 * this context and not in the main loop's.
 */
extern AioContext *cp_device_bh_context;

#endif
