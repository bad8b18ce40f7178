/*
 * Loading RAM while the guest already runs, through userfaultfd
 *
 * There is at most one such load at a time.  Functions need the BQL unless they
 * say otherwise.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_LAZY_H
#define CHECKPOINT_LAZY_H

#include "cp/checkpoint/store/store.h"
#include "ram.h"

/*
 * Start to fill @blocks, which must be private, anonymous and without a page.
 * Takes a reference to them and to @manifest's pin.
 */
bool cp_lazy_start(CpStore *store, const CpManifest *manifest,
                   GPtrArray *blocks, Error **errp);
/* Unless a page has failed already, any that does now stops the VM. */
bool cp_lazy_commit(Error **errp);
/* After that, if there is a load: fetch also what nobody has asked for. */
void cp_lazy_fill(void);
/* Instead of those two: leave the pages that are missing as zeros. */
void cp_lazy_cancel(void);
/* Wait for any load to end.  For the top of the main loop. */
void cp_lazy_settle(void);

/* Are pages still missing?  Any thread may call this and the next. */
bool cp_lazy_pending(void);
void cp_lazy_wait(void);
/* Has all that was read from RAM so far been right? */
bool cp_lazy_check(Error **errp);

#endif
