/*
 * Hiding from an idle member that the host is late to wake it
 *
 * The work of a checkpoint competes for the host's cores with the main loop,
 * which fires a timer, and with the vCPU that the timer wakes.  While all of
 * these threads sleep, nothing reads the clocks.  So the first to wake can set
 * them back to when it was due, and no reader sees a step.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hooks.h"
#include "checkpoint/standstill.h"
#include "checkpoint/x86.h"
#include "qemu/timer.h"
#include "system/cpus.h"
#include "system/runstate.h"

/* The coordinator and the other members are at work a little longer. */
#define AFTERMATH_MS 10

static unsigned depth;
static QEMUTimer *end_timer;
static GSource *watch;
static bool polling;
static unsigned sleeping_vcpus;
static int64_t due = INT64_MAX;

static bool all_asleep(void)
{
    unsigned vcpus = 0;
    CPUState *cpu;

    if (!polling) {
        return false;
    }
    CPU_FOREACH(cpu) {
        vcpus++;
    }
    return sleeping_vcpus == vcpus;
}

static void note_due(void)
{
    int64_t wait = 0;

    if (!all_asleep()) {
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
    if (due != INT64_MAX) {
        cp_clock_take_back(MAX(qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL) - due, 0));
        due = INT64_MAX;
    }
}

void cp_vcpu_sleeps(void)
{
    sleeping_vcpus++;
    note_due();
}

void cp_vcpu_wakes(void)
{
    sleeping_vcpus--;
    go_back_to_due();
}

static gboolean before_poll(GSource *source, gint *timeout)
{
    *timeout = -1;
    polling = true;
    note_due();
    return false;
}

static gboolean after_poll(GSource *source)
{
    polling = false;
    go_back_to_due();
    return false;
}

static void end_watch(void *unused)
{
    g_source_destroy(watch);
    g_clear_pointer(&watch, g_source_unref);
    g_clear_pointer(&end_timer, timer_free);
}

void cp_late_wakes_hide(void)
{
    static GSourceFuncs funcs = { .prepare = before_poll, .check = after_poll };

    depth++;
    if (!watch) {
        /* A poll notifier would hear of the wake only after the handlers. */
        watch = g_source_new(&funcs, sizeof(*watch));
        g_source_set_priority(watch, G_PRIORITY_HIGH);
        g_source_attach(watch, NULL);
        end_timer = timer_new_ms(QEMU_CLOCK_REALTIME, end_watch, NULL);
    }
    timer_del(end_timer);
}

void cp_late_wakes_show(void)
{
    if (--depth == 0) {
        timer_mod(end_timer,
                  qemu_clock_get_ms(QEMU_CLOCK_REALTIME) + AFTERMATH_MS);
    }
}
