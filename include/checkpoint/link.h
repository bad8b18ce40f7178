/*
 * Links between the members of a group
 *
 * Each member has an epoch, which its checkpoints raise.  A frame carries its
 * sender's.  One from a later epoch waits for the receiver's checkpoint, and
 * one from an earlier epoch that the guest did not have by then is saved with
 * it.
 *
 * Everything here needs the BQL.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_LINK_H
#define CHECKPOINT_LINK_H

#include "qapi/qapi-types-checkpoint-group.h"

#define CP_EPOCH_LIMIT (1LL << 53)

int64_t cp_links_epoch(void);
/* Do nothing unless @epoch is later. */
void cp_links_advance(int64_t epoch);

CpLinkInfoList *cp_links_info(void);

#endif
