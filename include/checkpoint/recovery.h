/*
 * Choosing the checkpoint to go back to after a crash
 *
 * Everything here needs the BQL, and does nothing unless recovery is on.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_RECOVERY_H
#define CHECKPOINT_RECOVERY_H

#include "cp/checkpoint/store/store.h"
#include "qapi/qapi-types-checkpoint.h"

/* @keep is how many checkpoints the user wants kept. */
void cp_recovery_start(CpStore *store, int64_t keep);
void cp_recovery_stop(void);
bool cp_recovery_on(void);

void cp_recovery_note_taken(CpManifest *manifest);
/* Someone has chosen to load it; NULL if the VM's state is from elsewhere. */
void cp_recovery_note_loaded(CpManifest *manifest);
void cp_recovery_note_beat(void);

/* A reference to the next one to try, with at least the id @floor; or NULL. */
CpManifest *cp_recovery_choose(CpCrash crash, int64_t floor);
/* Has the guest yet to get past the point where it last crashed? */
bool cp_recovery_on_probation(void);

#endif
