/*
 * Where the work runs: the engine's coroutine, and worker threads
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_ENGINE_WORKER_H
#define CP_ENGINE_WORKER_H

#include "qemu/coroutine.h"

typedef void CpJobFunc(void *opaque);

/*
 * Stopping a VM is safe only at the top of the main loop: not in a coroutine,
 * and not in the nested event loop of another command.  The engine reads as
 * straight-line code all the same, by handing such steps to cp_co_call().
 */

/* Create the engine's coroutine, which never returns. */
void cp_loop_start(CoroutineEntry *engine);
/* For the engine: run @fn at the top of the main loop. */
void coroutine_fn cp_co_call(CpJobFunc *fn, void *opaque);
/* For the engine: sleep until a cp_loop_wake(), which may be a stale one. */
void coroutine_fn cp_co_wait(void);
/* Any thread may call this. */
void cp_loop_wake(void);
/* For callers that cannot return to the main loop: stand in for it. */
void no_coroutine_fn cp_loop_run_until(const bool *done);

/*
 * A worker is a thread that runs jobs in order, without the BQL.  Copying and
 * compressing share the session's on purpose: checkpointing then keeps one core
 * busy, and not the guest's too.
 */
typedef struct CpWorker CpWorker;

CpWorker *cp_worker_new(void);
/* It must be idle. */
void cp_worker_free(CpWorker *worker);
/* @bytes is the memory that the job takes up until it has run. */
void cp_worker_submit(CpWorker *worker, CpJobFunc *fn, void *opaque,
                      size_t bytes);
/* Do the waiting jobs take up more?  Any thread may call this and the above. */
bool cp_worker_behind(CpWorker *worker, size_t bytes);
/* For the engine: wait until it is idle; submit a job, and do the same. */
void coroutine_fn cp_worker_co_wait(CpWorker *worker);
void coroutine_fn cp_worker_co_run(CpWorker *worker, CpJobFunc *fn,
                                   void *opaque);

/*
 * QEMU ends when an allocation or the start of a thread fails.  Under a limit
 * on the address space or on committed memory, checkpoints therefore take
 * nothing large unless a reserve stays for all the small allocations.  Any
 * thread may ask.
 */

/* Is there room for @bytes and for @threads more threads? */
bool cp_room_for(uint64_t bytes, int threads, Error **errp);
/* How many of @most more threads there is room for. */
int cp_room_threads(int most);
/* How many cores the threads that this one starts may run on. */
int cp_host_cores(void);

#endif
