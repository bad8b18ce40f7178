/*
 * Threads that share a loop with their caller
 *
 * The caller works too, and waits only for the turns that others have begun.
 * So a helper that gets no core costs nothing.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sched.h>
#include "qemu/lockable.h"
#include "internal.h"

/* A thread takes this many turns at a time. */
#define STRIDE 8

typedef struct Helper {
    CpCrew *crew;
    QemuThread thread;
} Helper;

struct CpCrew {
    /* The caller is thread 0, and has no use for its element. */
    Helper helpers[CP_WRITER_THREADS_MAX];
    int started;

    /* Under @lock */
    QemuMutex lock;
    QemuCond begun;
    QemuCond ended;
    CpTurnFunc *fn;
    void *opaque;
    int threads;
    size_t count;
    size_t next;
    size_t done;
    bool quit;
};

/* Call with the lock.  False if there is nothing for @thread to do. */
static bool take_turns(CpCrew *crew, int thread)
{
    size_t first = crew->next, end = MIN(first + STRIDE, crew->count);

    if (first == end || thread >= crew->threads) {
        return false;
    }
    crew->next = end;
    qemu_mutex_unlock(&crew->lock);
    for (size_t i = first; i < end; i++) {
        crew->fn(crew->opaque, i, thread);
    }
    qemu_mutex_lock(&crew->lock);
    crew->done += end - first;
    if (crew->done == crew->count) {
        qemu_cond_signal(&crew->ended);
    }
    return true;
}

static void *helper_thread(void *opaque)
{
    Helper *helper = opaque;
    CpCrew *crew = helper->crew;

    /* Waking this thread must not take the core away from a vCPU. */
    sched_setscheduler(0, SCHED_BATCH, &(struct sched_param) {});
    QEMU_LOCK_GUARD(&crew->lock);
    while (!crew->quit) {
        if (!take_turns(crew, helper - crew->helpers)) {
            qemu_cond_wait(&crew->begun, &crew->lock);
        }
    }
    return NULL;
}

CpCrew *cp_crew_new(void)
{
    CpCrew *crew = g_new0(CpCrew, 1);

    crew->started = 1;
    qemu_mutex_init(&crew->lock);
    qemu_cond_init(&crew->begun);
    qemu_cond_init(&crew->ended);
    return crew;
}

void cp_crew_free(CpCrew *crew)
{
    WITH_QEMU_LOCK_GUARD(&crew->lock) {
        crew->quit = true;
        qemu_cond_broadcast(&crew->begun);
    }
    for (int i = 1; i < crew->started; i++) {
        qemu_thread_join(&crew->helpers[i].thread);
    }
    qemu_cond_destroy(&crew->ended);
    qemu_cond_destroy(&crew->begun);
    qemu_mutex_destroy(&crew->lock);
    g_free(crew);
}

void cp_crew_grow(CpCrew *crew, int threads)
{
    assert(threads <= CP_WRITER_THREADS_MAX);
    for (; crew->started < threads; crew->started++) {
        Helper *helper = &crew->helpers[crew->started];

        helper->crew = crew;
        qemu_thread_create(&helper->thread, "cp-compress", helper_thread,
                           helper, QEMU_THREAD_JOINABLE);
    }
}

void cp_crew_run(CpCrew *crew, int threads, CpTurnFunc *fn, void *opaque,
                 size_t count)
{
    QEMU_LOCK_GUARD(&crew->lock);
    crew->fn = fn;
    crew->opaque = opaque;
    crew->threads = threads;
    crew->count = count;
    crew->next = crew->done = 0;
    if (threads > 1 && count > STRIDE) {
        qemu_cond_broadcast(&crew->begun);
    }
    while (crew->done < count) {
        if (!take_turns(crew, 0)) {
            qemu_cond_wait(&crew->ended, &crew->lock);
        }
    }
}
