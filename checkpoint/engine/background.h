/*
 * Reading a store without holding up the main loop, the guest or the engine
 *
 * All of this needs the BQL, and the jobs run without it.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_ENGINE_BACKGROUND_H
#define CP_ENGINE_BACKGROUND_H

#include "worker.h"

/* Run @job in a thread and then @done in the main loop, unless this fails. */
bool cp_background(CpJobFunc *job, CpJobFunc *done, void *opaque, Error **errp);
/* Run @job in a thread, and wait for it. */
bool coroutine_fn cp_co_background(CpJobFunc *job, void *opaque, Error **errp);
/* Hold up the main loop until no job is left. */
void no_coroutine_fn cp_background_drain(void);

#endif
