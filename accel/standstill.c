/*
 * Leaving host time out of the clocks of a group's member
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/replay-hooks.h"
#include "checkpoint/standstill.h"
#include "qemu/main-loop.h"
#include "qemu/seqlock.h"
#include "qemu/timer.h"
#include "system/cpu-timers.h"
#include "system/cpu-timers-internal.h"
#include "system/tcg.h"

/* Long enough for a kernel's periodic jobs to have run once */
#define COLD_NS (10 * NANOSECONDS_PER_SECOND)

static unsigned depth;
static bool were_running;

static bool cold; /* atomic */
static int64_t warm_at;
static __thread bool translating;

void cp_standstill_begin(void)
{
    if (depth++ == 0) {
        were_running = timers_state.cpu_ticks_enabled;
        cpu_disable_ticks();
    }
}

void cp_standstill_end(void)
{
    if (--depth == 0 && were_running) {
        cpu_enable_ticks();
    }
}

bool cp_standstill_is_whole(void)
{
    return tcg_enabled() && !icount_enabled();
}

void cp_hide_cold_start(bool hide)
{
    warm_at = qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL) + COLD_NS;
    qatomic_set(&cold, hide && cp_standstill_is_whole());
}

/*
 * Translating the code of one timer interrupt takes milliseconds, which the
 * guest would see as a step.  The BQL is held so that no stop can interleave.
 */
void cp_translation_begin(void)
{
    if (!qatomic_read(&cold)) {
        return;
    }
    bql_lock();
    if (qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL) >= warm_at) {
        qatomic_set(&cold, false);
    }
    translating = true;
    cp_standstill_begin();
}

void cp_translation_end(void)
{
    if (translating) {
        translating = false;
        cp_standstill_end();
        bql_unlock();
    }
}
