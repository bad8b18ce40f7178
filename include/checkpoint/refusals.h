/*
 * Hardware that checkpoints cannot hold
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_REFUSALS_H
#define CHECKPOINT_REFUSALS_H

/* Does nothing block migration that matters to checkpoints?  Needs the BQL. */
bool cp_blockers_check(Error **errp);

#endif
