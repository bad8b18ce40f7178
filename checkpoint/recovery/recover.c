/*
 * start-cp's recover: going back to a checkpoint when the guest crashes
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/engine/capture.h"
#include "cp/checkpoint/engine/load.h"
#include "hw/core/cpu.h"
#include "qapi/error.h"
#include "qapi/qapi-events-checkpoint.h"
#include "qemu/error-report.h"
#include "qemu/main-loop.h"
#include "system/runstate.h"
#include "internal.h"

/* The crash that is being dealt with, even if the session ends meanwhile */
static struct {
    int64_t at; /* g_get_monotonic_time(); 0 if there is none */
    CpCrash kind;
    int64_t id; /* of the checkpoint that shows it, or CP_NO_ID */
    CpRequest request;
} crash;

/* NULL unless recovery is on. */
static CpChooser *chooser(void)
{
    return cp_session_get("recovery");
}

static int64_t guest_ns(void)
{
    return qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL);
}

static void give_up(const char *why, const char *saved)
{
    vm_stop(RUN_STATE_PAUSED);
    /* A closing checkpoint would save the crash again, without its label. */
    if (cp_session() && crash.id != CP_NO_ID) {
        cp_session()->unsaved = false;
    }
    cp_vcpus_unpark();
    error_report("The guest has crashed (%s) and is paused: %s%s",
                 CpCrash_str(crash.kind),
                 cp_vm_migrating() ? "a migration has begun since" : why,
                 saved);
    qapi_event_send_cp_recovery_failed(crash.kind);
}

static void go_back(void *unused)
{
    g_autofree char *saved = crash.id == CP_NO_ID ? g_strdup("") :
        g_strdup_printf("; checkpoint %" PRId64 " has the crash", crash.id);
    const char *why = "no checkpoint is left to recover from";

    while (chooser() && !cp_vm_migrating()) {
        g_autoptr(CpManifest) manifest = cp_chooser_choose(
            chooser(), crash.kind, cp_hold_output_floor(), guest_ns());
        Error *err = NULL;

        if (!manifest) {
            break;
        }
        if (cp_load_manifest(&crash.request, manifest, &err)) {
            cp_hold_output_recovered(manifest->id);
            cp_session()->status->recoveries++;
            warn_report("The guest has crashed (%s), and runs on from "
                        "checkpoint %" PRId64 "%s", CpCrash_str(crash.kind),
                        manifest->id, saved);
            qapi_event_send_cp_recovered(manifest->id, crash.kind,
                                         g_get_monotonic_time() - crash.at,
                                         crash.id != CP_NO_ID, crash.id);
            return;
        }
        warn_report_err(err);
        why = "no checkpoint is left that loads, for the reasons above";
    }
    give_up(why, saved);
}

static void coroutine_fn serve_recover(CpRequest *req)
{
    g_autoptr(CpMachine) machine = g_new0(CpMachine, 1);
    Error *err = NULL;

    crash.id = CP_NO_ID;
    if (cp_session() && !cp_store_in_memory(cp_session()->store)) {
        machine->crash = g_strdup(CpCrash_str(crash.kind));
        crash.id = cp_take_for_inspection(CP_CRASH_LABEL, machine, &err);
    }
    if (err) {
        warn_reportf_err(err, "The crashed guest's state cannot be kept: ");
    }
    cp_co_call(go_back, NULL);
    crash.at = 0;
}

bool cp_guest_crashed(CpCrash kind)
{
    static CpLoadOptions options = { .has_lazy = true, .lazy = false };
    CPUState *cpu;

    BQL_LOCK_GUARD();
    /* A migration rules out a load, so the crash takes its usual course. */
    if (!chooser() || cp_vm_migrating()) {
        return false;
    }
    CPU_FOREACH(cpu) {
        cp_vcpu_park(cpu);
    }
    if (!crash.at) {
        crash.at = g_get_monotonic_time();
        crash.kind = kind;
        crash.request = (CpRequest) {
            .serve = serve_recover,
            .options = &options,
            .from_guest = true,
            .urgent = true,
        };
        cp_submit(&crash.request);
    }
    return true;
}

void cp_guest_heartbeat(void)
{
    if (chooser()) {
        cp_chooser_heartbeat(chooser());
    }
}

static bool recovery_check_start(const CpStartOptions *opts, Error **errp)
{
    return !opts->hold_output || cp_hold_output_check(errp);
}

static void recovery_started(CpSession *session, const CpStartOptions *opts)
{
    CpStatus *status = session->status;

    if (opts->recover) {
        int64_t keep = status->has_keep ? status->keep : INT64_MAX;

        cp_session_set("recovery", cp_chooser_new(session->store, keep),
                       (GDestroyNotify)cp_chooser_free);
        status->has_recoveries = true;
    }
    if (opts->hold_output) {
        cp_hold_output_start();
    }
}

/* A new checkpoint would push out the older ones that a retry needs. */
static bool recovery_skips_periodic(void)
{
    return chooser() && cp_chooser_in_retry_window(chooser(), guest_ns());
}

static void coroutine_fn recovery_taken(CpManifest *manifest)
{
    if (chooser()) {
        cp_chooser_taken(chooser(), manifest, guest_ns());
    }
    cp_hold_output_taken(manifest);
}

static void recovery_replaced(void)
{
    if (chooser()) {
        cp_chooser_restart(chooser(), cp_session()->base);
    }
    cp_hold_output_restart(cp_parent_id());
}

static void recovery_loaded(const CpLoad *load)
{
    if (load->req != &crash.request) {
        /* That load has replaced the guest, so a pending recovery is moot. */
        cp_withdraw(&crash.request);
        crash.at = 0;
        recovery_replaced();
    }
}

const CpListener cp_recovery_listener = {
    .check_start = recovery_check_start,
    .skips_periodic = recovery_skips_periodic,
    .started = recovery_started,
    .taken = recovery_taken,
    .loaded = recovery_loaded,
    .replaced = recovery_replaced,
    .status = cp_hold_output_status,
};
