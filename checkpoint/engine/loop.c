/*
 * Running the engine's coroutine from the top of the main loop
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/aio-wait.h"
#include "qemu/main-loop.h"
#include "worker.h"

static struct {
    Coroutine *co;
    QEMUBH *bh;
    bool waiting; /* @co waits for dispatch(), and not for I/O */
    bool woken; /* atomic */
    void (*fn)(void *);
    void *opaque;
} loop;

static bool ready(void)
{
    return loop.waiting && qatomic_read(&loop.woken);
}

static void dispatch(void *unused)
{
    void (*fn)(void *) = loop.fn;

    if (!ready()) {
        return;
    }
    loop.waiting = false;
    loop.fn = NULL;
    qatomic_set_mb(&loop.woken, false);
    if (fn) {
        fn(loop.opaque);
    }
    qemu_coroutine_enter(loop.co);
}

void cp_loop_start(CoroutineEntry *engine)
{
    /* Nested event loops do not poll the iohandler context. */
    loop.bh = aio_bh_new(iohandler_get_aio_context(), dispatch, NULL);
    loop.co = qemu_coroutine_create(engine, NULL);
    loop.waiting = true;
}

void cp_loop_wake(void)
{
    qatomic_set_mb(&loop.woken, true);
    qemu_bh_schedule(loop.bh);
    aio_wait_kick();
}

void coroutine_fn cp_co_wait(void)
{
    assert(qemu_coroutine_self() == loop.co);
    loop.waiting = true;
    if (ready()) {
        cp_loop_wake(); /* the last one came while we waited for I/O */
    }
    qemu_coroutine_yield();
}

void coroutine_fn cp_co_call(CpJobFunc *fn, void *opaque)
{
    loop.fn = fn;
    loop.opaque = opaque;
    qatomic_set(&loop.woken, true);
    cp_co_wait();
}

void cp_loop_run_until(const bool *done)
{
    while (!*done) {
        AIO_WAIT_WHILE(NULL, !*done && !ready());
        if (!*done) {
            dispatch(NULL);
        }
    }
}
