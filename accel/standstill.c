/*
 * Leaving host time out of the clocks of a group's member
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hooks.h"
#include "checkpoint/replay-hooks.h"
#include "checkpoint/standstill.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "system/cpu-timers.h"
#include "system/runstate.h"
#include "system/tcg.h"

/* Long enough for a kernel's periodic jobs to have run once */
#define COLD_NS (10 * NANOSECONDS_PER_SECOND)

static unsigned depth;

static bool cold; /* atomic */
static QEMUTimer *warm_timer;
static VMChangeStateEntry *start_handler;
static __thread bool translating;

void cp_standstill_begin(void)
{
    depth++;
    cpu_disable_ticks();
}

void cp_standstill_end(void)
{
    if (--depth == 0 && runstate_is_live(runstate_get())) {
        cpu_enable_ticks();
    }
}

bool cp_standstill_is_whole(void)
{
    return tcg_enabled() && !icount_enabled();
}

static void started(void *unused)
{
    cp_standstill_end();
}

/* The clocks run again before the devices restart, and before the vCPUs. */
static void hide_start(void *unused, bool running, RunState state)
{
    if (running && !cp_in_pause()) {
        cp_standstill_begin();
        aio_bh_schedule_oneshot(qemu_get_aio_context(), started, NULL);
    }
}

static void warmed_up(void *unused)
{
    qatomic_set(&cold, false);
    cp_late_wakes_show();
    g_clear_pointer(&start_handler, qemu_del_vm_change_state_handler);
    g_clear_pointer(&warm_timer, timer_free);
}

void cp_hide_cold_start(bool hide)
{
    if (cold) {
        warmed_up(NULL);
    }
    if (!hide || !cp_standstill_is_whole()) {
        return;
    }
    qatomic_set(&cold, true);
    cp_late_wakes_hide();
    start_handler = qemu_add_vm_change_state_handler_prio(hide_start, NULL,
                                                          INT_MIN);
    warm_timer = timer_new_ns(QEMU_CLOCK_VIRTUAL, warmed_up, NULL);
    timer_mod(warm_timer, qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL) + COLD_NS);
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
