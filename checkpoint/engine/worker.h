/*
 * The thread that copies, hashes, compresses and writes
 *
 * It runs jobs in order, without the BQL.  Copying and compressing share it on
 * purpose: checkpointing then keeps one core busy, and not the guest's too.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_WORKER_H
#define CHECKPOINT_WORKER_H

#include "qemu/coroutine.h"

typedef struct CpWorker CpWorker;
typedef void CpJobFunc(void *opaque);

CpWorker *cp_worker_new(void);
bool cp_worker_exists(void);
/* It must be idle. */
void cp_worker_free(CpWorker *worker);

/* @bytes is the memory that the job holds until it has run. */
void cp_worker_submit(CpWorker *worker, CpJobFunc *fn, void *opaque,
                      size_t bytes);
/* Do the waiting jobs hold more?  Any thread may call this and the above. */
bool cp_worker_behind(CpWorker *worker, size_t bytes);
/* For the engine's coroutine: wait until it is idle. */
void coroutine_fn cp_worker_co_wait(CpWorker *worker);
/* Submit, and wait until idle. */
void coroutine_fn cp_worker_co_run(CpWorker *worker, CpJobFunc *fn,
                                   void *opaque);

#endif
