/*
 * The VM generation id.  Everything needs the BQL.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_HW_GENERATION_H
#define CP_HW_GENERATION_H

/* The VM is about to repeat a recorded run, so its last load changes no id. */
void cp_generation_keep(void);

/* Keep input from the guest until it has handled the news of its id. */
void cp_generation_hold_input(void);
void cp_generation_release_input(void);

#endif
