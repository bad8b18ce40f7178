/*
 * Loading one checkpoint, or else changing nothing
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block.h"
#include "checkpoint/exports.h"
#include "checkpoint/hooks.h"
#include "migration/global_state.h"
#include "qapi/error.h"
#include "system/runstate.h"
#include "trace/trace-cp.h"
#include "internal.h"

#define PARTS cp_load_parts

bool cp_rolling_back;
bool cp_load_resetting;

bool cp_load_unchanged(const CpLoad *load, const char *name)
{
    const CpMapRoot *to = cp_manifest_map(load->manifest, name, NULL);
    const CpMapRoot *from =
        load->kind == CP_LOAD_ROLLBACK || load->kind == CP_LOAD_ONWARD
        ? cp_manifest_map(load->base ?: load->ram_base, name, NULL) : NULL;

    return from && to && from->ref == to->ref && from->size == to->size;
}

static CpLoadKind choose_kind(CpLoad *load)
{
    for (int i = 0; cp_load_parts[i]; i++) {
        if (cp_load_parts[i]->begin) {
            cp_load_parts[i]->begin(load);
        }
    }
    if (runstate_check(RUN_STATE_PRELAUNCH)) {
        return CP_LOAD_FRESH;
    }
    if (load->base) {
        return CP_LOAD_ROLLBACK;
    }
    return load->ram_base ? CP_LOAD_ONWARD : CP_LOAD_FULL;
}

/*
 * The description seldom changes within a session, and parsing it takes as long
 * as a small rollback.  Is it the one that the last rollback has seen?
 */
static bool same_description(CpLoad *load)
{
    GBytes *last = cp_session_get("description");
    GBytes *now = cp_store_read_blob(load->store, load->manifest,
                                     CP_MACHINE_MAP, CP_DESCRIPTION_MAX, NULL);
    bool same = last && now && g_bytes_equal(last, now);

    cp_session_set("description", now,
                   now ? (GDestroyNotify)g_bytes_unref : NULL);
    return same;
}

static bool read_machine(CpLoad *load, Error **errp)
{
    CpSession *session = cp_session();
    g_autoptr(CpMachine) cached =
        session ? g_steal_pointer(&session->rolled_back_to) : NULL;

    /* A guest that loops goes back to one checkpoint again and again. */
    load->again = cached && load->kind == CP_LOAD_ROLLBACK &&
                  load->manifest->id == session->rolled_back_id &&
                  load->manifest->uid == session->rolled_back_uid &&
                  load->manifest->id == load->base->id;
    if (load->again ||
        (load->kind == CP_LOAD_ROLLBACK && same_description(load))) {
        load->machine = g_steal_pointer(&cached);
    }
    load->machine = load->machine ?:
                    cp_machine_read(load->store, load->manifest, errp);
    return load->machine;
}

/* Check the parts that are not in @states yet, as far as that can be now. */
static bool check(CpLoad *load, GPtrArray *states, bool stopped, Error **errp)
{
    const CpLoadOps *part;

    while ((part = cp_load_parts[states->len]) &&
           (stopped || load->kind != CP_LOAD_ROLLBACK ||
            part->check_while_running)) {
        void *state = part->check ? part->check(load, errp) : load;

        if (!state) {
            return false;
        }
        g_ptr_array_add(states, state);
    }
    return true;
}

static void revert(GPtrArray *states)
{
    for (int i = states->len - 1; i >= 0; i--) {
        if (cp_load_parts[i]->revert) {
            CALL(states, i, revert);
        }
    }
}

/*
 * Without the reset, whatever the device state leaves out would keep its value
 * from the abandoned run.  But it also writes to RAM, and discards some.
 */
static bool reset(CpLoad *load, GPtrArray *states, Error **errp)
{
    load->info->reset = true;
    cp_load_resetting = true;
    qemu_system_reset(SHUTDOWN_CAUSE_SNAPSHOT_LOAD);
    cp_load_resetting = false;
    trace_cp_load_step("reset");
    return CALL_ALL(states, repair, errp);
}

static bool replace_state(CpLoad *load, GPtrArray *states, Error **errp)
{
    if (!CALL_ALL(states, apply, errp)) {
        return false;
    }
    trace_cp_load_step("applied");
    FOR_EACH_PART(states, i, skip_reset) {
        if (CALL(states, i, skip_reset)) {
            return true;
        }
    }
    if (reset(load, states, errp) && CALL_ALL(states, finish, errp)) {
        return true;
    }
    /* The old device state, too, can be loaded only after a reset. */
    load->reverting = true;
    load->wrecked = !reset(load, states, NULL);
    return false;
}

static void end(CpLoad *load, GPtrArray *states, bool loaded)
{
    FOR_EACH_PART(states, i, end) {
        CALL(states, i, end, loaded);
    }
    if (loaded && load->kind == CP_LOAD_ROLLBACK) {
        cp_session()->rolled_back_id = load->manifest->id;
        cp_session()->rolled_back_uid = load->manifest->uid;
        cp_session()->rolled_back_to = g_steal_pointer(&load->machine);
    }
    g_clear_pointer(&load->machine, qapi_free_CpMachine);
}

bool cp_load(CpLoad *load, bool *rebooted, Error **errp)
{
    ERRP_GUARD();
    g_autoptr(GPtrArray) states = g_ptr_array_new();
    bool live, loaded;

    GLOBAL_STATE_CODE();
    load->kind = choose_kind(load);
    live = runstate_is_live(runstate_get());
    trace_cp_load_step("begun");
    if (!cp_vm_check(errp) || !read_machine(load, errp) ||
        !check(load, states, false, errp)) {
        end(load, states, false);
        return false;
    }

    trace_cp_load_step("checked");
    global_state_store();
    cp_rolling_back = load->kind == CP_LOAD_ROLLBACK ||
                      load->kind == CP_LOAD_ONWARD;
    if (live) {
        cp_stop_for_load(load->req->from_guest);
    }
    trace_cp_load_step("stopped");
    if (cp_load_parts[states->len]) {
        bdrv_drain_all();
    }
    loaded = check(load, states, true, errp);
    if (loaded) {
        bdrv_drain_all_begin();
        loaded = replace_state(load, states, errp);
        if (loaded && !CALL_ALL(states, commit, errp)) {
            load->wrecked = true;
            loaded = false;
        }
        if (!loaded) {
            revert(states);
        }
        trace_cp_load_step("replaced");
        bdrv_drain_all_end();
    }
    *rebooted = loaded && load->machine->powered_off && !load->verbatim;
    end(load, states, loaded);
    trace_cp_load_step("tidied");

    if (*rebooted) {
        qemu_system_reset(SHUTDOWN_CAUSE_SUBSYSTEM_RESET);
    }
    if (load->wrecked) {
        error_prepend(errp, load->needs_mending
                      ? "the VM stays stopped until you mend this, and load "
                        "again or restart QEMU: "
                      : "the VM's earlier state could not be put back "
                        "either, so load another checkpoint or reset it: ");
        cp_runstate_force(RUN_STATE_INTERNAL_ERROR);
    } else if (live) {
        cp_resume_after_load(load->req->from_guest);
    } else if (loaded) {
        cp_runstate_force(RUN_STATE_PAUSED);
    }
    cp_rolling_back = false;
    trace_cp_load_step("ended");
    return loaded;
}
