/*
 * The origin: the checkpoint that RAM was loaded from, outside a session
 *
 * All of this needs the BQL.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_RAM_ORIGIN_H
#define CP_RAM_ORIGIN_H

#include "cp/checkpoint/engine/load.h"
#include "ram.h"

/* As @load ends.  Unless it is @lasting, it goes when the guest runs. */
void cp_ram_origin_set(const CpLoad *load, bool lasting);
/* RAM may differ from it in pages that the dirty log lacks. */
void cp_ram_origin_forget(void);

#endif
