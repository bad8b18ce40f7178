/*
 * The sandbox's page tables: a mirror of each of the guest's address spaces
 *
 * A mirror gives no right that the guest's own tables do not.  It also lacks a
 * page until the guest's accessed bit is set, and the right to write it until
 * its dirty bit is, so a replay's TCG will change no bit that we have not.
 *
 * The mirror's own dirty bits tell what was written.  Clearing one costs far
 * more than a look at the page, so they stay set: such a page is "warm".
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_NATIVE_MIRROR_H
#define CP_NATIVE_MIRROR_H

#include "code.h"
#include "paging.h"
#include "sandbox.h"

/* Linux maps nothing in the first 64 KiB. */
#define CP_SPARE_PAGE 0xe000

typedef struct CpMirrors CpMirrors;

CpMirrors *cp_mirrors_new(CpSandbox *box, const CpGuestRam *ram, CpCode *code);
void cp_mirrors_free(CpMirrors *m);

/* Has the pool enough pages for one of the next two? */
bool cp_mirrors_have_room(const CpMirrors *m, const CpPaging *paging);
/* Begin a stretch: bring a mirror up to date, and return its root. */
const uint64_t *cp_mirrors_enter(CpMirrors *m, const CpPaging *paging);
/* After a fault: look again at the guest's entry for @address; return ours. */
uint64_t cp_mirrors_refresh(CpMirrors *m, uint64_t address);
/*
 * For the rest of the stretch, map a page of our own as code at CP_SPARE_PAGE.
 * Returns it, or NULL if the guest has anything in that region.
 */
uint8_t *cp_mirrors_map_spare(CpMirrors *m);
void cp_mirrors_leave(CpMirrors *m);

/*
 * Visit each page that this stretch may have written.  @hash has what the last
 * visit left there.  Return whether the page has changed since: one that keeps
 * still for some visits stops being warm.
 */
typedef bool CpWarmFunc(void *opaque, uint64_t physical, uint64_t *hash);
void cp_mirrors_visit_warm(CpMirrors *m, CpWarmFunc *visit, void *opaque);

/* Enter what stretches may have written in QEMU's dirty logs.  Any thread. */
void cp_mirrors_log_dirty(CpMirrors *m);

#endif
