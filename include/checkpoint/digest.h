/*
 * Digests, in hexadecimal, that the caller frees
 *
 * These need no VM and keep no state.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_DIGEST_H
#define CHECKPOINT_DIGEST_H

#include "cp/checkpoint/store/maintenance.h"
#include "qapi/qapi-types-checkpoint-machine.h"

char *cp_digest_text(const char *text);
/* Of what a guest reads from @reader, which has @backing's name and size. */
char * coroutine_fn cp_co_digest(BlockBackend *reader, const CpBacking *backing,
                                 CpProgressFunc *progress, Error **errp);

#endif
