/*
 * What others call of checkpoint/recovery/: going back after a crash
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_RECOVERY_H
#define CHECKPOINT_RECOVERY_H

#include "qapi/qapi-types-checkpoint.h"

/* True if a recovery takes over.  Unlike the others, this needs no BQL. */
bool cp_guest_crashed(CpCrash crash);
/* The guest has shown that it does not hang. */
void cp_guest_heartbeat(void);
/* True if hold-output has taken the packet. */
bool cp_hold_output_packet(NetClientState *sender, unsigned flags,
                           const struct iovec *iov, int iovcnt);

#endif
