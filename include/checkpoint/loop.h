/*
 * The coroutine that owns capture and load, and its place in the main loop
 *
 * Stopping a VM is safe only at the top of the main loop: not in a coroutine,
 * and not in the nested event loop of another command.  The engine reads as
 * straight-line code all the same, by handing such steps to cp_co_call().
 *
 * Everything but cp_loop_wake() needs the BQL.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_LOOP_H
#define CHECKPOINT_LOOP_H

#include "qemu/coroutine.h"

/* Create the engine's coroutine, which never returns. */
void cp_loop_start(CoroutineEntry *engine);

/* For the engine: run @fn at the top of the main loop. */
void coroutine_fn cp_co_call(void (*fn)(void *), void *opaque);
/* For the engine: sleep until a cp_loop_wake(), which may be a stale one. */
void coroutine_fn cp_co_wait(void);
void cp_loop_wake(void);

/* For callers that cannot return to the main loop: stand in for it. */
void no_coroutine_fn cp_loop_run_until(const bool *done);
/* For a step: run @fn in a coroutine of its own, and wait for it. */
void no_coroutine_fn cp_run_in_coroutine(CoroutineEntry *fn, void *opaque);

#endif
