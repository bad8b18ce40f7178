/*
 * The passphrase that protects the guest's data at rest
 *
 * A VM's data is secret once it has had an encrypted drive or store.  Functions
 * need the BQL.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_SECRET_H
#define CHECKPOINT_SECRET_H

#include "cp/checkpoint/engine/capture.h"
#include "qapi/qapi-types-checkpoint.h"

/*
 * Each gives a new reference in *@secret, or NULL for none.  @id names a
 * secret object, or is NULL for the default.
 */
bool cp_secret_for_load(const char *id, GBytes **secret, Error **errp);
bool cp_secret_for_start(const CpStartOptions *opts, GBytes **secret,
                         Error **errp);

/* What the overlays of a load from @store need, given the secret @used. */
GBytes *cp_secret_for_overlays(const char *id, CpStore *store, GBytes *used);

/* Has the VM had an encrypted drive? */
bool cp_secret_drives_encrypted(void);
/* The secret object of the first encrypted drive, or NULL. */
const char *cp_secret_id_of_drives(void);

/* Checkpoints go to @store from now on. */
void cp_secret_note_start(const CpStartOptions *opts, CpStore *store);
/* The VM's state comes from @store, to which it has not been writing. */
void cp_secret_note_load(CpStore *store);

/* This fails a checkpoint that would put secret data into a plain store. */
extern const CpCaptureOps cp_capture_secret;

#endif
