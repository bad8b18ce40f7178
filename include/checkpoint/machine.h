/*
 * The machine as a whole: its description, and whether it can be saved
 *
 * All need the BQL.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_MACHINE_H
#define CHECKPOINT_MACHINE_H

#include "checkpoint/store.h"
#include "qapi/qapi-types-checkpoint-machine.h"

#define CP_MACHINE_MAP "machine"

/* Is the VM in a migration, or waiting for one, or gone through one? */
bool cp_machine_migrating(void);
/* Can this VM be saved or loaded now? */
bool cp_machine_ready(Error **errp);

/* Fill in all but drives and sections, which their participants add. */
void cp_machine_describe(CpMachine *machine);
GBytes *cp_machine_encode(CpMachine *machine);
CpMachine *cp_machine_read(CpStore *store, const CpManifest *manifest,
                           Error **errp);
/* Compare what cp_machine_describe() gave with this VM. */
bool cp_machine_check(const CpMachine *machine, Error **errp);

#endif
