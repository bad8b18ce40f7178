/*
 * The machine as a whole: its description, and whether it can be saved
 *
 * Functions need the BQL unless they say otherwise.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_MACHINE_H
#define CHECKPOINT_MACHINE_H

#include "cp/checkpoint/store/store.h"
#include "qapi/qapi-types-checkpoint-machine.h"
#include "qapi/qapi-types-run-state.h"

#define CP_MACHINE_MAP "machine"
#define CP_REGISTERS_MAP "registers"
#define CP_REPLAY_MAP "replay"
#define CP_VCPUS_MAP "vcpus"
#define CP_DISK_PREFIX "disk/"

/* Is the VM in a migration, or waiting for one, or gone through one? */
bool cp_machine_migrating(void);
int cp_machine_cpus(void);
/* The host's cores that its vCPUs leave over, but at least one. */
int cp_machine_spare_cores(void);
/* Go to @state from any in which the VM is not running. */
void cp_machine_force_runstate(RunState state);
/* Can this VM be saved or loaded now? */
bool cp_machine_ready(Error **errp);

/* Fill in all that the participants of a capture do not add. */
void cp_machine_describe(CpMachine *machine);
/* Compare what cp_machine_describe() gave with this VM. */
bool cp_machine_check(const CpMachine *machine, Error **errp);

/* The hardware, as it takes to build the same machine again */

void cp_hardware_init(void);
CpComponentList *cp_hardware_describe(void);

/* Stored descriptions.  These need no VM and no lock. */

/* An input visitor for the JSON in the map @name, or NULL. */
Visitor *cp_description_open(CpStore *store, const CpManifest *manifest,
                             const char *name, Error **errp);
/* The JSON of the output visitor @v, which was made for @obj.  Frees both. */
GBytes *cp_description_close(Visitor *v, QObject **obj);

GBytes *cp_machine_encode(CpMachine *machine);
CpMachine *cp_machine_read(CpStore *store, const CpManifest *manifest,
                           Error **errp);
/* What the store has of @drive, and the image that it needs; or NULL. */
const CpMapRoot *cp_drive_map(const CpManifest *manifest, const CpDrive *drive);
const CpBacking *cp_drive_backing(const CpManifest *manifest,
                                  const CpDrive *drive);

#endif
