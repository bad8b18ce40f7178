/*
 * Jobs in QEMU's pool of threads
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/aio-wait.h"
#include "block/thread-pool.h"
#include "background.h"

typedef struct Job {
    CpJobFunc *run;
    void *opaque;
    CpJobFunc *done;
    void *done_opaque;
} Job;

static unsigned jobs;

static int run_job(void *opaque)
{
    Job *job = opaque;

    job->run(job->opaque);
    return 0;
}

static void end_job(void *opaque, int ret)
{
    g_autofree Job *job = opaque;

    jobs--;
    job->done(job->done_opaque);
    aio_wait_kick();
}

static bool submit(Job job, Error **errp)
{
    Job *copy;

    GLOBAL_STATE_CODE();
    if (!cp_room_for(0, 1, errp)) {
        return false;
    }
    jobs++;
    copy = g_memdup2(&job, sizeof(job));
    thread_pool_submit_aio(run_job, copy, end_job, copy);
    return true;
}

bool cp_background(CpJobFunc *job, CpJobFunc *done, void *opaque, Error **errp)
{
    return submit((Job) { job, opaque, done, opaque }, errp);
}

static void wake(void *co)
{
    aio_co_wake(co);
}

bool coroutine_fn cp_co_background(CpJobFunc *job, void *opaque, Error **errp)
{
    if (!submit((Job) { job, opaque, wake, qemu_coroutine_self() }, errp)) {
        return false;
    }
    qemu_coroutine_yield();
    return true;
}

void cp_background_drain(void)
{
    AIO_WAIT_WHILE(NULL, jobs);
}
