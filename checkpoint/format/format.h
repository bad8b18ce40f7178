/*
 * What a checkpoint holds: the names of its maps, and its description
 *
 * Nothing in this folder needs a running VM, so the tools link it too.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_FORMAT_FORMAT_H
#define CP_FORMAT_FORMAT_H

#include "cp/checkpoint/store/store.h"
#include "cp/util/array.h"
#include "qapi/qapi-types-checkpoint-group.h"
#include "qapi/qapi-types-checkpoint-machine.h"
#include "qemu/units.h"

#define CP_DEVICES_MAP "devices"
#define CP_MACHINE_MAP "machine"
#define CP_NATIVE_MAP "native"
#define CP_REGISTERS_MAP "registers"
#define CP_REPLAY_MAP "replay"
#define CP_VCPUS_MAP "vcpus"
#define CP_DISK_PREFIX "disk/"
#define CP_RAM_PREFIX "ram/"

/* The label of the newest checkpoint that shows a crashed guest */
#define CP_CRASH_LABEL "crash"

/* The staging area numbers pages with 32 bits. */
#define CP_RAM_LIMIT (4 * TiB)
/* A writable drive has two bitmaps, of 32 MiB for each TiB. */
#define CP_DISK_LIMIT (64 * TiB)
/* The manifest, which names all drives, has to fit into one chunk. */
#define CP_DRIVES_LIMIT 256
/* The most JSON that is read from a map */
#define CP_DESCRIPTION_MAX (16 * MiB)

/* An input visitor for the JSON in the map @name, or NULL. */
Visitor *cp_description_open(CpStore *store, const CpManifest *manifest,
                             const char *name, Error **errp);
/* An output visitor for structs, lists, integers, booleans and strings */
Visitor *cp_description_new(void);
/* Free that one, and return its JSON. */
GBytes *cp_description_close(Visitor *v);

GBytes *cp_machine_encode(CpMachine *machine);
CpMachine *cp_machine_read(CpStore *store, const CpManifest *manifest,
                           Error **errp);
/* NULL if @machine has no drive @name. */
const CpDrive *cp_machine_drive(const CpMachine *machine, const char *name);
/* The map of @drive, and the backing image that it needs; NULL if none. */
const CpMapRoot *cp_drive_map(const CpManifest *manifest, const CpDrive *drive);
const CpBacking *cp_drive_backing(const CpManifest *manifest,
                                  const CpDrive *drive);
/* What @drive reads as, also if it has no map.  Its size is 0 if empty. */
CpMapRoot cp_drive_contents(const CpManifest *manifest, const CpDrive *drive);
/* Does @manifest have the map that @drive needs, and are the sizes possible? */
bool cp_drive_fits(const CpManifest *manifest, const CpDrive *drive);
/* The drive @name, unless it is empty.  For NULL, the only one that is not. */
const CpDrive *cp_find_drive(const CpManifest *manifest,
                             const CpMachine *machine, const char *name,
                             Error **errp);

bool cp_shows_crash(CpStore *store, const CpManifest *manifest);
/* The newest checkpoint, passing over those of a crashed guest if it can. */
CpManifest *cp_find_newest(CpStore *store, Error **errp);
/* False unless @text is all digits.  Too large a number becomes INT64_MAX. */
bool cp_parse_id(const char *text, int64_t *id);
/* The checkpoint that the id or label @name means. */
CpManifest *cp_find_named(CpStore *store, const char *name, Error **errp);

/* A group's checkpoint has the maps of all its members, under one id. */

bool cp_member_name_check(const char *name, Error **errp);
bool cp_is_group(const CpManifest *manifest);
CpGroup *cp_group_read(CpStore *store, const CpManifest *manifest,
                       Error **errp);
/* A map's name, without the prefix that names a group's member. */
const char *cp_member_map_name(const char *name);
/* A manifest with just the maps of @member; if that is NULL, @manifest. */
CpManifest *cp_member_view(const CpManifest *manifest, const char *member,
                           Error **errp);
/* For a prepared @writer.  Returns the checkpoint's id, or CP_NO_ID. */
int64_t cp_group_commit(CpStore *store, CpWriter *writer, CpMemberList *members,
                        int64_t parent, const char *label, int64_t since,
                        Error **errp);

#endif
