/*
 * start-cp's keep: only the newest checkpoints of a run, and the labelled ones
 *
 * For the engine's coroutine.  Space is given back by a thread of its own.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_KEEP_H
#define CHECKPOINT_KEEP_H

#include "cp/checkpoint/engine/worker.h"
#include "cp/checkpoint/store/store.h"

typedef struct CpKeep CpKeep;

CpKeep *cp_keep_new(CpStore *store, int64_t count);
/*
 * @manifest is durable: have @worker drop what it replaces.  Unless it @counts
 * as one of the newest, it must have a label.
 */
void coroutine_fn cp_keep_add(CpKeep *keep, const CpManifest *manifest,
                              bool counts, CpWorker *worker);
/* A checkpoint has failed, perhaps for want of space. */
void cp_keep_make_room(CpKeep *keep);
/* Give back what is left to give, and free @keep. */
void coroutine_fn cp_keep_end(CpKeep *keep);

#endif
