/*
 * The worker thread and its queue
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sched.h>
#include "qemu/rcu.h"
#include "worker.h"

typedef struct Job {
    CpJobFunc *fn; /* NULL ends the thread */
    void *opaque;
    size_t bytes;
} Job;

struct CpWorker {
    QemuThread thread;
    GAsyncQueue *jobs;
    size_t backlog; /* atomic: bytes of the jobs that have not ended */
};

static void *worker_thread(void *opaque)
{
    CpWorker *worker = opaque;

    /* Waking this thread must not take the core away from a vCPU. */
    sched_setscheduler(0, SCHED_BATCH, &(struct sched_param) {});
    rcu_register_thread();
    for (;;) {
        g_autofree Job *job = g_async_queue_pop(worker->jobs);

        if (!job->fn) {
            break;
        }
        job->fn(job->opaque);
        qatomic_sub(&worker->backlog, job->bytes);
        cp_loop_wake();
    }
    rcu_unregister_thread();
    return NULL;
}

CpWorker *cp_worker_new(void)
{
    CpWorker *worker = g_new0(CpWorker, 1);

    worker->jobs = g_async_queue_new();
    qemu_thread_create(&worker->thread, "cp-worker", worker_thread, worker,
                       QEMU_THREAD_JOINABLE);
    return worker;
}

void cp_worker_free(CpWorker *worker)
{
    cp_worker_submit(worker, NULL, NULL, 0);
    qemu_thread_join(&worker->thread);
    g_async_queue_unref(worker->jobs);
    g_free(worker);
}

void cp_worker_submit(CpWorker *worker, CpJobFunc *fn, void *opaque,
                      size_t bytes)
{
    Job *job = g_new(Job, 1);

    *job = (Job) { .fn = fn, .opaque = opaque, .bytes = bytes + sizeof(Job) };
    qatomic_add(&worker->backlog, job->bytes);
    g_async_queue_push(worker->jobs, job);
}

bool cp_worker_behind(CpWorker *worker, size_t bytes)
{
    return qatomic_load_acquire(&worker->backlog) > bytes;
}

void coroutine_fn cp_worker_co_wait(CpWorker *worker)
{
    while (cp_worker_behind(worker, 0)) {
        cp_co_wait();
    }
}

void coroutine_fn cp_worker_co_run(CpWorker *worker, CpJobFunc *fn,
                                   void *opaque)
{
    cp_worker_submit(worker, fn, opaque, 0);
    cp_worker_co_wait(worker);
}
