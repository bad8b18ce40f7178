/*
 * Keeping the members of a group at one time
 *
 * A load starts a new timeline.  Members are on the same one if they have
 * loaded the same checkpoint of their group, and none has run on it before the
 * others loaded it.  Only then do they get each other's frames, and only then
 * can their parts make a checkpoint.
 *
 * Everything here needs the BQL.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_TIMELINE_H
#define CHECKPOINT_TIMELINE_H

#include "qapi/qapi-types-checkpoint-group.h"

struct CpManifest;

/* checkpoint/member.c */

/* Refuse a load that would part this VM from its group. */
bool cp_member_may_load(const struct CpManifest *manifest, Error **errp);
/* The same for QEMU's own snapshots, which have no frames in flight. */
bool cp_member_may_loadvm(Error **errp);

/* net/timeline.c */

const CpTimeline *cp_timeline(void);
/* The latest generation in which any member is known to have run. */
int64_t cp_timeline_spent(void);
/* Has it peers, in a group that it has had a part in or is @loading? */
bool cp_timeline_linked(const struct CpManifest *loading);
/* Waits briefly for the peers to say that they are paused. */
bool cp_timeline_peers_paused(Error **errp);

/* The VM has loaded @manifest, or with NULL one of QEMU's snapshots. */
void cp_timeline_loaded(const struct CpManifest *manifest, bool powered_off);
/* Has it been loaded as powered off, and not been started since? */
bool cp_timeline_still_off(void);
/* The VM takes part in a checkpoint with @epoch, which all members hear. */
void cp_timeline_takes_part(int64_t epoch);
void cp_timeline_committed(int64_t epoch);

#endif
