/*
 * hold-output: packets leave once no recovery can undo them
 *
 * Everything here needs the BQL.  cp_capture_hold lets the packets go.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_HOLD_H
#define CHECKPOINT_HOLD_H

#include "qapi/qapi-types-checkpoint.h"

bool cp_hold_check(Error **errp);
/* It lasts as long as checkpointing. */
void cp_hold_start(void);
/* The lowest id that a recovery may go back to. */
int64_t cp_hold_floor(void);
/* Drop what the guest has sent since checkpoint @id, or else all. */
void cp_hold_recovered(int64_t id);
void cp_hold_loaded(int64_t id);
/* NULL while it is off. */
CpHoldInfo *cp_hold_info(void);

#endif
