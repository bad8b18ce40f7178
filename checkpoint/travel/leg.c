/*
 * Running forwards through one interval, to a goal or to what is searched for
 *
 * Each turn of the vCPU thread is either some instructions or one trap, so all
 * counting and judging can be done between turns.  Between legs that thread
 * just waits: stopping the VM would complete disk requests ahead of the log.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/exports.h"
#include "checkpoint/native.h"
#include "cp/accel/timers.h"
#include "cp/target/target.h"
#include "qapi/error.h"
#include "qemu/coroutine.h"
#include "qemu/timer.h"
#include "system/cpu-timers.h"
#include "system/cpus.h"
#include "system/replay.h"
#include "replay/replay-internal.h"
#include "trace/trace-cp.h"
#include "internal.h"

/* Waypoints come after this much of the host's time, and take a share of it. */
#define WAYPOINT_NS (20 * SCALE_MS)
#define WAYPOINT_SHARE 8
/* More come before a goal, each leaving a fraction of the way, down to this. */
#define APPROACH_DIVISOR 8
#define APPROACH_INSTRUCTIONS (1 << 15)

/* The leg in progress */
static struct {
    const CpLeg *leg; /* or NULL */
    Coroutine *co;
    Error **errp;
    bool running;
    CpOutcome outcome;
    CpPlace trusted; /* the latest place at which all was well */
    int64_t approach; /* the count at which a waypoint is due for the goal */
} run;

/* The turn in progress */
static struct {
    bool allowed;
    unsigned event; /* of the log; it may play no other */
    bool is_trap;
    bool in_stretch;
    int64_t instructions; /* cp_timers_instructions() at its start */
    int64_t start_ns;
} turn;

/* The latest step, until a search has looked at it */
static struct {
    CPUState *cpu; /* or NULL */
    CpPlace from;
    bool missed_breakpoint;
} step;

static CpPlace here;
static bool lost = true;
static bool interrupted, aborted;
static int64_t ns_to_waypoint;
static CpDevices at_rest;

CpPlace cp_leg_here(void)
{
    return here;
}

bool cp_leg_lost(void)
{
    return lost;
}

void cp_leg_lose(void)
{
    lost = true;
}

void cp_leg_interrupt(bool on)
{
    interrupted = on;
}

static void finish(void *unused)
{
    if (!run.leg) {
        return;
    }
    if (run.outcome == CP_AT_END && !cp_trail_is_followed()) {
        run.outcome = cp_jump_verify(run.errp) ? CP_AT_END : CP_FAILED;
    }
    if (run.outcome == CP_AT_END) {
        cp_route_set_length(here.interval, here.count);
    }
    lost = run.outcome == CP_STRAYED || run.outcome == CP_FAILED;
    here = run.trusted;
    run.leg = NULL;
    aio_co_wake(run.co);
}

/* Returns 0, for a turn's answer of how many instructions may run. */
static int64_t end_as(CpOutcome outcome)
{
    trace_cp_leg_end(here.count, here.traps, outcome);
    run.running = false;
    run.outcome = outcome;
    cp_trail_enable(false);
    cp_at_top_of_main_loop(finish, NULL);
    return 0;
}

/* The vCPU thread */

static void note_match(CPUState *cpu, CpPlace place)
{
    CpSearch *search = run.leg->search;

    search->found = true;
    search->cpu = cpu;
    search->place = place;
    cp_points_take_hits(true);
}

static bool may_hit(const CpSearch *search, CPUState *cpu)
{
    return !search->only || cpu == search->only;
}

/* A vCPU that steps does so from a breakpoint too. */
static bool may_break(const CpSearch *search, CPUState *cpu)
{
    return may_hit(search, cpu) && cpu != search->steps;
}

static void look_back(const CpSearch *search)
{
    CPUState *cpu = g_steal_pointer(&step.cpu);

    if (!cpu) {
        return;
    }
    if (step.missed_breakpoint && may_break(search, cpu)) {
        note_match(cpu, step.from);
    } else if (cpu == search->steps ||
               (cp_points_were_hit() && may_hit(search, cpu))) {
        note_match(cpu, search->backwards ? step.from : here);
    }
    cp_points_take_hits(false);
}

static void look_ahead(const CpSearch *search, CPUState *cpu)
{
    if (replay_state.data_kind != EVENT_INTERRUPT && may_break(search, cpu) &&
        cp_points_has_breakpoint(cpu->cc->get_pc(cpu))) {
        note_match(cpu, here);
    }
}

static bool search_is_over(const CpSearch *search)
{
    return search && search->found && !search->backwards;
}

/* Is the last step complete, with all that the devices do after it? */
static bool between_steps(CPUState *cpu)
{
    return cpu->exception_index < 0 &&
           (replay_state.data_kind == EVENT_INSTRUCTION ||
            (cp_replay_trap_is_next() && !cp_replay_has_work()));
}

/* Only running a stretch's next instruction shows whether it will fault. */
static bool at_goal(void)
{
    return !cp_place_before(here, run.leg->goal) ||
           (here.count == run.leg->goal.count && !cp_replay_trap_is_next() &&
            !cp_native_in_stretch());
}

static void plan_approach(void)
{
    int64_t left = run.leg->goal.count - here.count;

    run.approach = run.leg->goal.count == INT64_MAX ||
                   left < APPROACH_INSTRUCTIONS * APPROACH_DIVISOR
                   ? INT64_MAX : run.leg->goal.count - left / APPROACH_DIVISOR;
}

static void consider_waypoint(bool on_trail)
{
    int64_t start_ns;

    if (ns_to_waypoint > 0 && here.count < run.approach) {
        return;
    }
    start_ns = get_clock();
    if (on_trail && !run.leg->passes_through) {
        cp_waypoint_add(here);
    }
    ns_to_waypoint = MAX(WAYPOINT_NS,
                         (get_clock() - start_ns) * WAYPOINT_SHARE);
    plan_approach();
}

/* Between steps: end the leg, or say how many instructions may follow. */
static int64_t judge(CPUState *cpu)
{
    CpSearch *search = run.leg->search;
    bool on_trail = cp_trail_extend(here);
    int64_t until;

    run.trusted = here;
    if (search) {
        look_back(search);
    }
    if (cp_replay_at_end()) {
        return end_as(CP_AT_END);
    }
    consider_waypoint(on_trail);
    if (search && !search_is_over(search) && !at_goal()) {
        look_ahead(search, cpu);
    }
    if (search_is_over(search) || at_goal()) {
        return end_as(CP_ARRIVED);
    }
    if (interrupted) {
        interrupted = false;
        return end_as(CP_INTERRUPTED);
    }
    until = MIN(run.leg->goal.count, run.approach);
    if (cp_trail_is_followed()) {
        if (!cp_place_before(here, cp_trail_end())) {
            return end_as(CP_STRAYED);
        }
        until = MIN(until, cp_trail_end().count);
    }
    turn.is_trap = cp_replay_trap_is_next();
    if (search && cpu == search->steps && !search->backwards) {
        return 1;
    }
    return MAX(until - here.count, 1);
}

static bool work_is_queued(void)
{
    CPUState *cpu;

    CPU_FOREACH(cpu) {
        if (!cpu_work_list_empty(cpu)) {
            return true;
        }
    }
    return false;
}

static int64_t begin_turn(void)
{
    CPUState *cpu = cp_replay_vcpu();
    int64_t allowed = 0;

    turn.allowed = turn.is_trap = false;
    if (work_is_queued()) {
        return 0;
    }
    cp_waypoint_finish_restore();
    cp_replay_expect_progress();
    if (cp_trail_is_followed() && (cp_replay_failure() || !cp_trail_holds())) {
        return end_as(CP_STRAYED);
    }
    if (cp_replay_failure()) {
        error_setg(run.errp, "%s", cp_replay_failure());
        return end_as(CP_FAILED);
    }
    if (cp_replay_at_end() || between_steps(cpu)) {
        allowed = judge(cpu);
    }
    cp_points_begin_turn(cpu);
    turn.allowed = run.running;
    turn.event = replay_state.current_event;
    turn.in_stretch = cp_native_in_stretch();
    turn.instructions = cp_timers_instructions();
    turn.start_ns = get_clock();
    return allowed;
}

static bool holds_back(void)
{
    return !turn.allowed || replay_state.current_event != turn.event;
}

static void count_step(CPUState *cpu, CpPlace to)
{
    step.cpu = cpu;
    step.from = here;
    step.missed_breakpoint = false;
    here = to;
}

static void end_turn(void)
{
    int64_t ran = cp_timers_instructions() - turn.instructions;
    CPUState *cpu = current_cpu;
    /* The log's event for it follows, and belongs to this step. */
    bool faulted = turn.in_stretch && cpu->exception_index >= 0;

    if (!turn.allowed) {
        return;
    }
    turn.allowed = false;
    ns_to_waypoint -= get_clock() - turn.start_ns;
    if (ran > 1) {
        here = (CpPlace) { here.interval, here.count + ran - 1 };
    }
    if (ran) {
        count_step(cpu, (CpPlace) { here.interval, here.count + 1 });
    }
    if (faulted || (turn.is_trap && replay_state.current_event != turn.event)) {
        CpVcpu state = cp_vcpu_get(cpu);

        count_step(cpu, (CpPlace) { here.interval, here.count,
                                    here.traps + 1 });
        /* No code tests for it if the instruction cannot even be fetched. */
        step.missed_breakpoint = faulted &&
                                 cp_points_has_breakpoint(state.pc);
        cp_trail_note(0, &state, sizeof(state));
    }
}

static bool waits(void)
{
    return !run.running;
}

const CpReplayDriver cp_leg_driver = {
    .turn = begin_turn,
    .ran = end_turn,
    .waits = waits,
    .holds_back = holds_back,
};

/* The main loop */

void cp_leg_rest(void)
{
    /* The devices' state includes the host's ticks. */
    cpu_disable_ticks();
    cp_devices_peek(&at_rest);
}

/* Commands such as nmi and set_link are in no log. */
static bool changed_at_rest(void)
{
    CpDevices now = {};
    bool changed = at_rest.data && (!cp_devices_peek(&now) ||
                                    !g_bytes_equal(now.data, at_rest.data));

    cp_devices_clear(&now);
    return changed;
}

/* Returns CP_ARRIVED if the leg can begin. */
static CpOutcome go_to_start(const CpLeg *leg)
{
    if (leg->from_checkpoint) {
        if (!cp_jump_to_checkpoint(leg->goal.interval, leg->disks, run.errp)) {
            return CP_FAILED;
        }
        here = (CpPlace) { leg->goal.interval };
        ns_to_waypoint = 0;
    } else if (leg->from_waypoint) {
        if (!cp_jump_to_waypoint(leg->from_waypoint)) {
            return CP_STRAYED;
        }
        here = cp_waypoint_place(leg->from_waypoint);
        ns_to_waypoint = WAYPOINT_NS;
    } else if (lost || changed_at_rest()) {
        return CP_STRAYED;
    }
    return CP_ARRIVED;
}

static void start(void *unused)
{
    CpOutcome outcome;

    if (!run.leg) {
        return;
    }
    /* The monitor's reset would wait for one that the log has. */
    if (*cp_main_loop_requests.reset == SHUTDOWN_CAUSE_HOST_QMP_SYSTEM_RESET) {
        *cp_main_loop_requests.reset = SHUTDOWN_CAUSE_NONE;
    }
    outcome = go_to_start(run.leg);
    cp_devices_clear(&at_rest);
    cpu_enable_ticks();
    run.trusted = here;
    trace_cp_leg_begin(here.interval, here.count, here.traps,
                       run.leg->from_checkpoint ? "the store" :
                       run.leg->from_waypoint ? "a waypoint" : "there",
                       run.leg->goal.count);
    if (outcome != CP_ARRIVED) {
        end_as(outcome);
        return;
    }
    step.cpu = NULL;
    plan_approach();
    cp_points_arm(run.leg->search);
    cp_replay_muted = !run.leg->search || run.leg->search->backwards;
    cp_trail_enable(true);
    run.running = true;
    qemu_cpu_kick(first_cpu);
}

CpOutcome coroutine_fn cp_leg_run(const CpLeg *leg, Error **errp)
{
    ERRP_GUARD();

    if (!aborted) {
        run.leg = leg;
        run.co = qemu_coroutine_self();
        run.errp = errp;
        cp_at_top_of_main_loop(start, NULL);
        qemu_coroutine_yield();
    }
    if (aborted && !*errp) {
        error_setg(errp, "QEMU is exiting");
    } else if (*errp) {
        error_prepend(errp, "From checkpoint %" PRId64 ": ",
                      cp_route_id(leg->goal.interval));
    }
    return *errp ? CP_FAILED : run.outcome;
}

void cp_leg_abort(void)
{
    aborted = true;
    run.running = false;
    run.outcome = CP_FAILED;
    cp_replay_finish_work();
    finish(NULL);
}
