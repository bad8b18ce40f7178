/*
 * The queue of requests, and the coroutine that serves it
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hooks.h"
#include "qapi/error.h"
#include "qemu/main-loop.h"
#include "system/runstate.h"
#include "background.h"
#include "internal.h"

CpRequest *cp_serving;

static struct {
    bool started; /* the coroutine exists, from the first request on */
    QSIMPLEQ_HEAD(, CpRequest) queue;
    CpRequest power_off;
    bool exiting;
    bool work_lost; /* some of the guest's writes are unsaved: exit with 1 */
} engine = {
    .queue = QSIMPLEQ_HEAD_INITIALIZER(engine.queue),
    .power_off.done = true,
};

CpRequest *cp_next_request(void)
{
    return QSIMPLEQ_FIRST(&engine.queue);
}

void cp_accept_next_request(void)
{
    cp_serving = cp_next_request();
    QSIMPLEQ_REMOVE_HEAD(&engine.queue, next);
}

bool cp_urgent_request_waits(void)
{
    return cp_next_request() && cp_next_request()->urgent;
}

void cp_serve_again_later(void)
{
    CpRequest *req = g_steal_pointer(&cp_serving);

    if (req) {
        QSIMPLEQ_INSERT_AFTER(&engine.queue, cp_next_request(), req, next);
    }
}

void cp_answer(int64_t id, Error *err)
{
    CpRequest *req = g_steal_pointer(&cp_serving);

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

static void coroutine_fn engine_main(void *unused)
{
    for (;;) {
        if (cp_next_request()) {
            cp_accept_next_request();
            cp_serving->serve(cp_serving);
            if (cp_serving) {
                cp_answer(CP_NO_ID, cp_serving->err);
            }
        } else if (cp_session() && cp_session()->due && runstate_is_running()) {
            cp_take_periodic();
        } else {
            cp_co_wait();
        }
    }
}

void cp_submit(CpRequest *req)
{
    CpCapture *cap = cp_active() ? cp_session()->capture : NULL;
    Error *err = NULL;

    GLOBAL_STATE_CODE();
    if (engine.exiting) {
        error_setg(&err, "QEMU is exiting");
        cp_serving = req;
        cp_answer(CP_NO_ID, err);
        return;
    }
    if (!engine.started) {
        engine.started = true;
        cp_vm_follow();
        cp_loop_start(engine_main);
    }
    if (req->urgent) {
        QSIMPLEQ_INSERT_HEAD(&engine.queue, req, next);
    } else {
        QSIMPLEQ_INSERT_TAIL(&engine.queue, req, next);
    }
    if (cap) {
        cap->cancelled |= req->urgent;
        cp_capture_hurry(cap);
    }
    cp_loop_wake();
}

bool cp_withdraw(CpRequest *req)
{
    CpRequest *waiting;

    GLOBAL_STATE_CODE();
    QSIMPLEQ_FOREACH(waiting, &engine.queue, next) {
        if (waiting == req) {
            QSIMPLEQ_REMOVE(&engine.queue, req, CpRequest, next);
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

static void stopped(CpRequest *req)
{
    if (req->err) {
        error_reportf_err(req->err, "The closing checkpoint failed: ");
        engine.work_lost = true;
    }
}

static const CpRequest closing_stop = {
    .serve = cp_serve_stop,
    .complete = stopped,
};

void cp_submit_closing_stop(void)
{
    if (engine.power_off.done) {
        engine.power_off = closing_stop;
        cp_submit(&engine.power_off);
    }
}

void cp_shutdown(void)
{
    CpRequest req = closing_stop;

    if (engine.started) {
        cp_submit_and_block(&req);
    }
    cp_background_drain();
    engine.exiting = true;
    FOR_EACH_LISTENER(l, exiting) {
        engine.work_lost |= !l->exiting();
    }
}

int cp_exit_status(int status)
{
    return status ?: engine.work_lost;
}
