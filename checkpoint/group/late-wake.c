/*
 * Hiding from a member that a checkpoint keeps its threads waiting
 *
 * While the main loop is at work, no timer fires and no device answers, so the
 * clocks stand still.  And the worker and the coordinator compete for the
 * host's cores with the main loop, which fires a timer, and with the vCPU that
 * the timer wakes.  While all of these wait, nothing reads the clocks.  So the
 * first to wake sets them back to when it was due, and nobody sees a step.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/target/target.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "system/cpus.h"
#include "system/runstate.h"
#include "internal.h"

static unsigned depth;
static GSource *watch; /* atomic */
static QEMUTimer *end_timer;
static bool polling;
static unsigned locking; /* atomic: vCPU threads that wait for the BQL */
static int64_t due = INT64_MAX; /* virtual time of the next wake, if any */

/* If all threads now wait, note when the first of them ought to wake. */
static void note_due(void)
{
    int64_t wait = 0;

    if (!polling ||
        cp_vcpus_sleeping + qatomic_read(&locking) != cp_vm_cpus()) {
        return;
    }
    if (all_cpu_threads_idle()) {
        wait = qemu_clock_deadline_ns_all(QEMU_CLOCK_VIRTUAL,
                                          QEMU_TIMER_ATTR_ALL);
    }
    if (wait >= 0 && runstate_is_running()) {
        due = qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL) + wait;
    }
}

static void go_back_to_due(void)
{
    int64_t late;

    if (due == INT64_MAX) {
        return;
    }
    late = qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL) - due;
    due = INT64_MAX;
    if (late > 0) {
        cp_clock_take_back(late);
    }
}

static void watch_sleep(bool sleeps)
{
    if (sleeps) {
        note_due();
    } else {
        go_back_to_due();
    }
}

bool cp_vcpu_wants_bql(void)
{
    if (!qatomic_read(&watch) || !qemu_in_vcpu_thread()) {
        return false;
    }
    qatomic_inc(&locking);
    return true;
}

void cp_vcpu_has_bql(void)
{
    qatomic_dec(&locking);
    go_back_to_due();
}

static gboolean before_poll(GSource *source, gint *timeout)
{
    *timeout = -1;
    if (!polling) {
        polling = true;
        note_due();
        cp_clocks_resume();
    }
    return false;
}

static gboolean after_poll(GSource *source)
{
    if (polling) {
        polling = false;
        cp_clocks_stop();
        go_back_to_due();
    }
    return false;
}

/* GLib checks no source if the descriptors have changed during the poll. */
static void poll_notified(Notifier *notifier, void *opaque)
{
    const MainLoopPoll *poll = opaque;

    if (poll->state != MAIN_LOOP_POLL_FILL) {
        after_poll(NULL);
    }
}

static Notifier poll_notifier = { .notify = poll_notified };

static void end_watch(void *unused)
{
    GSource *source = qatomic_xchg(&watch, NULL);

    g_source_destroy(source);
    g_source_unref(source);
    main_loop_poll_remove_notifier(&poll_notifier);
    timer_free(end_timer);
    cp_clocks_resume();
}

static void begin_watch(void)
{
    static GSourceFuncs funcs = { .prepare = before_poll, .check = after_poll };

    cp_clocks_stop();
    end_timer = timer_new_ms(QEMU_CLOCK_REALTIME, end_watch, NULL);
    main_loop_poll_add_notifier(&poll_notifier);
    cp_vcpus_sleep_watch = watch_sleep;
    /* A GSource hears of a wake before the handlers run; the notifier after. */
    qatomic_set(&watch, g_source_new(&funcs, sizeof(*watch)));
    g_source_set_priority(watch, G_PRIORITY_HIGH);
    g_source_attach(watch, NULL);
}

void cp_hide_late_wakes(void)
{
    depth++;
    if (watch) {
        timer_del(end_timer);
    } else if (cp_clocks_can_stop()) {
        begin_watch();
    }
}

void cp_show_late_wakes_in(int64_t ms)
{
    if (--depth == 0 && watch) {
        timer_mod(end_timer, qemu_clock_get_ms(QEMU_CLOCK_REALTIME) + ms);
    }
}
