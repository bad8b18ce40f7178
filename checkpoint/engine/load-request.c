/*
 * Going to a checkpoint: by a load, a recovery, or running there
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hooks.h"
#include "checkpoint/recovery.h"
#include "checkpoint/sim.h"
#include "cp/block/disks.h"
#include "cp/checkpoint/format/format.h"
#include "cp/checkpoint/group/internal.h"
#include "cp/checkpoint/store/maintenance.h"
#include "hw/core/cpu.h"
#include "qapi/error.h"
#include "qapi/qapi-events-checkpoint.h"
#include "qemu/error-report.h"
#include "qemu/main-loop.h"
#include "system/runstate.h"
#include "internal.h"
#include "load.h"
#include "vm.h"
#include "worker.h"

/* A backing image that keeps changing must not hold up a load for ever. */
#define MAX_IMAGES_READ_AHEAD 256

/* One load-cp, which may take several turns of the main loop */
typedef struct Attempt {
    const CpRequest *req;
    CpStore *store;
    CpManifest *manifest;
    GBytes *secret;
    Error *err;

    /* A backing image whose digest the load is waiting for */
    CpBacking *backing;
    BlockBackend *reader;
    int images_read;
} Attempt;

static bool holds_crash(CpStore *store, const CpManifest *manifest)
{
    g_autoptr(CpMachine) machine = g_strcmp0(manifest->label, CP_CRASH_LABEL)
        ? NULL : cp_machine_read(store, manifest, NULL);

    return machine && machine->crash;
}

/* A crashed guest is there to be looked at, and not to be resumed unasked. */
static CpManifest *find_newest(CpStore *store, Error **errp)
{
    CpManifest *manifest = cp_store_find(store, NULL, errp);
    g_autoptr(GArray) list = manifest && holds_crash(store, manifest)
                             ? cp_store_list(store, NULL) : NULL;

    for (int i = list ? list->len - 1 : -1; i >= 0; i--) {
        g_autoptr(CpManifest) older =
            cp_store_get(store, g_array_index(list, CpListed, i).id, NULL);

        if (older && !holds_crash(store, older)) {
            cp_manifest_unref(manifest);
            return g_steal_pointer(&older);
        }
    }
    return manifest;
}

static CpManifest *find_checkpoint(Attempt *a, Error **errp)
{
    CpLoadOptions opts = *a->req->load;
    g_autoptr(CpManifest) whole = NULL;

    if (opts.has_id && opts.label) {
        error_setg(errp, "Give an id or a label, not both");
        return NULL;
    }
    if (a->req->from_guest && cp_was_lost(opts.label)) {
        error_setg(errp, "That checkpoint could not be written");
        return NULL;
    }
    if (!cp_secret_for_load(opts.key_secret, &a->secret, errp)) {
        return NULL;
    }
    if (opts.store) {
        a->store = cp_store_open(opts.store, a->secret, errp);
    } else if (cp_engine.store) {
        a->store = cp_store_ref(cp_engine.store);
    } else {
        error_setg(errp, "There is no current store; name one with store=");
    }
    if (!a->store) {
        return NULL;
    }

    /* The store's newest may be another VM's. */
    if (a->req->from_guest && !opts.label) {
        if (cp_engine.base) {
            return cp_manifest_ref(cp_engine.base);
        }
        opts.has_id = true;
        opts.id = cp_parent_id();
    }
    whole = opts.has_id ? cp_store_get(a->store, opts.id, errp) :
            opts.label ? cp_store_find(a->store, opts.label, errp)
                       : find_newest(a->store, errp);
    return whole ? cp_member_view(whole, opts.member ?: cp_engine.member, errp)
                 : NULL;
}

/* A rollback knows its copies of pages by an id, which all members share. */
static bool is_own(const CpManifest *manifest)
{
    return manifest && (!manifest->member ||
                        !g_strcmp0(manifest->member, cp_engine.member));
}

static CpLoad describe_load(CpStore *store, const CpManifest *manifest,
                            const char *secret_id, GBytes *secret)
{
    bool same_store = cp_store_same(store, cp_engine.store);
    bool rollback = same_store && is_own(manifest) && is_own(cp_engine.base) &&
                    !runstate_check(RUN_STATE_PRELAUNCH);

    return (CpLoad) {
        .store = store,
        .manifest = manifest,
        .secret = cp_secret_for_overlays(secret_id, store, secret),
        .encrypted = cp_secret_drives_encrypted(),
        .secret_id = secret_id ?: cp_secret_id_of_drives(),
        .going_back = cp_store_in_memory(store) ||
                      (same_store && cp_engine.writer && is_own(manifest)),
        .base = rollback ? cp_engine.base : NULL,
    };
}

static bool load(CpLoad *load, CpManifest *manifest, Error **errp)
{
    ERRP_GUARD();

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
    if (!load->going_back) {
        cp_secret_note_load(load->store);
    }
    cp_descend_from(load->store, cp_manifest_ref(manifest));
    cp_engine.unsaved = runstate_is_running() || load->rebooted;
    cp_note_lost(NULL, false);
    cp_engine.crashed_at = 0;
    cp_port_loaded();
    cp_pause_release();
    cp_restart_interval();
    cp_sim_loaded();
    return true;
}

/* Hashing an image inside the load would hold the BQL, and so the guest. */
static bool must_read_first(Attempt *a, const CpLoad *job)
{
    BlockDriverState *bs = runstate_is_running() &&
                           a->images_read++ < MAX_IMAGES_READ_AHEAD
                           ? cp_disks_find_unread(job) : NULL;

    a->reader = bs ? cp_disk_reader(bs, NULL) : NULL;
    a->backing = a->reader ? cp_backing_describe(bs) : NULL;
    bdrv_unref(bs);
    return a->reader;
}

static void try_load(void *opaque)
{
    Attempt *a = opaque;
    const CpLoadOptions *opts = a->req->load;
    CpLoad job;

    g_clear_pointer(&a->reader, blk_unref);
    g_clear_pointer(&a->backing, qapi_free_CpBacking);
    a->manifest = a->manifest ?: find_checkpoint(a, &a->err);
    if (a->manifest && cp_member_may_load(a->manifest, &a->err)) {
        job = describe_load(a->store, a->manifest, opts->key_secret, a->secret);
        job.backing_dir = opts->backing_dir;
        job.has_disks = opts->has_disks;
        job.disks = opts->disks;
        job.lazy = !opts->has_lazy || opts->lazy;
        job.quiet = a->req->from_guest;
        if (must_read_first(a, &job)) {
            return;
        }
        if (load(&job, a->manifest, &a->err)) {
            cp_recovery_note_loaded(cp_engine.base);
            cp_hold_loaded(cp_parent_id());
            cp_hide_cold_start(opts->member ?: cp_engine.member);
        }
    }
    cp_answer(a->manifest ? a->manifest->id : CP_NO_ID, a->err);
}

void coroutine_fn cp_serve_load(const CpRequest *req)
{
    Attempt a = { req };

    for (cp_co_call(try_load, &a); a.reader; cp_co_call(try_load, &a)) {
        /* The load will meet the error again, and report it. */
        if (!cp_backing_co_digest(a.backing, a.reader, NULL)) {
            a.images_read = MAX_IMAGES_READ_AHEAD;
        }
    }
    cp_manifest_unref(a.manifest);
    cp_store_unref(a.store);
    g_bytes_unref(a.secret);
}

static void recover(void *opaque)
{
    int64_t crashed_id = *(int64_t *)opaque;
    int64_t crashed_at = cp_engine.crashed_at;
    CpCrash crash = cp_engine.crash;
    g_autofree char *kept = crashed_id == CP_NO_ID ? g_strdup("") :
        g_strdup_printf("; checkpoint %" PRId64 " has the crash", crashed_id);
    g_autoptr(GBytes) secret = NULL;
    const char *why = "no checkpoint is left to recover from";

    cp_secret_for_load(NULL, &secret, &error_abort);
    while (cp_recovery_on() && !cp_machine_migrating()) {
        g_autoptr(CpManifest) manifest = cp_recovery_choose(crash,
                                                            cp_hold_floor());
        Error *err = NULL;
        CpLoad job;

        if (!manifest) {
            break;
        }
        job = describe_load(cp_engine.store, manifest, NULL, secret);
        job.quiet = true;
        if (load(&job, manifest, &err)) {
            cp_hold_recovered(manifest->id);
            cp_engine.status.recoveries++;
            warn_report("The guest has crashed (%s), and runs on from "
                        "checkpoint %" PRId64 "%s", CpCrash_str(crash),
                        manifest->id, kept);
            qapi_event_send_cp_recovered(manifest->id, crash,
                                         g_get_monotonic_time() - crashed_at,
                                         crashed_id != CP_NO_ID, crashed_id);
            return;
        }
        warn_report_err(err);
        why = "no checkpoint is left that loads, for the reasons above";
    }
    vm_stop(RUN_STATE_PAUSED);
    /* A closing checkpoint would save the crash again, but unmarked. */
    cp_engine.unsaved &= crashed_id == CP_NO_ID;
    cp_pause_release();
    cp_engine.crashed_at = 0;
    error_report("The guest has crashed (%s) and is paused: %s%s",
                 CpCrash_str(crash),
                 cp_machine_migrating() ? "a migration has begun since" : why,
                 kept);
    qapi_event_send_cp_recovery_failed(crash);
}

void coroutine_fn cp_recover(void)
{
    int64_t crashed_id = cp_take_crashed();

    cp_co_call(recover, &crashed_id);
}

bool cp_guest_crashed(CpCrash crash)
{
    CPUState *cpu;

    BQL_LOCK_GUARD();
    /* A migration rules out a load, so the crash takes its usual course. */
    if (!cp_recovery_on() || cp_engine.exiting || cp_machine_migrating()) {
        return false;
    }
    CPU_FOREACH(cpu) {
        cp_pause_hold(cpu);
    }
    if (cp_engine.crashed_at) {
        return true;
    }
    cp_engine.crashed_at = g_get_monotonic_time();
    cp_engine.crash = crash;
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
