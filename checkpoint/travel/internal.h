/*
 * What the files of this folder share
 *
 * A replay goes only forwards.  So a move backwards jumps to an earlier state,
 * and replays from there in one or more legs: first to find its goal, and then
 * to reach it.  It jumps to a checkpoint of the store, or to a waypoint, which
 * is a state that it has kept in memory since that checkpoint.
 *
 * Everything needs the replay lock, which the main loop holds.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_TRAVEL_INTERNAL_H
#define CP_TRAVEL_INTERNAL_H

#include "checkpoint/travel.h"
#include "cp/checkpoint/replay/replay.h"
#include "cp/migration/devices.h"
#include "cp/util/array.h"
#include "hw/core/cpu.h"
#include "qapi/qapi-types-checkpoint.h"
#include "qemu/main-loop.h"

/* Nested event loops do not poll this context. */
static inline void cp_at_top_of_main_loop(QEMUBHFunc *fn, void *opaque)
{
    aio_bh_schedule_oneshot(iohandler_get_aio_context(), fn, opaque);
}

/*
 * A moment between two steps.  A step is an instruction or a trap: an interrupt
 * or exception that a vCPU takes.  Whatever devices do after a step belongs to
 * it.  A place that is the end of an interval is the start of the next.
 */
typedef struct CpPlace {
    int interval; /* the index in the route of the checkpoint before it */
    int64_t count; /* of instructions since that */
    int64_t traps; /* since the last of them */
} CpPlace;

static inline bool cp_place_before(CpPlace a, CpPlace b)
{
    return a.interval != b.interval ? a.interval < b.interval :
           a.count != b.count ? a.count < b.count : a.traps < b.traps;
}

/* route.c: the checkpoints of the recording.  The last has no interval. */

/* Find the recording that ends at @last.  Returns the index of @id, or -1. */
int cp_route_open(CpStore *store, int64_t id, int64_t last, Error **errp);
void cp_route_close(void);
CpStore *cp_route_store(void);
int cp_route_last(void);
int64_t cp_route_id(int interval);
/* -1 if the route lacks it. */
int cp_route_index(int64_t id);
/* In instructions; -1 until it is known. */
int64_t cp_route_length(int interval);
void cp_route_set_length(int interval, int64_t length);
/* The instructions from the route's start to @place, or -1. */
int64_t cp_route_count(CpPlace place);

/* points.c: gdb's breakpoints and watchpoints, which the guest cannot see */

typedef struct CpPoint {
    int accesses; /* BP_MEM_READ and BP_MEM_WRITE; 0 for a breakpoint */
    vaddr address;
    vaddr size;
} CpPoint;

void cp_points_add(CpPoint point);
bool cp_points_remove(CpPoint point);
void cp_points_clear(void);
bool cp_points_has_breakpoint(vaddr pc);
/* Before each leg: is it to notice them? */
void cp_points_arm(bool on);
/* Before each turn.  It will end at any breakpoint but the one it begins at. */
void cp_points_begin_turn(CPUState *cpu);
/* Has a watchpoint been hit since the hits were last taken? */
bool cp_points_were_hit(void);
/* Forget them.  If they are of a search's @match, they replace those kept. */
void cp_points_take_hits(bool match);
/* Give out the kept hits one by one, of watchpoints that are still there. */
bool cp_points_next_match(CpPoint *watchpoint);

/* trail.c: checking a run from a waypoint against the run from the store */

/* The VM has been loaded from the store, and lays a new trail. */
void cp_trail_restart(void);
/* Only while this is on does it count what the guest gets. */
void cp_trail_enable(bool on);
/* The VM has been put back to where cp_trail_index() said @index. */
void cp_trail_follow(size_t index);
size_t cp_trail_index(void);
bool cp_trail_is_followed(void);
/* Has the guest got just what it got the first time, up to now? */
bool cp_trail_holds(void);
/* Note the @place of the VM.  Returns whether the trail goes at least so far */
bool cp_trail_extend(CpPlace place);
CpPlace cp_trail_end(void);

/* pages.c: the RAM of waypoints.  A set has pages' contents by their number. */

/* RAM is now as in @manifest, and the dirty log is empty. */
void cp_pages_begin(CpStore *store, const CpManifest *manifest);
/* Put all that has changed since then back into the dirty log. */
void cp_pages_give_back(void);
void cp_pages_end(void);
/* False if a block of RAM has come, gone or changed its size since then. */
bool cp_pages_usable(void);
/* A set of the pages that are written; they then count as clean. */
GHashTable *cp_pages_take(void);
/* Count the pages of @set as written. */
void cp_pages_touch(GHashTable *set);
/* Give each written page what the last of @sets has, or else the checkpoint. */
bool cp_pages_revert(GPtrArray *sets, Error **errp);

/* waypoints.c */

typedef struct CpWaypoint CpWaypoint;

/* For the vCPU thread, between turns.  It may do nothing. */
void cp_waypoint_add(CpPlace here);
/* The latest that is not after @place, or NULL. */
CpWaypoint *cp_waypoint_find(CpPlace place);
CpPlace cp_waypoint_place(const CpWaypoint *waypoint);
/* With the VM halted.  After a failure only a load will mend it. */
bool cp_waypoint_restore(CpWaypoint *waypoint);
/* For the vCPU thread, once it has no work queued: complete that restore. */
void cp_waypoint_finish_restore(void);
void cp_waypoints_clear(void);
void cp_waypoints_describe(CpPosition *position);

/* peek.c: a save of the devices that the guest cannot notice */

bool cp_devices_peek(CpDevices *devices);
void cp_devices_clear(CpDevices *devices);

/* jump.c: putting the VM elsewhere; for the top of the main loop */

/* Between these two, nothing else may save or replace the VM's state. */
void cp_jump_begin(void);
void cp_jump_end(void);
bool cp_jump_to_checkpoint(int interval, CpDiskMode disks, Error **errp);
bool cp_jump_to_waypoint(CpWaypoint *waypoint);
/* The replay from that checkpoint has ended: is it in the next one's state? */
bool cp_jump_verify(Error **errp);
bool cp_jumping(void);
/* Set the VM running again after the guest has stopped it. */
void cp_jump_resume(void);
/* The load that a jump makes asks for this. */
const CpManifest *cp_jump_ram_base(void);
int64_t cp_jump_loads(void);

/* leg.c: one run forwards, within an interval */

/* What ends a move, besides the ends of the recording */
typedef struct CpSearch {
    bool backwards;
    CPUState *steps; /* a step of this vCPU does; or NULL */
    CPUState *only; /* other vCPUs hit no breakpoint or watchpoint; or NULL */
    CpPlace before; /* backwards: begin here, if the VM is not later */

    /* The first match of a search forwards, or the last of one backwards */
    bool found;
    CpPlace place;
    CPUState *cpu;
} CpSearch;

typedef enum CpOutcome {
    CP_ARRIVED, /* at the goal, or at the match of a search forwards */
    CP_AT_END, /* of the interval or, for a move, at an end of the recording */
    CP_INTERRUPTED,
    /* After these two, the next leg has to jump. */
    CP_STRAYED, /* it cannot be trusted; do it again from the checkpoint */
    CP_FAILED,
} CpOutcome;

typedef struct CpLeg {
    /* It begins where the VM is, unless one of these is set. */
    bool from_checkpoint; /* that of @goal */
    CpWaypoint *from_waypoint;

    CpDiskMode disks; /* for a load */
    CpPlace goal;
    CpSearch *search; /* or NULL */
    bool passes_through; /* the move will not come back, so add no waypoints */
} CpLeg;

CpOutcome coroutine_fn cp_leg_run(const CpLeg *leg, Error **errp);
/* Where the VM is; if it is lost, where it was last. */
CpPlace cp_leg_here(void);
bool cp_leg_lost(void);
void cp_leg_lose(void);
/* Have the present or the next leg end as soon as it can; or no longer. */
void cp_leg_interrupt(bool on);
/* End the present leg, and fail all later ones: QEMU exits. */
void cp_leg_abort(void);
/* A move has ended.  What the monitor changes from now on will be undone. */
void cp_leg_rest(void);
extern const CpReplayDriver cp_leg_driver;

/* move.c: any number of legs.  None of these gives CP_STRAYED. */

/* @goal may count on into later intervals. */
CpOutcome coroutine_fn cp_move_to(CpPlace goal, Error **errp);
CpOutcome coroutine_fn cp_move_search(CpSearch *search, Error **errp);
/* Come to the present place again from its checkpoint, on kept overlays. */
CpOutcome coroutine_fn cp_move_onto_overlays(Error **errp);

/* travel.c */

bool cp_travel_moves(void);
/* Begin a move that nobody waits for, unless one is in progress. */
void cp_travel_search_soon(CpSearch search);

/* gdb.c */

/* A move has ended.  Returns whether gdb has been told of @err, if any. */
bool cp_gdb_moved(CpOutcome outcome, const CpSearch *search, const Error *err);
bool cp_gdb_attached(void);

#endif
