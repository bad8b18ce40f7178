/*
 * Running user code natively for a while, and logging where it got to
 *
 * All but cp_runner_log_dirty() need the replay lock.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_NATIVE_STRETCH_H
#define CP_NATIVE_STRETCH_H

#include "cpu.h"

/* The sandbox with all that belongs to it, for one memory map and one CPU */
typedef struct CpRunner CpRunner;

typedef struct CpStretch {
    int64_t ns; /* of the thread's time, and of the guest's */
    int64_t native_ns; /* in user code; an estimate, which may be below 0 */
    int64_t trip_ns; /* what going into the sandbox and back takes of late */
    int new_code; /* pages that it was the first to run */
    /* For TCG, before any interrupt: a replay needs them to catch up. */
    int instructions_next;
} CpStretch;

/* Can the host's CPU do what TCG will be made to do? */
bool cp_runner_check_host(Error **errp);
/* On the vCPU thread.  @x87_traps is what cp_sandbox_probe() has found. */
CpRunner *cp_runner_new(const CPUX86State *env, bool x87_traps, Error **errp);
void cp_runner_free(CpRunner *runner);
void cp_runner_log_dirty(CpRunner *runner);

/* The rest is for a vCPU inside cpu_exec(), between two blocks. */

/* Is it in user code of a kind that a stretch can run? */
bool cp_stretch_possible(CPUState *cpu);
/* If not, it takes a new runner. */
bool cp_runner_fits(CpRunner *runner, const CPUX86State *env);
/* Then a stretch can run no more than a loop; see loop.h. */
bool cp_runner_on_refused_page(const CpRunner *runner, const CPUX86State *env);
/*
 * Run for about @ns, or longer if landmarks are costly.  @stretch is filled in
 * even after an error, which leaves @runner useless.
 */
bool cp_runner_run(CpRunner *runner, CPUState *cpu, int64_t ns,
                   CpStretch *stretch, Error **errp);

#endif
