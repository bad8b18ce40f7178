/*
 * Putting the VM at a checkpoint or a waypoint
 *
 * Only here is it really stopped, and neither gdb nor the monitor hears of it.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block.h"
#include "checkpoint/exports.h"
#include "cp/checkpoint/engine/load.h"
#include "migration/blocker.h"
#include "qapi/error.h"
#include "system/cpu-timers.h"
#include "system/cpus.h"
#include "internal.h"

static struct {
    bool active;
    int64_t loads;
    Error *blocker;
    /* The ends of the interval; NULL if RAM may be anything. */
    CpManifest *from;
    CpManifest *to; /* also NULL at the end of the route */
    bool verified; /* RAM is that of @to, but for the dirty log */
} jump;

bool cp_jumping(void)
{
    return jump.active;
}

int64_t cp_jump_loads(void)
{
    return jump.loads;
}

const CpManifest *cp_jump_ram_base(void)
{
    return jump.verified ? jump.to : jump.from;
}

static void forget(void)
{
    cp_waypoints_clear();
    cp_trail_restart();
    cp_pages_end();
    g_clear_pointer(&jump.from, cp_manifest_unref);
    g_clear_pointer(&jump.to, cp_manifest_unref);
    jump.verified = false;
}

/* Migration and savevm count on really stopping the VM. */
static void block_migration(void)
{
    error_setg(&jump.blocker, "The VM is in a replay; use leave-cp-replay");
    migrate_add_blocker_internal(&jump.blocker, NULL);
}

void cp_jump_begin(void)
{
    forget();
    jump.loads = 0;
    block_migration();
}

void cp_jump_end(void)
{
    forget();
    migrate_del_blocker(&jump.blocker);
}

void cp_jump_resume(void)
{
    cp_runstate_force(RUN_STATE_RUNNING);
    resume_all_vcpus();
}

static void halt(void)
{
    jump.active = true;
    /* A drain would wait for requests that only the log completes. */
    cp_replay_finish_work();
    pause_all_vcpus();
    cpu_disable_ticks();
    cp_runstate_force(RUN_STATE_PAUSED);
    vm_state_notify(false, RUN_STATE_RESTORE_VM);
    cp_replay_finish_work();
}

static void start(void)
{
    cpu_enable_ticks();
    cp_runstate_force(RUN_STATE_RUNNING);
    vm_state_notify(true, RUN_STATE_RUNNING);
    resume_all_vcpus();
    jump.active = false;
}

static bool open_log(CpManifest *to, Error **errp)
{
    if (!cp_replay_open(cp_route_store(), to, errp)) {
        return false;
    }
    if (cp_replay_is_old()) {
        error_setg(errp, "An earlier release has recorded checkpoint %" PRId64
                   ", and a debugger would change what its guest sees of the "
                   "TLB; record it again", to->id);
        return false;
    }
    return cp_verify_begin(errp);
}

bool cp_jump_to_checkpoint(int interval, CpDiskMode disks, Error **errp)
{
    CpStore *store = cp_route_store();
    CpLoadOptions opts = { .has_disks = true, .disks = disks };
    CpRequest req = { .options = &opts };
    g_autoptr(CpManifest) from = NULL;
    g_autoptr(CpManifest) to = NULL;
    bool ok;

    from = cp_store_get(store, cp_route_id(interval), errp);
    if (from && interval < cp_route_last()) {
        to = cp_store_get(store, cp_route_id(interval + 1), errp);
    }
    if (!from || (!to && interval < cp_route_last())) {
        return false;
    }
    halt();
    if (jump.from && !jump.verified) {
        cp_pages_give_back();
    }
    jump.loads++;
    migrate_del_blocker(&jump.blocker);
    ok = cp_load_manifest(&req, from, errp) && open_log(to, errp);
    forget();
    block_migration();
    if (ok) {
        cp_pages_begin(store, from);
        jump.from = g_steal_pointer(&from);
        jump.to = g_steal_pointer(&to);
    }
    start();
    return ok;
}

bool cp_jump_to_waypoint(CpWaypoint *waypoint)
{
    bool ok;

    halt();
    jump.verified = false;
    bdrv_drain_all_begin();
    ok = cp_waypoint_restore(waypoint);
    bdrv_drain_all_end();
    start();
    /* The log has nothing of what devices do as they are loaded or started. */
    cp_replay_finish_work();
    return ok;
}

bool cp_jump_verify(Error **errp)
{
    CpDevices devices = {};

    if (!jump.to || jump.verified) {
        return true;
    }
    /* The recording has saved them too, which may write to RAM. */
    cp_devices_peek(&devices);
    cp_devices_clear(&devices);
    cp_pages_give_back();
    jump.verified = cp_verify(cp_route_store(), jump.from, jump.to, errp);
    return jump.verified;
}
