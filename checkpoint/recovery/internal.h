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

#define CP_ANCESTORS_MAX 8

/* Some ancestors of the VM, the newest first, and NULL after the last. */
typedef struct CpAncestors {
    CpManifest *at[CP_ANCESTORS_MAX]; /* their pins outlast the keep option */
} CpAncestors;

typedef struct CpChooser {
    CpStore *store;
    int depth; /* how many ancestors it remembers */
    CpAncestors present;
    /* As of the last heartbeat: any later one may show a guest that hangs. */
    CpAncestors at_heartbeat;

    /* From the checkpoint that was last chosen on; none if that has worked */
    CpAncestors tried;
    bool taken_since;
    int64_t retry_until_ns;
} CpChooser;

/* @keep is how many checkpoints the user wants to stay. */
void cp_chooser_init(CpChooser *c, CpStore *store, int64_t keep);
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
/* Drop what the guest has sent since checkpoint @id. */
void cp_hold_output_recovered(int64_t id);
/* Drop all: the VM has been put at @id, which may be CP_NO_ID. */
void cp_hold_output_restart(int64_t id);
CpHoldInfo *cp_hold_output_info(void);

#endif
