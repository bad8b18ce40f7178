/*
 * Describing, for a landmark, all memory that a stretch may have written
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_NATIVE_WRITTEN_H
#define CP_NATIVE_WRITTEN_H

#include "landmark.h"
#include "mirror.h"

/* Copies of some pages, as the last landmarks saw them */
typedef struct CpCopies CpCopies;

CpCopies *cp_copies_new(void); /* for g_free() */

/* Fill in @mark's words and pages, for the stretch that @mirrors are in. */
void cp_describe_written(CpLandmark *mark, CpMirrors *mirrors,
                         const CpGuestRam *ram, CpCopies *copies);

#endif
