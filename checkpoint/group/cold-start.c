/*
 * Hiding from a group's member that TCG starts cold after a load
 *
 * Translating the code of one timer interrupt takes 10 ms, and running it for
 * the first time another 1, which the guest would see as a step.  So for a
 * while its clocks stand still from each translation until TCG next finds
 * code that it has already.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hooks.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "system/runstate.h"
#include "internal.h"

/* Long enough for a kernel's periodic jobs to have run once */
#define COLD_NS (10 * NANOSECONDS_PER_SECOND)
/* How long late wakes are hidden: all members start on the same cores. */
#define CROWDED_MS 200
/* Another vCPU may chain the new code into a loop that looks up no block. */
#define LONGEST_NEW_MS 10

bool cp_in_new_code;

static bool cold; /* atomic */
static __thread bool translating;
static QEMUTimer *warm_timer, *new_code_timer;
static VMChangeStateEntry *start_handler;

static void leave_new_code(void *unused)
{
    if (cp_in_new_code) {
        qatomic_set(&cp_in_new_code, false);
        cp_clocks_resume();
    }
}

void cp_new_code_ends(void)
{
    BQL_LOCK_GUARD();
    leave_new_code(NULL);
}

void cp_translation_begin(void)
{
    if (!qatomic_read(&cold)) {
        return;
    }
    BQL_LOCK_GUARD();
    translating = true;
    cp_clocks_stop();
    if (!cp_in_new_code) {
        qatomic_set(&cp_in_new_code, true);
        cp_clocks_stop();
        timer_mod_anticipate(new_code_timer, LONGEST_NEW_MS +
                             qemu_clock_get_ms(QEMU_CLOCK_REALTIME));
    }
}

void cp_translation_end(void)
{
    if (translating) {
        BQL_LOCK_GUARD();
        translating = false;
        cp_clocks_resume();
    }
}

/* Hide the gap between the clocks' start and that of devices and vCPUs. */
static void hide_start(void *unused, bool running, RunState state)
{
    if (running && !cp_in_pause) {
        cp_hide_late_wakes();
        cp_show_late_wakes_in(CROWDED_MS);
    }
}

static void warmed_up(void *unused)
{
    qatomic_set(&cold, false);
    timer_del(warm_timer);
    qemu_del_vm_change_state_handler(start_handler);
}

void cp_hide_cold_start(bool hide)
{
    if (cold) {
        warmed_up(NULL);
    }
    if (!hide || !cp_clocks_can_stop()) {
        return;
    }
    if (!warm_timer) {
        warm_timer = timer_new_ns(QEMU_CLOCK_VIRTUAL, warmed_up, NULL);
        new_code_timer = timer_new_ms(QEMU_CLOCK_REALTIME, leave_new_code,
                                      NULL);
    }
    qatomic_set(&cold, true);
    timer_mod(warm_timer, qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL) + COLD_NS);
    start_handler = qemu_add_vm_change_state_handler_prio(hide_start, NULL,
                                                          INT_MIN);
    hide_start(NULL, runstate_is_running(), runstate_get());
}
