/*
 * Seeking and searching, across checkpoints and in both directions
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "internal.h"

/* How far the trail is laid beyond the place from which the VM goes back */
#define AHEAD_INSTRUCTIONS (1 << 26)
/* A jump to a waypoint takes about as long as this many. */
#define JUMP_INSTRUCTIONS (1 << 19)

static CpPlace end_of(int interval)
{
    return (CpPlace) { interval, INT64_MAX };
}

static bool is_on_its_way(CpOutcome outcome)
{
    return outcome == CP_ARRIVED || outcome == CP_AT_END;
}

static CpOutcome coroutine_fn replay_to(CpPlace goal, Error **errp)
{
    CpLeg leg = {
        .from_checkpoint = true,
        .disks = CP_DISK_MODE_SCRATCH,
        .goal = goal,
    };

    return cp_leg_run(&leg, errp);
}

/*
 * After a jump to a waypoint, the VM gets beyond the trail's end only by way of
 * the checkpoint.  So before the first, make room for steps to and fro.
 */
static CpOutcome coroutine_fn lay_trail_ahead(Error **errp)
{
    CpLeg leg = { .goal = cp_leg_here() };

    if (cp_trail_is_followed() || cp_leg_lost()) {
        return CP_ARRIVED;
    }
    leg.goal.count += AHEAD_INSTRUCTIONS;
    return cp_leg_run(&leg, errp);
}

/* Go to @goal the fastest way, or to its interval's end. */
static CpOutcome coroutine_fn approach(CpPlace goal, Error **errp)
{
    CpPlace here = cp_leg_here();
    CpWaypoint *waypoint = cp_place_before(cp_trail_end(), goal)
                           ? NULL : cp_waypoint_find(goal);
    bool ahead = !cp_leg_lost() && here.interval == goal.interval &&
                 !cp_place_before(goal, here);
    CpLeg leg = { .goal = goal };
    CpOutcome outcome = CP_STRAYED;

    if (waypoint && (!ahead || cp_waypoint_place(waypoint).count - here.count >
                               JUMP_INSTRUCTIONS)) {
        outcome = lay_trail_ahead(errp);
        leg.from_waypoint = cp_waypoint_find(goal);
        if (is_on_its_way(outcome)) {
            outcome = leg.from_waypoint ? cp_leg_run(&leg, errp) : CP_STRAYED;
        }
    } else if (ahead && (waypoint || !cp_trail_is_followed())) {
        outcome = cp_leg_run(&leg, errp);
    }
    return outcome == CP_STRAYED ? replay_to(goal, errp) : outcome;
}

/* The same @goal, counted from the start of the next interval */
static CpPlace carry_over(CpPlace goal, CpPlace end)
{
    return (CpPlace) {
        .interval = goal.interval + 1,
        .count = goal.count - end.count,
        .traps = MAX(goal.traps - (goal.count == end.count ? end.traps : 0), 0),
    };
}

CpOutcome coroutine_fn cp_move_to(CpPlace goal, Error **errp)
{
    for (;;) {
        CpPlace end = { goal.interval, cp_route_length(goal.interval) };
        CpOutcome outcome;

        if (goal.interval == cp_route_last()) {
            return approach((CpPlace) { goal.interval }, errp);
        }
        if (end.count < 0 || goal.count <= end.count) {
            outcome = approach(goal, errp);
            if (outcome != CP_AT_END) {
                return outcome;
            }
            end = cp_leg_here();
        }
        goal = carry_over(goal, end);
    }
}

static CpOutcome coroutine_fn search_forwards(CpSearch *search, Error **errp)
{
    CpOutcome outcome;

    for (;;) {
        int interval = cp_leg_here().interval;
        CpLeg leg = { .goal = end_of(interval), .search = search };

        outcome = cp_leg_run(&leg, errp);
        if (outcome == CP_STRAYED) {
            outcome = replay_to(cp_leg_here(), errp);
        } else if (outcome == CP_AT_END && interval == cp_route_last()) {
            return outcome;
        } else if (outcome == CP_AT_END && !search->found) {
            outcome = replay_to((CpPlace) { interval + 1 }, errp);
        }
        if (search->found || !is_on_its_way(outcome)) {
            return outcome;
        }
    }
}

/* Search up to *@end from an earlier place, which becomes the new *@end. */
static CpOutcome coroutine_fn search_before(CpSearch *search, CpPlace *end,
                                            Error **errp)
{
    CpPlace just_before = { end->interval, end->count, end->traps - 1 };
    CpWaypoint *waypoint = cp_waypoint_find(just_before);
    CpLeg leg = { .goal = *end, .search = search };
    CpPlace start = { end->interval };
    CpOutcome outcome = CP_STRAYED;

    if (waypoint && !cp_place_before(cp_trail_end(), *end)) {
        start = cp_waypoint_place(waypoint);
        leg.passes_through = !search->steps;
        outcome = approach(start, errp);
        outcome = outcome == CP_ARRIVED ? cp_leg_run(&leg, errp) : outcome;
    }
    if (outcome == CP_STRAYED) {
        search->found = false;
        start = (CpPlace) { end->interval };
        leg.from_checkpoint = true;
        leg.disks = CP_DISK_MODE_SCRATCH;
        /* Most intervals of a long search have no match. */
        leg.passes_through = end->count == INT64_MAX && !search->steps;
        outcome = cp_leg_run(&leg, errp);
    }
    if (is_on_its_way(outcome)) {
        *end = start;
    }
    return outcome;
}

static CpOutcome coroutine_fn search_backwards(CpSearch *search, Error **errp)
{
    CpPlace end = cp_place_before(cp_leg_here(), search->before)
                  ? search->before : cp_leg_here();
    CpOutcome outcome = CP_AT_END;

    while (!search->found && cp_place_before((CpPlace) {}, end)) {
        CpPlace searched = end;

        if (!end.count && !end.traps) {
            end = end_of(end.interval - 1);
        }
        outcome = search_before(search, &end, errp);
        if (outcome == CP_INTERRUPTED) {
            /* Stop where the next search will miss nothing. */
            search->found = false;
            return cp_move_to(searched, errp) == CP_FAILED ? CP_FAILED
                                                           : outcome;
        }
        if (outcome == CP_FAILED) {
            return outcome;
        }
    }
    if (!search->found) {
        outcome = cp_move_to(end, errp);
    }
    return is_on_its_way(outcome) ? CP_AT_END : outcome;
}

CpOutcome coroutine_fn cp_move_search(CpSearch *search, Error **errp)
{
    CpOutcome outcome = search->backwards ? search_backwards(search, errp)
                                          : search_forwards(search, errp);

    if (!search->found || !is_on_its_way(outcome)) {
        return outcome;
    }
    if (outcome == CP_AT_END || cp_place_before(search->place, cp_leg_here())) {
        outcome = cp_move_to(search->place, errp);
    }
    return is_on_its_way(outcome) ? CP_ARRIVED : outcome;
}

CpOutcome coroutine_fn cp_move_onto_overlays(Error **errp)
{
    CpLeg leg = {
        .from_checkpoint = true,
        .disks = CP_DISK_MODE_OVERLAY,
        .goal = cp_leg_here(),
        .passes_through = true,
    };

    return cp_leg_run(&leg, errp);
}
