/*
 * What the files of this folder share.  Everything needs the BQL.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_RECOVERY_INTERNAL_H
#define CP_RECOVERY_INTERNAL_H

#include "checkpoint/recovery.h"
#include "cp/checkpoint/store/store.h"

/* choice.c: which checkpoint to go back to.  @now_ns is the guest's time. */

typedef struct CpChooser CpChooser;

/* @keep is how many checkpoints the user wants to stay. */
CpChooser *cp_chooser_new(CpStore *store, int64_t keep);
void cp_chooser_free(CpChooser *c);
void cp_chooser_taken(CpChooser *c, CpManifest *manifest, int64_t now_ns);
/* Forget all; the VM is now at @manifest, or at none if that is NULL. */
void cp_chooser_restart(CpChooser *c, CpManifest *manifest);
void cp_chooser_heartbeat(CpChooser *c);
/* Has the guest yet to get well past the point where it last crashed? */
bool cp_chooser_in_retry_window(const CpChooser *c, int64_t now_ns);
/* A reference to the next one to try, with at least the id @floor; or NULL. */
CpManifest *cp_chooser_choose(CpChooser *c, CpCrash crash, int64_t floor,
                              int64_t now_ns);

/* hold-output.c.  But for the first two, they do nothing while it is off. */

bool cp_hold_output_check(Error **errp);
void cp_hold_output_start(void);
/* The lowest id that a recovery may go back to. */
int64_t cp_hold_output_floor(void);
/* @manifest is durable: release what the checkpoint before it has. */
void coroutine_fn cp_hold_output_taken(CpManifest *manifest);
/* Drop what the guest has sent since checkpoint @id. */
void cp_hold_output_recovered(int64_t id);
/* Drop all: the VM has been put at @id, which may be CP_NO_ID. */
void cp_hold_output_restart(int64_t id);
void cp_hold_output_status(CpStatus *status);

#endif
