/*
 * The engine: serves requests in their order
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hooks.h"
#include "checkpoint/recovery.h"
#include "checkpoint/sim.h"
#include "cp/block/disks.h"
#include "cp/checkpoint/ram/lazy.h"
#include "cp/checkpoint/ram/ram.h"
#include "migration/register.h"
#include "qapi/clone-visitor.h"
#include "qapi/error.h"
#include "qapi/qapi-visit-checkpoint.h"
#include "qemu/main-loop.h"
#include "system/runstate.h"
#include "internal.h"
#include "worker.h"

CpEngine cp_engine = {
    .requests = QSIMPLEQ_HEAD_INITIALIZER(cp_engine.requests),
    .power_off = { .done = true },
};

void cp_set_store(CpStore **where, CpStore *store)
{
    CpStore *old = *where;

    *where = store ? cp_store_ref(store) : NULL;
    cp_store_unref(old);
}

int64_t cp_parent_id(void)
{
    return cp_store_same(cp_engine.store, cp_engine.parent_store)
           ? cp_engine.parent : CP_NO_ID;
}

void cp_descend_from(CpStore *store, CpManifest *manifest)
{
    cp_set_store(&cp_engine.parent_store, store);
    cp_engine.continuous = false;
    cp_engine.parent = manifest ? manifest->id : CP_NO_ID;
    g_clear_pointer(&cp_engine.base, cp_manifest_unref);
    /*
     * Without a pin, a prune could take its chunks from under the next.  And a
     * member logs no writes until its first checkpoint.
     */
    if (cp_engine.writer && manifest && manifest->pin && cp_ram_log_active() &&
        cp_store_same(store, cp_engine.store)) {
        cp_engine.base = manifest;
    } else {
        cp_manifest_unref(manifest);
    }
}

void cp_answer(int64_t id, Error *err)
{
    CpRequest *req = g_steal_pointer(&cp_engine.serving);

    if (!req) {
        error_free(err);
        return;
    }
    req->id = id;
    req->err = err;
    req->done = true;
    if (req->complete) {
        req->complete(req);
    }
}

static void coroutine_fn serve(CpRequest *req)
{
    cp_engine.serving = req;
    switch (req->type) {
    case CP_REQUEST_START:
        cp_serve_start(req->start);
        break;
    case CP_REQUEST_TAKE:
        cp_serve_take(req->take);
        break;
    case CP_REQUEST_STOP:
        cp_serve_stop();
        break;
    case CP_REQUEST_LOAD:
        cp_serve_load(req);
        break;
    case CP_REQUEST_SET:
        cp_serve_set(req->set);
        break;
    case CP_REQUEST_RUN_TO:
        cp_co_call(cp_serve_run_to, req->run_to);
        break;
    default:
        cp_serve_member(req);
    }
}

static void coroutine_fn engine_main(void *unused)
{
    for (;;) {
        CpRequest *req = QSIMPLEQ_FIRST(&cp_engine.requests);

        if (cp_engine.crashed_at) {
            cp_recover();
        } else if (req) {
            QSIMPLEQ_REMOVE_HEAD(&cp_engine.requests, next);
            serve(req);
        } else if (cp_engine.due && runstate_is_running()) {
            cp_take_periodic();
        } else {
            cp_co_wait();
        }
    }
}

static void report_error(CpRequest *req)
{
    if (req->err) {
        error_reportf_err(req->err, "The closing checkpoint failed: ");
        cp_engine.work_lost = true;
    }
}

static void vm_state_changed(void *opaque, bool running, RunState state)
{
    if (cp_in_pause() || !cp_engine.writer || cp_engine.member) {
        return;
    }
    if (running) {
        cp_engine.unsaved = true;
        cp_engine.due_ns = MAX(cp_engine.due_ns,
                               qemu_clock_get_ns(QEMU_CLOCK_REALTIME));
        cp_loop_wake();
    } else if (state == RUN_STATE_SHUTDOWN && cp_engine.power_off.done) {
        cp_engine.power_off = (CpRequest) {
            .type = CP_REQUEST_STOP,
            .complete = report_error,
        };
        cp_submit(&cp_engine.power_off);
    }
}

/* A wakeup sets the run state without telling the handlers. */
static void woke_up(Notifier *notifier, void *data)
{
    vm_state_changed(NULL, true, RUN_STATE_RUNNING);
}

/* loadvm replaces RAM without a trace in the dirty log. */
static int loadvm_begins(QEMUFile *f, void *opaque, Error **errp)
{
    if (cp_engine.capture) {
        cp_engine.capture->outdated = true;
    }
    cp_descend_from(NULL, NULL);
    cp_recovery_note_loaded(NULL);
    cp_hold_loaded(CP_NO_ID);
    cp_journal_forget(true);
    cp_engine.unsaved = true;
    return 0;
}

static void engine_init(void)
{
    static const SaveVMHandlers handlers = { .load_setup = loadvm_begins };
    static Notifier wakeup = { .notify = woke_up };

    cp_engine.timer = timer_new_ns(QEMU_CLOCK_REALTIME, cp_interval_over, NULL);
    qemu_add_vm_change_state_handler(vm_state_changed, NULL);
    qemu_register_wakeup_notifier(&wakeup);
    register_savevm_live("checkpoint", 0, 1, &handlers, NULL);
    cp_loop_start(engine_main);
}

void cp_submit(CpRequest *req)
{
    if (cp_engine.exiting) {
        Error *err = NULL;

        error_setg(&err, "QEMU is exiting");
        cp_engine.serving = req;
        cp_answer(CP_NO_ID, err);
        return;
    }
    if (!cp_engine.timer) {
        engine_init();
    }
    QSIMPLEQ_INSERT_TAIL(&cp_engine.requests, req, next);
    if (cp_engine.capture && !cp_engine.member) {
        cp_capture_hurry(cp_engine.capture);
    }
    cp_loop_wake();
}

bool cp_withdraw(CpRequest *req)
{
    CpRequest *waiting;

    QSIMPLEQ_FOREACH(waiting, &cp_engine.requests, next) {
        if (waiting == req) {
            QSIMPLEQ_REMOVE(&cp_engine.requests, req, CpRequest, next);
            return true;
        }
    }
    return false;
}

static void wake_waiter(CpRequest *req)
{
    if (req->opaque != qemu_coroutine_self()) {
        /* Not at once: the engine may be in the middle of a step. */
        aio_co_schedule(qemu_get_aio_context(), req->opaque);
    }
}

bool coroutine_fn cp_co_submit_and_wait(CpRequest *req, Error **errp)
{
    req->complete = wake_waiter;
    req->opaque = qemu_coroutine_self();
    cp_submit(req);
    if (!req->done) {
        qemu_coroutine_yield();
    }
    error_propagate(errp, req->err);
    return !req->err;
}

void cp_submit_and_block(CpRequest *req)
{
    cp_submit(req);
    cp_loop_run_until(&req->done);
}

void cp_shutdown(void)
{
    CpRequest req = { .type = CP_REQUEST_STOP, .complete = report_error };

    if (cp_engine.timer) {
        cp_submit_and_block(&req);
    }
    cp_engine.exiting = true;
    cp_engine.work_lost |= !cp_overlays_exit();
}

int cp_exit_status(int status)
{
    return status ?: cp_engine.work_lost;
}

bool cp_active(void)
{
    return cp_engine.writer && !cp_engine.member;
}

CpStatus *cp_status(void)
{
    CpStatus *status = QAPI_CLONE(CpStatus, &cp_engine.status);

    status->active = cp_engine.writer;
    status->in_memory = cp_engine.store && cp_store_in_memory(cp_engine.store);
    if (cp_engine.store && !status->in_memory) {
        status->store = g_strdup(cp_store_path(cp_engine.store));
    }
    status->encrypted = cp_engine.store &&
                        cp_store_is_encrypted(cp_engine.store);
    status->overlays = cp_overlays_info();
    status->has_overlays = status->overlays;
    status->no_count = g_strdup(cp_counter_problem());
    status->held = cp_hold_info();
    status->member = g_strdup(cp_engine.member);
    status->links = cp_links_info();
    status->has_links = status->links;
    status->parent = cp_parent_id();
    status->has_parent = status->parent != CP_NO_ID;
    status->has_io_uring = status->active;
    status->io_uring = status->active &&
                       cp_writer_uses_io_uring(cp_engine.writer);
    status->has_instructions = cp_sim_running();
    status->instructions = cp_sim_instructions();
    status->reached = QAPI_CLONE(CpReached, cp_sim_reached());
    if (cp_engine.load) {
        status->load = QAPI_CLONE(CpLoadInfo, cp_engine.load);
        status->load->pending = cp_lazy_pending();
    }
    return status;
}
