/*
 * A group's checkpoint: its members' maps, under one id
 *
 * These need no VM and no lock.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_GROUP_H
#define CHECKPOINT_GROUP_H

#include "cp/checkpoint/store/store.h"
#include "qapi/qapi-types-checkpoint-group.h"

bool cp_member_name_check(const char *name, Error **errp);
bool cp_is_group(const CpManifest *manifest);
CpGroup *cp_group_read(CpStore *store, const CpManifest *manifest,
                       Error **errp);

/* A map's name without its member's, if it has one. */
const char *cp_member_map_name(const char *name);
/* As if it were a checkpoint of the one VM; of NULL, @manifest itself. */
CpManifest *cp_member_view(const CpManifest *manifest, const char *member,
                           Error **errp);

/* For a prepared @writer.  Returns the checkpoint's id, or CP_NO_ID. */
int64_t cp_group_commit(CpStore *store, CpWriter *writer, CpMemberList *members,
                        int64_t parent, const char *label, int64_t since,
                        Error **errp);

#endif
