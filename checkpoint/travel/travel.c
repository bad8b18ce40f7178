/*
 * The time from replay-cp to leave-cp-replay: its commands and its run state
 *
 * The VM counts as running during a move and as paused otherwise, but its
 * devices are told of neither.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/exports.h"
#include "cp/checkpoint/engine/load.h"
#include "cp/checkpoint/engine/vm.h"
#include "monitor/monitor.h"
#include "qapi/error.h"
#include "qapi/qapi-events-run-state.h"
#include "qemu/coroutine.h"
#include "system/cpu-timers.h"
#include "system/cpus.h"
#include "system/replay.h"
#include "system/runstate-action.h"
#include "internal.h"

bool cp_travelling;

static struct {
    bool moving;
    CpPlace origin; /* of that move */
    bool exiting;
    ShutdownAction shutdown_action; /* the user's */
} travel;

bool cp_travel_moves(void)
{
    return travel.moving;
}

static bool check_travelling(Error **errp)
{
    if (!cp_travelling) {
        error_setg(errp, "The VM is not in a replay; use qemu-lab replay, or "
                   "replay-cp");
    }
    return cp_travelling;
}

static bool check_at_rest(Error **errp)
{
    if (!check_travelling(errp)) {
        return false;
    }
    if (travel.moving) {
        error_setg(errp, "The replay is running; use stop first");
    }
    return !travel.moving;
}

static void begin_move(void)
{
    travel.moving = true;
    travel.origin = cp_leg_here();
    cp_leg_interrupt(false);
    cp_jump_resume();
    qapi_event_send_resume();
}

static void pause_here(void)
{
    travel.moving = false;
    cp_leg_rest();
    cp_runstate_force(RUN_STATE_PAUSED);
    qapi_event_send_stop();
}

/* A move that has failed is undone.  Returns whether gdb has heard of @err. */
static bool coroutine_fn end_move(CpOutcome outcome, const CpSearch *search,
                                  const Error *err)
{
    if (outcome == CP_FAILED) {
        cp_leg_interrupt(false);
        cp_move_to(travel.origin, NULL);
    }
    pause_here();
    return cp_gdb_moved(outcome, search, err);
}

/* Beginning and leaving */

static void resume_soon(void *unused)
{
    if (cp_travelling && travel.moving) {
        cp_jump_resume();
    }
}

/* Whether the guest has stopped for good, only the log can say. */
static void follow_log(Notifier *notifier, void *data)
{
    cp_at_top_of_main_loop(resume_soon, NULL);
}

static void travel_init(void)
{
    static Notifier suspended = { .notify = follow_log };

    qemu_register_suspend_notifier(&suspended);
}

static bool check_begin(Error **errp)
{
    if (cp_travelling) {
        error_setg(errp, "The VM is in a replay already");
    } else if (!cp_replay_on || replay_mode != REPLAY_MODE_PLAY ||
               icount_enabled() != ICOUNT_PRECISE) {
        error_setg(errp, "replay-cp needs -icount shift=N,rr=replay");
    } else if (cp_parent_id() == CP_NO_ID) {
        error_setg(errp, "The VM is at no checkpoint; use load-cp first");
    } else if (!cp_vm_check(errp)) {
        return false;
    } else if (runstate_is_running()) {
        error_setg(errp, "The VM must be paused; start with -S, or use stop");
    } else {
        return true;
    }
    return false;
}

typedef struct Leaving {
    Coroutine *co;
    bool live;
} Leaving;

static void let_go(void *opaque)
{
    Leaving *leaving = opaque;

    cp_replay_finish_work();
    cp_travelling = travel.moving = cp_replay_muted = false;
    cp_replay_driver = NULL;
    shutdown_action = travel.shutdown_action;
    cp_points_clear();
    cp_points_arm(false);
    cp_jump_end();
    cp_route_close();
    if (leaving->live) {
        cp_replay_go_live();
    } else {
        cp_replay_open(NULL, NULL, &error_abort);
    }
    qemu_cpu_kick(first_cpu);
    if (!leaving->live || cp_gdb_attached()) {
        vm_stop(RUN_STATE_PAUSED);
    }
    cp_gdb_moved(CP_ARRIVED, NULL, NULL);
    aio_co_wake(leaving->co);
}

static void coroutine_fn leave(bool live)
{
    Leaving leaving = { qemu_coroutine_self(), live };

    if (!travel.exiting) {
        cp_at_top_of_main_loop(let_go, &leaving);
        qemu_coroutine_yield();
    }
}

bool coroutine_fn cp_travel_begin(const CpReplayOptions *opts, Error **errp)
{
    CpPlace start = {};
    CpOutcome outcome;

    if (!check_begin(errp)) {
        return false;
    }
    start.interval = cp_route_open(cp_history.store, cp_parent_id(),
                                   opts->has_last ? opts->last : cp_parent_id(),
                                   errp);
    if (start.interval < 0) {
        return false;
    }
    cp_travelling = true;
    cp_replay_driver = &cp_leg_driver;
    /* The guest's power-off is only one more moment to go back from. */
    travel.shutdown_action = shutdown_action;
    shutdown_action = SHUTDOWN_ACTION_PAUSE;
    cp_jump_begin();
    cp_leg_lose();
    begin_move();
    outcome = cp_move_to(start, errp);
    if (outcome == CP_FAILED) {
        leave(false);
        return false;
    }
    end_move(outcome, NULL, NULL);
    return true;
}

bool coroutine_fn cp_travel_leave(Error **errp)
{
    ERRP_GUARD();
    CpOutcome outcome;

    if (!check_at_rest(errp)) {
        return false;
    }
    begin_move();
    outcome = cp_move_onto_overlays(errp);
    if (outcome == CP_INTERRUPTED) {
        error_setg(errp, "It was stopped, so the VM is still in its replay");
    }
    if (*errp) {
        end_move(CP_FAILED, NULL, *errp);
        return false;
    }
    leave(true);
    return true;
}

/* Moves */

static bool find_goal(const CpSeekOptions *opts, CpPlace *goal, Error **errp)
{
    g_autoptr(CpManifest) labelled = NULL;
    int64_t id = opts->has_id ? opts->id : cp_route_id(0);

    if (opts->has_id && opts->label) {
        error_setg(errp, "Give an id or a label, not both");
        return false;
    }
    if (opts->label) {
        labelled = cp_store_find(cp_route_store(), opts->label, errp);
        if (!labelled) {
            return false;
        }
        id = labelled->id;
    }
    *goal = (CpPlace) {
        .interval = cp_route_index(id),
        .count = MIN(opts->instructions, INT64_MAX / 2),
        .traps = opts->traps,
    };
    if (goal->interval < 0) {
        error_setg(errp, "Checkpoint %" PRId64 " is not part of this "
                   "recording, which leads from %" PRId64 " to %" PRId64, id,
                   cp_route_id(0), cp_route_id(cp_route_last()));
    }
    return goal->interval >= 0;
}

bool coroutine_fn cp_travel_seek(const CpSeekOptions *opts, Error **errp)
{
    ERRP_GUARD();
    CpOutcome outcome;
    CpPlace goal;

    if (!check_at_rest(errp) || !find_goal(opts, &goal, errp)) {
        return false;
    }
    begin_move();
    outcome = cp_move_to(goal, errp);
    if (outcome == CP_INTERRUPTED) {
        error_setg(errp, "It was stopped on the way");
    }
    end_move(outcome, NULL, *errp);
    return !*errp;
}

static void coroutine_fn seek_alone(void *opaque)
{
    CpSeekOptions opts = *(CpSeekOptions *)opaque;
    Error *err = NULL;

    if (!cp_travel_seek(&opts, &err)) {
        error_report_err(err);
    }
}

void cp_travel_seek_soon(int64_t instructions, Error **errp)
{
    CpSeekOptions opts = { .instructions = instructions };

    if (instructions < 0) {
        error_setg(errp, "The count of instructions must not be negative");
    } else if (check_at_rest(errp)) {
        qemu_coroutine_enter(qemu_coroutine_create(seek_alone, &opts));
    }
}

static void coroutine_fn search_alone(void *opaque)
{
    CpSearch search = *(CpSearch *)opaque;
    Error *err = NULL;
    CpOutcome outcome;

    begin_move();
    outcome = cp_move_search(&search, &err);
    if (!end_move(outcome, &search, err) && err && !travel.exiting) {
        error_report_err(g_steal_pointer(&err));
    }
    error_free(err);
}

void cp_travel_search_soon(CpSearch search)
{
    if (!travel.moving) {
        qemu_coroutine_enter(qemu_coroutine_create(search_alone, &search));
    }
}

void cp_travel_continue(void)
{
    cp_travel_search_soon((CpSearch) {});
}

void cp_travel_stop(RunState state)
{
    switch (state) {
    case RUN_STATE_SHUTDOWN:
    case RUN_STATE_GUEST_PANICKED:
    case RUN_STATE_WATCHDOG:
        follow_log(NULL, NULL);
        break;
    case RUN_STATE_IO_ERROR:
    case RUN_STATE_INTERNAL_ERROR:
        cp_replay_fail("a disk or device has failed");
        follow_log(NULL, NULL);
        break;
    default:
        cp_leg_interrupt(true);
    }
}

bool cp_travel_guards_devices(void)
{
    return !qemu_in_vcpu_thread() && (!travel.moving || monitor_cur());
}

/* Where the VM is */

int64_t cp_travel_count(void)
{
    return cp_route_count(cp_leg_here());
}

CpPosition *cp_travel_position(Error **errp)
{
    CpPlace here = cp_leg_here();
    CpPosition *position;

    if (!check_travelling(errp)) {
        return NULL;
    }
    if (cp_leg_lost() && !travel.moving) {
        error_setg(errp, "The VM is at no moment of the recording; use "
                   "seek-cp");
        return NULL;
    }
    position = g_new(CpPosition, 1);
    *position = (CpPosition) {
        .id = cp_route_id(here.interval),
        .offset = here.count,
        .traps = here.traps,
        .instructions = cp_travel_count(),
        .vcpu = cp_replay_vcpu()->cpu_index,
        .first = cp_route_id(0),
        .last = cp_route_id(cp_route_last()),
        .loads = cp_jump_loads(),
    };
    position->has_instructions = position->instructions >= 0;
    cp_waypoints_describe(position);
    return position;
}

char *cp_travel_describe(Error **errp)
{
    g_autoptr(CpPosition) at = cp_travel_position(errp);
    g_autofree char *traps = NULL;
    GString *line;

    if (!at) {
        return NULL;
    }
    line = g_string_new(at->id == at->last ? "At the end: " : "At ");
    traps = at->traps ? g_strdup_printf(".%" PRId64, at->traps) : g_strdup("");
    if (at->has_instructions) {
        g_string_append_printf(line, "instruction %" PRId64 "%s, or ",
                               at->instructions, traps);
    }
    g_string_append_printf(line, "%" PRId64 "+%" PRId64 "%s, of the recording "
                           "from checkpoint %" PRId64 " to %" PRId64 "\n",
                           at->id, at->offset, traps, at->first, at->last);
    return g_string_free(line, false);
}

/* The engine */

static bool travel_check_vm(Error **errp)
{
    if (cp_travelling && !cp_jumping()) {
        error_setg(errp, "The VM is in a replay; use seek-cp, or "
                   "leave-cp-replay");
        return false;
    }
    return true;
}

static bool travel_plan_load(CpLoad *load, Error **errp)
{
    if (cp_jumping()) {
        load->ram_base = cp_jump_ram_base();
    }
    return true;
}

static bool travel_exiting(void)
{
    travel.exiting = true;
    if (cp_travelling) {
        cp_leg_abort();
    }
    return true;
}

const CpListener cp_travel_listener = {
    .init = travel_init,
    .check_vm = travel_check_vm,
    .plan_load = travel_plan_load,
    .exiting = travel_exiting,
};
