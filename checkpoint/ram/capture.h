/*
 * The staging area: copies of pages that wait for the writer
 *
 * A page that is copied again replaces its earlier copy, so the area grows
 * with the dirty set, not with the number of passes.  One thread at a time.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_STAGE_H
#define CHECKPOINT_STAGE_H

typedef struct CpStage CpStage;

CpStage *cp_stage_new(void);
void cp_stage_free(CpStage *stage);

size_t cp_stage_count(CpStage *stage);
/* How many more pages fit without allocating or faulting. */
size_t cp_stage_room(CpStage *stage);
/* Make that at least @pages, if memory allows. */
bool cp_stage_reserve(CpStage *stage, size_t pages);

/* Page numbers must be below this. */
void cp_stage_set_limit(CpStage *stage, uint64_t pages);
/* Where to copy @page to, or NULL if out of memory. */
void *cp_stage_place(CpStage *stage, uint64_t page);
/* The copy of @page, or NULL. */
const void *cp_stage_get(CpStage *stage, uint64_t page);
/* Empty the area, and keep room for no more than @pages. */
void cp_stage_clear(CpStage *stage, size_t pages);

#endif
