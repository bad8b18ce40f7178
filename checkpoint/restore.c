/*
 * Going to a checkpoint: by a load, a recovery, or running there
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/group.h"
#include "checkpoint/hold.h"
#include "checkpoint/hooks.h"
#include "checkpoint/load.h"
#include "checkpoint/loop.h"
#include "checkpoint/machine.h"
#include "checkpoint/pause.h"
#include "checkpoint/port.h"
#include "checkpoint/recovery.h"
#include "checkpoint/sim.h"
#include "checkpoint/standstill.h"
#include "hw/core/cpu.h"
#include "qapi/error.h"
#include "qapi/qapi-events-checkpoint.h"
#include "qemu/error-report.h"
#include "qemu/main-loop.h"
#include "system/runstate.h"
#include "engine-state.h"

static CpManifest *find_checkpoint(const CpLoadOptions *opts, CpStore **store,
                                   Error **errp)
{
    g_autoptr(CpManifest) whole = NULL;

    if (opts->has_id && opts->label) {
        error_setg(errp, "Give an id or a label, not both");
        return NULL;
    }
    if (opts->store) {
        *store = cp_store_open(opts->store, NULL, errp);
    } else if (cp_engine.store) {
        *store = cp_store_ref(cp_engine.store);
    } else {
        error_setg(errp, "There is no current store; name one with store=");
    }
    if (!*store) {
        return NULL;
    }
    whole = opts->has_id ? cp_store_get(*store, opts->id, errp)
                         : cp_store_find(*store, opts->label, errp);
    return whole ? cp_member_view(whole, opts->member ?: cp_engine.member, errp)
                 : NULL;
}

/* A rollback knows its copies of pages by an id, which all members share. */
static bool is_own(const CpManifest *manifest)
{
    return manifest && (!manifest->member ||
                        !g_strcmp0(manifest->member, cp_engine.member));
}

static bool load(CpLoad *load, CpManifest *manifest, Error **errp)
{
    ERRP_GUARD();
    bool same_store = cp_store_same(load->store, cp_engine.store);

    load->manifest = manifest;
    if (same_store && is_own(manifest) && is_own(cp_engine.base) &&
        !runstate_check(RUN_STATE_PRELAUNCH)) {
        load->base = cp_engine.base;
    }
    if (!cp_load(load, errp)) {
        if (load->touched) {
            g_clear_pointer(&cp_engine.base, cp_manifest_unref);
        }
        g_free(load->eager_reason);
        error_prepend(errp, "Cannot load checkpoint %" PRId64 " of '%s': ",
                      manifest->id, cp_store_path(load->store));
        return false;
    }

    qapi_free_CpLoadInfo(cp_engine.load);
    cp_engine.load = g_new(CpLoadInfo, 1);
    *cp_engine.load = (CpLoadInfo) {
        .lazy = !load->base && !load->eager_reason,
        .reason = load->base ? g_strdup("the VM had run already")
                             : load->eager_reason,
        .has_pages = load->base,
        .pages = load->pages,
        .reset = load->reset,
    };
    if (!cp_engine.writer) {
        cp_set_store(&cp_engine.store, load->store);
    }
    cp_descend_from(load->store, cp_manifest_ref(manifest));
    cp_engine.unsaved = runstate_is_running();
    cp_engine.crashed_at = 0;
    cp_port_loaded();
    cp_pause_release();
    cp_restart_interval();
    return true;
}

void cp_serve_load(void *opaque)
{
    const CpRequest *req = opaque;
    CpLoadOptions opts = *req->load;
    CpLoad job;
    Error *err = NULL;
    g_autoptr(CpStore) store = NULL;
    g_autoptr(CpManifest) manifest = NULL;

    /* The store's newest may be another VM's. */
    if (req->from_guest && !opts.label) {
        opts.has_id = true;
        opts.id = cp_parent_id();
    }
    if (req->from_guest && cp_engine.base && !opts.label) {
        store = cp_store_ref(cp_engine.store);
        manifest = cp_manifest_ref(cp_engine.base);
    } else {
        manifest = find_checkpoint(&opts, &store, &err);
    }
    job = (CpLoad) {
        .store = store,
        .backing_dir = opts.backing_dir,
        .lazy = !opts.has_lazy || opts.lazy,
        .quiet = req->from_guest,
    };
    if (manifest && load(&job, manifest, &err)) {
        cp_recovery_note_loaded(cp_engine.base);
        cp_hold_loaded(cp_parent_id());
        cp_hide_cold_start(opts.member ?: cp_engine.member);
    }
    cp_answer(manifest ? manifest->id : CP_NO_ID, err);
}

void cp_recover(void *unused)
{
    int64_t crashed_at = cp_engine.crashed_at;
    CpCrash crash = cp_engine.crash;

    while (cp_recovery_on() && !cp_machine_migrating()) {
        g_autoptr(CpManifest) manifest = cp_recovery_choose(crash,
                                                            cp_hold_floor());
        CpLoad job = { .store = cp_engine.store, .quiet = true };
        Error *err = NULL;

        if (!manifest) {
            break;
        }
        if (load(&job, manifest, &err)) {
            cp_hold_recovered(manifest->id);
            cp_engine.status.recoveries++;
            qapi_event_send_cp_recovered(manifest->id, crash,
                                         g_get_monotonic_time() - crashed_at);
            return;
        }
        warn_report_err(err);
    }
    vm_stop(RUN_STATE_PAUSED);
    cp_pause_release();
    cp_engine.crashed_at = 0;
    error_report("The guest has crashed (%s) and is paused: no checkpoint is "
                 "left to recover from", CpCrash_str(crash));
    qapi_event_send_cp_recovery_failed(crash);
}

bool cp_guest_crashed(CpCrash crash)
{
    CPUState *cpu;

    BQL_LOCK_GUARD();
    if (!cp_recovery_on() || cp_engine.exiting) {
        return false;
    }
    if (!cp_engine.crashed_at) {
        cp_engine.crashed_at = g_get_monotonic_time();
        cp_engine.crash = crash;
    }
    CPU_FOREACH(cpu) {
        cp_pause_hold(cpu);
    }
    if (cp_engine.capture) {
        cp_engine.capture->cancelled = true;
        cp_capture_hurry(cp_engine.capture);
    }
    cp_loop_wake();
    return true;
}

static void arrived(int64_t id)
{
    cp_engine.parent = id;
}

void cp_serve_run_to(void *opaque)
{
    Error *err = NULL;

    if (cp_engine.writer) {
        error_setg(&err, "Checkpointing is on; use stop-cp first");
    } else if (cp_parent_id() == CP_NO_ID) {
        error_setg(&err, "The VM is at no checkpoint; use load-cp first");
    } else if (cp_machine_ready(&err)) {
        cp_sim_start(cp_engine.store, cp_engine.parent, opaque, arrived, &err);
    }
    cp_answer(CP_NO_ID, err);
}
