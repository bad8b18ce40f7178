/*
 * start-cp native=on: its state, and its place in TCG's loop
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "accel/tcg/internal-common.h"
#include "checkpoint/native.h"
#include "cp/accel/timers.h"
#include "cp/checkpoint/engine/capture.h"
#include "cp/checkpoint/replay/replay.h"
#include "exec/address-spaces.h"
#include "exec/exec-all.h"
#include "follow.h"
#include "hw/boards.h"
#include "landmark.h"
#include "policy.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "qemu/lockable.h"
#include "qemu/plugin.h"
#include "qemu/timer.h"
#include "sandbox.h"
#include "system/cpu-timers.h"
#include "system/replay.h"
#include "replay/replay-internal.h"
#include "tcg/tcg.h"

/* The main loop waits during a stretch, and each interrupt takes a while. */
#define LONGEST_NS (4 * SCALE_MS)
#define SHORTEST_NS (500 * SCALE_US)
/* A vCPU that is still on a refused page after so many may be in a loop. */
#define LOOP_INSTRUCTIONS 4096

/* A vCPU's time in user code, since the kernel or a stretch */
typedef struct Visit {
    bool open;
    uint64_t pc; /* where it began */
    int64_t began; /* these two are counts of instructions */
    int64_t due;
    int blocks; /* that TCG has had to translate for it */
} Visit;

/* The session's "native".  The replay lock protects it. */
typedef struct Native {
    CpPolicy *policy;
    Visit *visits; /* by the vCPU's index */
    bool x87_traps;
    const void *code_end; /* of TCG's, between the last two blocks */
    CpNativeInfo info;
    int64_t saved_stretches; /* up to the last checkpoint */
    int64_t frozen_stretches;

    MemoryListener listener;
    bool replaced; /* by a load */
    QemuMutex runner_lock; /* for changing @runner, or else for using it */
    CpRunner *runner; /* made when it is needed */
} Native;

/* Is the session's "native" there and working, and announced in the log? */
bool cp_native_recording;

/* The same as cp_session_get() gives, which is too slow for TCG's loop */
static Native *native;

static void set_runner(Native *n, CpRunner *runner)
{
    QEMU_LOCK_GUARD(&n->runner_lock);
    if (n->runner) {
        cp_runner_free(n->runner);
    }
    n->runner = runner;
}

static void give_up(Native *n, Error *err)
{
    n->info.error = g_strdup(error_get_pretty(err));
    warn_report("Recording under TCG alone, which is slower, since %s",
                n->info.error);
    error_free(err);
    set_runner(n, NULL);
    cp_native_recording = false;
}

/* Have cpu_exec() come round its loop after @count more instructions. */
static void come_back_after(CPUState *cpu, int64_t count)
{
    int64_t excess = cpu->neg.icount_decr.u16.low - count;

    if (excess > 0) {
        cpu->neg.icount_decr.u16.low -= excess;
        cpu->icount_extra += excess;
    }
}

/* End the vCPU's turn after @count instructions, of which one is certain. */
static void end_turn_after(CPUState *cpu, int count)
{
    icount_update(cpu);
    cpu->icount_budget = cpu->neg.icount_decr.u16.low = count;
    cpu->icount_extra = 0;
    cpu->cflags_next_tb = curr_cflags(cpu) | CF_NOIRQ | 1;
}

static int64_t time_to_run(void)
{
    int64_t due = qemu_clock_deadline_ns_all(QEMU_CLOCK_VIRTUAL,
                                             QEMU_TIMER_ATTR_ALL);

    return due < 0 ? LONGEST_NS : CLAMP(due, SHORTEST_NS, LONGEST_NS);
}

/* False if the vCPU had better go on in TCG for now. */
static bool try_stretch(Native *n, CPUState *cpu, uint64_t place, int64_t ran)
{
    CPUX86State *env = cpu_env(cpu);
    Error *err = NULL;
    CpStretch stretch;

    if (!cp_stretch_possible(cpu)) {
        cp_policy_learn(n->policy, place, NULL);
        return true;
    }
    if (!n->runner || n->replaced || !cp_runner_fits(n->runner, env)) {
        set_runner(n, NULL);
        set_runner(n, cp_runner_new(env, n->x87_traps, &err));
    }
    n->replaced = false;
    if (!err && ran < LOOP_INSTRUCTIONS &&
        cp_runner_on_refused_page(n->runner, env)) {
        return false;
    }
    if (!err) {
        cp_runner_run(n->runner, cpu, time_to_run(), &stretch, &err);
        cp_policy_learn(n->policy, place, &stretch);
        n->info.stretches++;
        n->info.ns += stretch.ns;
        if (stretch.instructions_next) {
            end_turn_after(cpu, stretch.instructions_next);
        }
    }
    if (err) {
        give_up(n, err);
    }
    return true;
}

bool cp_native_between_blocks(CPUState *cpu)
{
    bool in_user_code = (cpu_env(cpu)->hflags & HF_CPL_MASK) == 3;
    Visit *visit = &native->visits[cpu->cpu_index];
    uint64_t pc = cpu_env(cpu)->eip;
    int64_t now;

    if (cpu->cflags_next_tb != -1 || (!in_user_code && !visit->open)) {
        return false;
    }
    now = cp_timers_instructions();
    if (!in_user_code) {
        cp_policy_missed(native->policy, visit->pc, now - visit->began,
                         pc == cpu_env(cpu)->lstar);
        visit->open = false;
        return false;
    }
    if (!visit->open) {
        *visit = (Visit) {
            true, pc, now, now + cp_policy_wait(native->policy, pc)
        };
    } else if (native->code_end != tcg_ctx->code_gen_ptr) {
        visit->blocks++;
    }
    native->code_end = tcg_ctx->code_gen_ptr;
    if (visit->due - now < CP_WAIT_MIN ||
        visit->blocks >= cp_policy_worth_blocks(native->policy)) {
        if (try_stretch(native, cpu, visit->pc, now - visit->began)) {
            visit->open = false;
            return true;
        }
        visit->due = now + MAX(now - visit->began, CP_WAIT_MIN);
    }
    come_back_after(cpu, visit->due - now);
    return false;
}

static void log_dirty(MemoryListener *listener, bool last_stage)
{
    Native *n = container_of(listener, Native, listener);

    QEMU_LOCK_GUARD(&n->runner_lock);
    if (n->runner) {
        cp_runner_log_dirty(n->runner);
    }
}

static void native_free(void *opaque)
{
    Native *n = opaque;

    native = NULL;
    cp_native_recording = false;
    memory_listener_unregister(&n->listener);
    set_runner(n, NULL);
    qemu_mutex_destroy(&n->runner_lock);
    g_free(n->info.error);
    g_free(n->visits);
    g_free(n->policy);
    g_free(n);
}

static bool native_check_start(const CpStartOptions *opts, Error **errp)
{
    if (opts->native && (!cp_replay_on || replay_mode != REPLAY_MODE_RECORD)) {
        error_setg(errp, "native is for an exact recording; start with "
                   "-accel tcg -icount shift=2,rr=record -rtc clock=vm");
        return false;
    }
    if (opts->native && test_bit(QEMU_PLUGIN_EV_VCPU_TB_TRANS,
                                 first_cpu->plugin_state->event_mask)) {
        error_setg(errp, "A plugin would not see the code that runs natively; "
                   "give it to the simulation, and not to the recording");
        return false;
    }
    return true;
}

static void native_started(CpSession *session, const CpStartOptions *opts)
{
    Error *err = NULL;
    Native *n;

    if (!opts->native) {
        return;
    }
    n = native = cp_session_set("native", g_new0(Native, 1), native_free);
    n->policy = cp_policy_new();
    n->visits = g_new0(Visit, current_machine->smp.max_cpus);
    n->listener = (MemoryListener) {
        .name = "cp-native",
        .log_sync_global = log_dirty,
    };
    qemu_mutex_init(&n->runner_lock);
    memory_listener_register(&n->listener, &address_space_memory);
    if (!cp_runner_check_host(&err) || !cp_sandbox_probe(&n->x87_traps, &err)) {
        give_up(n, err);
    }
}

/* These write RAM without a word to TCG, and drop all of its code instead. */
static void native_replaced(void)
{
    if (native) {
        native->replaced = true;
    }
}

static void native_loaded(const CpLoad *load)
{
    native_replaced();
}

static void native_status(CpStatus *status)
{
    const Native *n = native;

    if (n) {
        status->native = g_memdup2(&n->info, sizeof(n->info));
        status->native->error = g_strdup(n->info.error);
    }
}

const CpListener cp_native_listener = {
    .check_start = native_check_start,
    .started = native_started,
    .loaded = native_loaded,
    .replaced = native_replaced,
    .status = native_status,
};

/* The replay log has just been cut. */
static bool native_freeze(void *opaque, Error **errp)
{
    CpCapture *cap = opaque;
    Native *n = native;

    if (n && n->info.stretches > n->saved_stretches) {
        uint64_t count = cpu_to_le64(n->info.stretches - n->saved_stretches);

        cp_capture_put_blob(cap, CP_NATIVE_MAP,
                            g_bytes_new(&count, sizeof(count)));
        n->frozen_stretches = n->info.stretches;
        /* Only a replay can count what ran natively. */
        cap->manifest->instructions = 0;
    }
    cp_native_recording = n && !n->info.error;
    if (cp_replay_on) {
        cp_tcg_follow_hardware(cp_native_recording);
    }
    if (cp_native_recording) {
        replay_put_event(EVENT_NATIVE_LOG);
    }
    return true;
}

static void native_end(void *cap, bool committed)
{
    if (native && committed) {
        native->saved_stretches = native->frozen_stretches;
    }
}

const CpCaptureOps cp_capture_native = {
    .freeze = native_freeze,
    .end = native_end,
};
