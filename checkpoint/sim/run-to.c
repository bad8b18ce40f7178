/*
 * run-to-cp: starting a leg, keeping it to its budget, and ending it
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/sim.h"
#include "cp/checkpoint/replay/replay.h"
#include "cp/migration/devices.h"
#include "exec/tb-flush.h"
#include "hw/core/cpu.h"
#include "qapi/error.h"
#include "qapi/qapi-events-checkpoint.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "system/cpu-timers.h"
#include "system/cpus.h"
#include "system/replay.h"
#include "system/reset.h"
#include "system/runstate.h"
#include "replay/replay-internal.h"
#include "internal.h"

/* No host is faster, even where each byte of a string move counts. */
#define PATIENT_INSTRUCTIONS_PER_NS 32
#define PATIENT_MIN_NS SCALE_MS
/* After a load from KVM, the PIT's next tick is up to a whole period late. */
#define LATE_TICK_NS (55 * SCALE_MS)
/* No host leaves a guest that is awake with so few instructions for so long. */
#define SPIN_INSTRUCTIONS 1000
#define SPIN_NS (500 * SCALE_MS)
/* A replay is all on one thread, so it never has to wait for its next event. */
#define STUCK_TURNS 1000

typedef struct Budget {
    int64_t instructions;
    int64_t ns;
    double ns_per_instruction;
} Budget;

bool cp_guest_took_input;

static struct {
    bool moved; /* the VM has left the checkpoint that it loaded or reached */
    CpLeg leg;
    CpReached *result; /* NULL unless a leg is in progress */
    bool ending;
    int64_t first_instruction;
    Budget budget;
    Budget patience; /* applies until there is input */
    void (*arrived)(int64_t id);

    uint64_t replay_position;
    int stuck_turns;

    QEMUBH *end_bh;
    CpReached *reached;
} sim;

bool cp_sim_running(void)
{
    return sim.result;
}

int64_t cp_sim_instructions(void)
{
    return sim.result ? cp_replay_instructions() - sim.first_instruction : 0;
}

const CpReached *cp_sim_reached(void)
{
    return sim.reached;
}

void cp_sim_slept(int64_t ns)
{
    if (sim.result) {
        sim.result->idle_ns += ns;
    }
}

/* Returns how many more instructions may run. */
static int64_t stop_as(CpEnd end, const char *reason)
{
    CPUState *cpu;

    sim.ending = true;
    sim.result->end = end;
    sim.result->reason = g_strdup(reason);
    CPU_FOREACH(cpu) {
        cpu_pause(cpu);
    }
    qemu_bh_schedule(sim.end_bh);
    return 0;
}

static int64_t replay_turn(void)
{
    uint64_t position = replay_state.current_icount +
                        replay_state.current_event;

    if (cp_replay_at_end()) {
        return stop_as(CP_END_EXACT, NULL);
    }
    if (position != sim.replay_position || qemu_reset_requested_get()) {
        sim.replay_position = position;
        sim.stuck_turns = 0;
    } else if (++sim.stuck_turns == STUCK_TURNS) {
        return stop_as(CP_END_FAILED, "the replay diverged: the guest does "
                       "not do what its log has next");
    }
    return INT64_MAX;
}

/* A guest that spins is in the checkpoint's state at every turn of its loop. */
static bool arrived_too_soon(void)
{
    return !cp_guest_took_input && !cp_goal_asleep() &&
           cp_sim_instructions() < SPIN_INSTRUCTIONS &&
           (double)sim.leg.to->guest_ns - sim.leg.from->guest_ns > SPIN_NS;
}

static int64_t free_turn(void)
{
    const Budget *budget = cp_guest_took_input ? &sim.budget : &sim.patience;
    int64_t done = cp_sim_instructions();
    int64_t left = budget->instructions - (done - sim.leg.repeats);
    double left_ns = budget->ns - sim.result->idle_ns -
                     done * budget->ns_per_instruction;
    double agreement = cp_goal_met();
    int64_t due;

    if (sim.leg.err) {
        return stop_as(CP_END_FAILED, NULL);
    }
    if (agreement >= 0 && (cp_goal_doubtful() || arrived_too_soon())) {
        return stop_as(CP_END_BOUNDED, "a vCPU has the same registers at both "
                       "ends, so it is unknown how much that one ran");
    }
    if (agreement >= 0) {
        sim.result->has_agreement = true;
        sim.result->agreement = agreement;
        return stop_as(CP_END_MATCHED, NULL);
    }
    if (left <= 0 || left_ns < 1) {
        return stop_as(CP_END_BOUNDED, "its budget ran out");
    }
    if (all_cpu_threads_idle()) {
        due = qemu_clock_deadline_ns_all(QEMU_CLOCK_VIRTUAL,
                                         ~QEMU_TIMER_ATTR_EXTERNAL);
        if (due < 0) {
            return stop_as(CP_END_BOUNDED, "the guest sleeps with no timer");
        }
        cp_replay_skip_time(MIN(due, left_ns));
        return 0;
    }
    if (left * budget->ns_per_instruction > left_ns) {
        left = MIN(left_ns / budget->ns_per_instruction + 1, 1e18);
    }
    return left;
}

int64_t cp_sim_turn(void)
{
    if (!sim.result || sim.ending) {
        return sim.result ? 0 : INT64_MAX;
    }
    return replay_mode == REPLAY_MODE_PLAY ? replay_turn() : free_turn();
}

static void leg_clear(CpLeg *leg)
{
    cp_manifest_unref(leg->from);
    cp_manifest_unref(leg->to);
    qapi_free_CpMachine(leg->machine);
    g_free(leg->start);
    g_free(leg->end);
    error_free(leg->err);
    cp_store_unref(leg->store);
    *leg = (CpLeg) {};
}

/* The guest has stopped the VM, or something has failed. */
static void judge_stop(void)
{
    RunState state = runstate_get();

    if (state != RUN_STATE_SHUTDOWN && state != RUN_STATE_GUEST_PANICKED) {
        sim.result->end = CP_END_FAILED;
    } else if (replay_mode == REPLAY_MODE_PLAY) {
        cp_replay_catch_up();
        sim.result->end = cp_replay_at_end() ? CP_END_EXACT : CP_END_FAILED;
    } else {
        sim.result->end = state == RUN_STATE_SHUTDOWN &&
                          sim.leg.machine->powered_off ? CP_END_MATCHED
                                                       : CP_END_BOUNDED;
    }
    if (sim.result->end == CP_END_FAILED || sim.result->end == CP_END_BOUNDED) {
        sim.result->reason = g_strdup_printf("the VM stopped in state '%s'",
                                             RunState_str(state));
    }
}

/* The steps of a recording's pause, so that the next leg can follow. */
static bool confirm_replay(Error **errp)
{
    g_autoptr(CpSectionList) sections = NULL;
    g_autoptr(GBytes) devices = cp_devices_save(&sections, errp);

    return devices && cp_verify(&sim.leg, errp) &&
           cp_replay_settle(sections, devices, errp);
}

static void end_leg(void *unused)
{
    CpReached *result = sim.result;
    CPUState *cpu;

    if (!sim.ending) {
        sim.ending = true;
        judge_stop();
    } else if (runstate_is_running()) {
        vm_stop(RUN_STATE_PAUSED);
    }
    result->instructions = cp_sim_instructions();
    result->input = cp_guest_took_input;
    if (result->end == CP_END_EXACT) {
        confirm_replay(&sim.leg.err);
    }
    if (sim.leg.err) {
        result->end = CP_END_FAILED;
        g_free(result->reason);
        result->reason = g_strdup(error_get_pretty(sim.leg.err));
    }
    CPU_FOREACH(cpu) {
        cp_plugins_leave(cpu);
    }
    cp_goal_clear();
    cp_verify_end();
    cp_replay_open(NULL, NULL, &error_abort);
    leg_clear(&sim.leg);

    if (result->end == CP_END_EXACT || result->end == CP_END_MATCHED) {
        sim.moved = false;
        sim.arrived(result->id);
    }
    qapi_free_CpReached(sim.reached);
    sim.reached = g_steal_pointer(&sim.result);
    qapi_event_send_cp_reached(result);
}

void cp_sim_cancel(Error **errp)
{
    if (!sim.result) {
        error_setg(errp, "No run-to-cp is in progress");
        return;
    }
    if (!sim.ending) {
        sim.ending = true;
        sim.result->end = CP_END_FAILED;
        sim.result->reason = g_strdup("it was cancelled");
    }
    qemu_bh_cancel(sim.end_bh);
    end_leg(NULL);
}

static void machine_was_reset(void *unused)
{
    sim.moved = true;
}

static void vm_state_changed(void *opaque, bool running, RunState state)
{
    sim.moved |= running;
    if (sim.result && !sim.ending &&
        (state == RUN_STATE_SHUTDOWN || state == RUN_STATE_GUEST_PANICKED ||
         state == RUN_STATE_INTERNAL_ERROR || state == RUN_STATE_IO_ERROR ||
         state == RUN_STATE_WATCHDOG)) {
        qemu_bh_schedule(sim.end_bh);
    }
}

static void init_once(void)
{
    if (!sim.end_bh) {
        /* Nested event loops do not poll this context. */
        sim.end_bh = aio_bh_new(iohandler_get_aio_context(), end_leg, NULL);
        qemu_add_vm_change_state_handler(vm_state_changed, NULL);
        qemu_register_reset(machine_was_reset, NULL);
    }
}

void cp_sim_loaded(void)
{
    if (cp_replay_on) {
        init_once();
        sim.moved = runstate_is_running();
    }
}

static bool check_start(int64_t from, const CpRunOptions *opts, Error **errp)
{
    if (!cp_replay_on || icount_enabled() != ICOUNT_PRECISE) {
        error_setg(errp, "run-to-cp needs -icount shift=N with rr=record, or "
                   "with rr=replay for an exact recording");
    } else if (!runstate_check(RUN_STATE_PAUSED) &&
               !runstate_check(RUN_STATE_PRELAUNCH)) {
        error_setg(errp, "The VM must be paused at a checkpoint; start with "
                   "-S, or use stop and load-cp");
    } else if (sim.moved) {
        error_setg(errp, "The VM has moved on from checkpoint %" PRId64 ", so "
                   "the count would be wrong; use load-cp first", from);
    } else if (opts->id <= from) {
        error_setg(errp, "Checkpoint %" PRId64 " is not later than the VM's, "
                   "which is %" PRId64, opts->id, from);
    } else if (opts->has_q_mips && !(opts->q_mips >= 0.001)) {
        error_setg(errp, "mips must be at least 0.001");
    } else {
        return true;
    }
    return false;
}

static bool read_leg(CpLeg *leg, int64_t from, int64_t to, Error **errp)
{
    leg->from = cp_store_get(leg->store, from, errp);
    leg->to = leg->from ? cp_store_get(leg->store, to, errp) : NULL;
    leg->machine = leg->to ? cp_machine_read(leg->store, leg->to, errp) : NULL;
    leg->end = leg->machine ? cp_vcpus_read(leg->store, leg->to, errp) : NULL;
    leg->start = leg->end ? cp_vcpus_read(leg->store, leg->from, errp) : NULL;
    return leg->start;
}

static bool begin_replay(CpLeg *leg, Error **errp)
{
    if (leg->to->parent != leg->from->id ||
        !cp_manifest_map(leg->to, CP_REPLAY_MAP, NULL)) {
        error_setg(errp, "Checkpoint %" PRId64 " has no log that starts at "
                   "checkpoint %" PRId64 "; use rr=record to run without one",
                   leg->to->id, leg->from->id);
        return false;
    }
    sim.stuck_turns = 0;
    return cp_replay_open(leg->store, leg->to, errp) && cp_verify_begin(errp);
}

static void set_budget(const CpLeg *leg, const CpRunOptions *opts)
{
    /* A store may hold any times at all. */
    double ns = MAX((double)leg->to->guest_ns - leg->from->guest_ns,
                    PATIENT_MIN_NS);

    sim.budget = (Budget) {
        .instructions = opts->has_max_instructions
                        ? MIN(opts->max_instructions, INT64_MAX) : INT64_MAX,
        .ns = opts->has_max_ns ? MIN(opts->max_ns, INT64_MAX) : INT64_MAX,
        .ns_per_instruction = opts->has_q_mips ? 1e3 / opts->q_mips : 0,
    };
    ns = MIN(ns, 1e17);
    sim.patience = !opts->patient ? sim.budget : (Budget) {
        .instructions = ns * PATIENT_INSTRUCTIONS_PER_NS,
        .ns = 2 * ns + LATE_TICK_NS,
    };
}

bool cp_sim_start(CpStore *store, int64_t from, const CpRunOptions *opts,
                  void (*arrived)(int64_t id), Error **errp)
{
    CpLeg *leg = &sim.leg;

    if (!check_start(from, opts, errp)) {
        return false;
    }
    leg->store = cp_store_ref(store);
    if (!read_leg(leg, from, opts->id, errp) ||
        (replay_mode == REPLAY_MODE_PLAY && !begin_replay(leg, errp))) {
        cp_replay_open(NULL, NULL, &error_abort);
        leg_clear(leg);
        return false;
    }
    init_once();
    if (replay_mode == REPLAY_MODE_RECORD) {
        leg->count_repeats = opts->rep_once;
        cp_goal_set(leg);
    }
    set_budget(leg, opts);
    cp_plugins_begin(opts->warm_up);
    tb_flush(first_cpu);

    /* The last leg's code may have gone on counting. */
    leg->repeats = 0;
    sim.result = g_new0(CpReached, 1);
    sim.result->id = opts->id;
    sim.ending = false;
    sim.first_instruction = cp_replay_instructions();
    sim.arrived = arrived;
    cp_guest_took_input = false;
    vm_start();
    return true;
}
