/*
 * Threads, callbacks, a large excluded buffer, and a rollback
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#include <assert.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "qemucp.h"

#define WORDS ((256 << 20) / sizeof(uint64_t))

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic long counts[2];
static char story[256];
static int rollbacks;

/* Under the lock, the counts are equal. */
static void *count(void *unused)
{
    for (;;) {
        pthread_mutex_lock(&lock);
        counts[0]++;
        counts[1]++;
        pthread_mutex_unlock(&lock);
    }
    return NULL;
}

static void tell(const char *what, const char *name)
{
    sprintf(story + strlen(story), "%s %s, ", what, name);
}

static void before(void *name)
{
    tell("before", name);
}

static void after(void *name)
{
    tell("after", name);
}

static void restored(void *name)
{
    tell("restored", name);
}

static void stop_threads(void *unused)
{
    pthread_mutex_lock(&lock);
}

static void start_threads(void *unused)
{
    assert(counts[0] == counts[1]);
    pthread_mutex_unlock(&lock);
}

int main(void)
{
    uint64_t *scratch = malloc(WORDS * sizeof(*scratch)), x = 1;
    size_t zeros = 0;
    pthread_t thread;
    int ret;

    for (size_t i = 0; i < WORDS; i++) {
        x ^= x << 13;
        x ^= x >> 7;
        scratch[i] = x ^= x << 17;
    }
    if (qemucp_exclude(scratch, WORDS * sizeof(*scratch)) < 0 ||
        qemucp_persist(&rollbacks, sizeof(rollbacks)) < 0) {
        perror("story");
        return 1;
    }
    for (int i = 0; i < 3; i++) {
        assert(pthread_create(&thread, NULL, count, NULL) == 0);
    }
    qemucp_push_callbacks(stop_threads, start_threads, start_threads, NULL);
    qemucp_push_callbacks(before, after, restored, "a");
    qemucp_push_callbacks(before, after, restored, "b");
    qemucp_push_callbacks(before, after, restored, "popped");
    qemucp_pop_callbacks();

    ret = qemucp_checkpoint("story");
    for (size_t i = 0; i < WORDS; i++) {
        zeros += !scratch[i];
    }
    for (long seen = counts[0]; counts[0] == seen;) {
        sched_yield();
    }
    dprintf(1, "%sreturned %d, %d rollbacks, %zu zeros\n", story, ret,
            rollbacks, zeros);
    if (rollbacks++ < 2) {
        memset(scratch + WORDS / 2, 1, 1 << 20);
        /* Time for the console, which is rolled back too. */
        system("stty -echo </dev/ttyS0");
        qemucp_rollback("story");
        return 1;
    }
    return 0;
}
