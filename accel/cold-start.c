/*
 * Hiding from a group's member that TCG starts cold after a load
 *
 * Translating the code of one timer interrupt takes milliseconds, which the
 * guest would see as a step.  So for a while its clocks stand still whenever
 * TCG translates.  The BQL is held meanwhile, so that no pause can interleave.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/replay-hooks.h"
#include "checkpoint/x86.h"
#include "qemu/main-loop.h"
#include "qemu/seqlock.h"
#include "qemu/timer.h"
#include "system/cpu-timers.h"
#include "system/cpu-timers-internal.h"
#include "system/tcg.h"

/* Long enough for a kernel's periodic jobs to have run once */
#define COLD_NS (10 * NANOSECONDS_PER_SECOND)

static bool cold; /* atomic */
static int64_t warm_at;
static __thread bool holding;

void cp_hide_cold_start(bool hide)
{
    warm_at = qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL) + COLD_NS;
    qatomic_set(&cold, hide && tcg_enabled() && !icount_enabled());
}

void cp_translation_begin(void)
{
    if (!qatomic_read(&cold)) {
        return;
    }
    bql_lock();
    if (qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL) >= warm_at) {
        qatomic_set(&cold, false);
    }
    holding = timers_state.cpu_ticks_enabled;
    if (holding) {
        cpu_disable_ticks();
    } else {
        bql_unlock();
    }
}

void cp_translation_end(void)
{
    if (holding) {
        holding = false;
        cpu_enable_ticks();
        bql_unlock();
    }
}
