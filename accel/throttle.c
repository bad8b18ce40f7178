/*
 * Slowing the guest down
 *
 * Migration's throttle lets a vCPU run for 10 ms and then sleep for up to a
 * second, which would be a longer pause than the one that it is to prevent.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/core/cpu.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "system/cpus.h"
#include "system/replay.h"
#include "system/runstate.h"
#include "throttle.h"

/* Naps are this long, unless the runs between them would then be too short. */
#define NAP_US 500
/* A vCPU takes a good part of this just to wake up and to stop. */
#define LEAST_US 100

static struct {
    QEMUTimer *timer; /* pending while the guest is throttled */
    int64_t nap_us;
    int64_t run_us;
    int64_t nap_ends_us;
    int64_t total_us;
} throttle;

static int64_t now_us(void)
{
    return qemu_clock_get_us(QEMU_CLOCK_REALTIME);
}

/* It ends early for whoever waits for this vCPU. */
static void nap(CPUState *cpu, run_on_cpu_data unused)
{
    while (!cpu->stop && cpu_work_list_empty(cpu)) {
        int64_t left_us = throttle.nap_ends_us - now_us();

        if (left_us <= 0) {
            break;
        }
        bql_unlock();
        g_usleep(MIN(left_us, 2 * LEAST_US));
        bql_lock();
    }
}

static void begin_nap(void *unused)
{
    CPUState *cpu;

    throttle.nap_ends_us = now_us() + throttle.nap_us;
    throttle.total_us += throttle.nap_us;
    CPU_FOREACH(cpu) {
        async_run_on_cpu(cpu, nap, RUN_ON_CPU_NULL);
    }
    timer_mod(throttle.timer, throttle.nap_ends_us + throttle.run_us);
}

bool cp_can_throttle(void)
{
    return runstate_is_running() && replay_mode == REPLAY_MODE_NONE;
}

void cp_throttle(double share, int64_t longest_us)
{
    double naps_per_run = (1 - share) / share;
    int64_t most_us = MAX(longest_us, LEAST_US);

    GLOBAL_STATE_CODE();
    if (!throttle.timer) {
        throttle.timer = timer_new_us(QEMU_CLOCK_REALTIME, begin_nap, NULL);
    }
    if (share >= 1 || !cp_can_throttle()) {
        timer_del(throttle.timer);
        throttle.nap_ends_us = 0;
        return;
    }
    throttle.nap_us = MIN(MAX(NAP_US, LEAST_US * naps_per_run), most_us);
    throttle.run_us = MAX(throttle.nap_us / naps_per_run, LEAST_US);
    if (!timer_pending(throttle.timer)) {
        begin_nap(NULL);
    }
}

int64_t cp_throttled_ms(void)
{
    return throttle.total_us / 1000;
}
