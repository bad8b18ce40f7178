/*
 * Recording and playing events, all on the vCPU thread
 *
 * Stock replay shares the log between two threads, and logs every look at the
 * host's clocks.  It hangs unless both runs have the same host timers, which a
 * machine rebuilt from a store has not.  Here the host's clocks are left out,
 * and sleep is logged as the time that it took.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "accel/tcg/tcg-accel-ops-icount.h"
#include "block/aio.h"
#include "checkpoint/native.h"
#include "cp/accel/timers.h"
#include "hw/core/cpu.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "system/cpu-timers.h"
#include "system/cpus.h"
#include "system/replay.h"
#include "system/runstate.h"
#include "replay/replay-internal.h"
#include "replay.h"

/* Our events reuse the numbers of stock ones. */
#define EVENT_SLEEP (EVENT_CLOCK + REPLAY_CLOCK_VIRTUAL_RT)
#define EVENT_TIMERS (EVENT_CHECKPOINT + CHECKPOINT_CLOCK_VIRTUAL)
#define EVENT_RESET (EVENT_CHECKPOINT + CHECKPOINT_RESET_REQUESTED)
#define EVENT_BOTTOM_HALVES (EVENT_CHECKPOINT + CHECKPOINT_CLOCK_HOST)

/* The main loop waits during a vCPU's turn, so limit that to about 1 ms. */
#define TURN_INSTRUCTIONS (1 << 19)
#define LONGEST_SLEEP_MS 1000
/* A guest could make a device's bottom half schedule itself for ever. */
#define BOTTOM_HALF_ROUNDS 1000

const CpReplayDriver *cp_replay_driver;

static int64_t slept_ns; /* not yet in the guest's time */
static bool playing_timers;

static bool take_event(int event)
{
    bool next = replay_next_event_is(event);

    if (next) {
        replay_finish_event();
    }
    return next;
}

int64_t cp_replay_read_clock(int kind)
{
    return kind == REPLAY_CLOCK_HOST ? get_clock_realtime() : cpu_get_clock();
}

void cp_replay_skip_time(int64_t ns)
{
    if (replay_mode == REPLAY_MODE_RECORD) {
        replay_save_instructions();
        replay_put_event(EVENT_SLEEP);
        replay_put_qword(ns);
    }
    cp_timers_skip(ns);
    if (cp_replay_driver && cp_replay_driver->slept) {
        cp_replay_driver->slept(ns);
    }
}

/* Run all timers that are due, even if the recording ran one more or fewer. */
static void play_timers(void)
{
    unsigned before = replay_state.current_event;

    playing_timers = true;
    qemu_clock_run_timers(QEMU_CLOCK_VIRTUAL);
    playing_timers = false;
    if (replay_state.current_event == before) {
        replay_finish_event();
    }
}

static bool has_bottom_halves(void)
{
    return qatomic_read(&cp_device_bh_context->bh_list.slh_first);
}

/*
 * The main loop would run a device's bottom half whenever the host gets round
 * to it.  Here it runs right after the instruction or event that scheduled it.
 */
static void run_bottom_halves(void)
{
    for (int i = 0; i < BOTTOM_HALF_ROUNDS && has_bottom_halves(); i++) {
        aio_bh_poll(cp_device_bh_context);
    }
}

bool cp_replay_has_work(void)
{
    return replay_has_events() || has_bottom_halves();
}

void cp_replay_finish_work(void)
{
    for (int i = 0; i < BOTTOM_HALF_ROUNDS && cp_replay_has_work(); i++) {
        replay_flush_events();
        run_bottom_halves();
    }
}

static void record_work(void)
{
    for (int i = 0; i < BOTTOM_HALF_ROUNDS && cp_replay_has_work(); i++) {
        if (replay_has_events()) {
            replay_async_events();
            /* A back end holds further input back until this has been taken. */
            qemu_notify_event();
        } else {
            replay_save_instructions();
            replay_put_event(EVENT_BOTTOM_HALVES);
            run_bottom_halves();
        }
    }
}

static void play_event(void)
{
    switch (replay_state.data_kind) {
    case EVENT_SLEEP:
        cp_replay_skip_time(replay_get_qword());
        replay_finish_event();
        break;
    case EVENT_TIMERS:
        play_timers();
        break;
    case EVENT_VCPU:
        cp_replay_play_vcpu();
        break;
    case EVENT_BOTTOM_HALVES:
        replay_finish_event();
        run_bottom_halves();
        break;
    case EVENT_ASYNC ... EVENT_ASYNC_LAST:
        replay_async_events();
        break;
    case EVENT_STRETCH:
        cp_bookmark_note_stretch();
        cp_native_play(cp_replay_vcpu());
        break;
    case EVENT_RESET:
        /* If the guest has not asked, the monitor did. */
        if (!qemu_reset_requested_get()) {
            qemu_system_reset_request(SHUTDOWN_CAUSE_HOST_QMP_SYSTEM_RESET);
        }
        break;
    }
}

bool cp_replay_holds_back(void)
{
    return cp_replay_driver && cp_replay_driver->holds_back &&
           cp_replay_driver->holds_back();
}

bool cp_replay_trap_is_next(void)
{
    return replay_state.data_kind == EVENT_INTERRUPT ||
           replay_state.data_kind == EVENT_EXCEPTION;
}

/* The recording took it in the same turn, before any bottom half. */
static bool trap_was_held_back(void)
{
    return cp_replay_holds_back() && cp_replay_trap_is_next();
}

void cp_replay_catch_up(void)
{
    static bool busy; /* an event may stop the VM, which comes back here */
    unsigned before;

    if (busy) {
        return;
    }
    busy = true;
    if (replay_mode == REPLAY_MODE_PLAY) {
        do {
            before = replay_state.current_event;
            play_event();
            /* Logs from earlier versions have no EVENT_BOTTOM_HALVES. */
            if (replay_state.current_event == before && has_bottom_halves() &&
                !trap_was_held_back()) {
                run_bottom_halves();
                play_event();
            }
        } while (replay_state.current_event != before);
    } else {
        record_work();
    }
    busy = false;
}

bool cp_replay_checkpoint(int checkpoint)
{
    bool play = replay_mode == REPLAY_MODE_PLAY;

    switch (checkpoint) {
    case CHECKPOINT_CLOCK_VIRTUAL:
        if (play) {
            if (playing_timers) {
                take_event(EVENT_TIMERS);
            }
            return playing_timers;
        }
        break;
    case CHECKPOINT_RESET_REQUESTED:
    case CHECKPOINT_SUSPEND_REQUESTED:
        cp_replay_catch_up();
        if (play) {
            /* Outside run-to-cp there is no log whose event to wait for. */
            return take_event(EVENT_CHECKPOINT + checkpoint) ||
                   !cp_replay_driver;
        }
        break;
    default:
        return true;
    }
    replay_save_instructions();
    replay_put_event(EVENT_CHECKPOINT + checkpoint);
    return true;
}

/*
 * A vCPU that asks for a reset or a power-off stops before the VM does, and the
 * others must not go on meanwhile.  Only gdb steps one of them alone.
 */
static bool stopping(void)
{
    bool any = false;
    CPUState *cpu;

    if (cp_replay_driver && cp_replay_driver->waits()) {
        return true;
    }
    CPU_FOREACH(cpu) {
        if (!cpu_can_run(cpu)) {
            any = true;
        } else if (cpu->singlestep_enabled) {
            return false;
        }
    }
    return any;
}

int64_t cp_vcpu_turn(CPUState **cpu)
{
    int64_t allowed = TURN_INSTRUCTIONS;

    *cpu = cp_replay_vcpu();
    if (stopping()) {
        return 0;
    }
    if (replay_mode == REPLAY_MODE_RECORD) {
        if (slept_ns) {
            cp_replay_skip_time(slept_ns);
            slept_ns = 0;
        }
        qemu_clock_run_timers(QEMU_CLOCK_VIRTUAL);
    }
    cp_replay_catch_up();
    if (cp_replay_driver) {
        allowed = MIN(allowed, cp_replay_driver->turn());
    }
    if (replay_mode == REPLAY_MODE_RECORD) {
        allowed = MIN(allowed, cp_replay_choose_vcpu());
    }
    *cpu = cp_replay_vcpu();
    return MIN(icount_percpu_budget(1), allowed);
}

/* The main loop may have logged a reset since the turn began. */
bool cp_vcpu_may_run(CPUState *cpu)
{
    return !cp_replay_on || (cpu == cp_replay_vcpu() && !stopping());
}

void cp_vcpu_ran(void)
{
    cp_native_ran();
    if (cp_replay_driver) {
        cp_replay_driver->ran();
    }
    /* Whoever drains a disk next must not find a completion still to come. */
    if (cp_replay_on && cp_replay_has_work()) {
        BQL_LOCK_GUARD();
        cp_replay_catch_up();
    }
}

static void sleep_until_due(void)
{
    int64_t due = qemu_clock_deadline_ns_all(QEMU_CLOCK_VIRTUAL,
                                             QEMU_TIMER_ATTR_ALL);
    int64_t start = get_clock();

    due = qemu_soonest_timeout(due, LONGEST_SLEEP_MS * SCALE_MS);
    if (due) {
        qemu_cond_timedwait_bql(first_cpu->halt_cond,
                                qemu_timeout_ns_to_ms(due));
        slept_ns += MIN(get_clock() - start, due);
    }
}

static bool has_requests(void)
{
    CPUState *cpu;

    CPU_FOREACH(cpu) {
        if (cpu->stop || !cpu_work_list_empty(cpu)) {
            return true;
        }
    }
    return false;
}

bool cp_vcpu_wait(void)
{
    if (!cp_replay_on) {
        return false;
    }
    if (stopping()) {
        /* QEMU would not wait while another vCPU seems to have work. */
        while (stopping() && !has_requests()) {
            qemu_cond_wait_bql(first_cpu->halt_cond);
        }
        return true;
    }
    if (cp_replay_driver) {
        return true;
    }
    if (replay_mode == REPLAY_MODE_PLAY) {
        qemu_cond_timedwait_bql(first_cpu->halt_cond, LONGEST_SLEEP_MS);
    } else if (all_cpu_threads_idle() && !cp_replay_has_work()) {
        sleep_until_due();
    }
    return true;
}

bool cp_replay_lend_lock(CPUState *cpu)
{
    bool lend = cp_replay_on && replay_mutex_locked() && !qemu_cpu_is_self(cpu);

    if (lend) {
        replay_mutex_unlock();
    }
    return lend;
}

void cp_replay_reclaim_lock(bool lent)
{
    if (lent) {
        bql_unlock();
        replay_mutex_lock();
        bql_lock();
    }
}
