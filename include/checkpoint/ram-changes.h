/*
 * The pages that a rollback has to look at, and quick copies of them
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_RAM_CHANGES_H
#define CHECKPOINT_RAM_CHANGES_H

#include "cp/checkpoint/engine/load.h"
#include "cp/checkpoint/ram/ram.h"

/* More pages than this are worth threads, and are not worth keeping. */
#define CP_FEW_CHANGES 4096

/* Set in @pages where the load's checkpoint differs from its base. */
bool cp_ram_changes(const CpLoad *load, const CpRamBlock *block,
                    unsigned long *pages, Error **errp);
/*
 * A page of the load's checkpoint, good until the next call; or NULL.  Those of
 * the last checkpoint are kept for as long as it is loaded again and again.
 */
const void *cp_ram_changes_read(const CpLoad *load, const CpRamBlock *block,
                                CpMap *map, uint64_t page, Error **errp);
void cp_ram_changes_forget(void);
/* By its number among all RAM, if the capture of @manifest still has it. */
const void *cp_ram_staged_copy(const CpManifest *manifest, uint64_t page);

#endif
