/*
 * Which pages to leave unprotected, from what one checkpoint saw of them
 *
 * A protected page costs the guest a fault when it is next written.  An
 * unprotected, or hot, one has to be copied in every pause.  Pages are numbered
 * among all RAM.  One thread at a time.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_HEAT_H
#define CHECKPOINT_HEAT_H

#include "cp/checkpoint/ram/ram.h"

typedef struct CpHeat CpHeat;

/* For page numbers below @limit. */
CpHeat *cp_heat_new(uint64_t limit);
void cp_heat_free(CpHeat *heat);

void cp_heat_note_changed(CpHeat *heat, uint64_t page);
void cp_heat_note_unprotected(CpHeat *heat, uint64_t page);

/* From here on, @last is of the checkpoint before, or NULL. */

/* Does the log show @page as dirty, whether it was written or not? */
bool cp_heat_unprotected(const CpHeat *last, uint64_t page);
/*
 * Count up to @most of the block's @dirty pages that will likely be written
 * again, and set them in @hot unless that is NULL.
 */
uint64_t cp_heat_predict(const CpHeat *last, const CpRamBlock *block,
                         const unsigned long *dirty, uint64_t most,
                         unsigned long *hot);
/* How many of @predicted pages to make hot, if a copy takes @copy_ns. */
uint64_t cp_heat_allowance(uint64_t predicted, int64_t copy_ns,
                           int64_t max_pause_us, int64_t interval_us);

#endif
