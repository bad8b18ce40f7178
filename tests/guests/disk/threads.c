/*
 * threads MODE SIZE: threads that race, lock or spin
 *
 * What they print does not depend on the order in which they ran.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#include "workload.h"
#include <pthread.h>

#define THREADS 3

static uint64_t turns, shared, whose_turn;
static uint64_t scribbles[4 * PAGE];
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t barrier;
static uint64_t (*work)(uint64_t id);

static void *thread(void *id)
{
    pthread_barrier_wait(&barrier);
    return (void *)work((uintptr_t)id);
}

static uint64_t in_threads(uint64_t (*function)(uint64_t id), uint64_t count)
{
    pthread_t threads[THREADS];
    uint64_t sum = 0;

    work = function;
    turns = count;
    CHECK(!pthread_barrier_init(&barrier, NULL, THREADS));
    for (uintptr_t id = 0; id < THREADS; id++) {
        CHECK(!pthread_create(&threads[id], NULL, thread, (void *)id));
    }
    for (int id = 0; id < THREADS; id++) {
        void *result;

        CHECK(!pthread_join(threads[id], &result));
        sum = mix(sum, (uintptr_t)result);
    }
    return sum;
}

/* The scribbles keep a trace of the order, which a replay has to repeat. */
static uint64_t racer(uint64_t id)
{
    uint64_t sum = id;

    for (uint64_t i = 0; i < turns; i++) {
        uint64_t seen = ONCE(shared);

        sum = mix(sum, i);
        ONCE(scribbles[sum % ARRAY_SIZE(scribbles)]) += seen;
        ONCE(shared) = seen + 1;
    }
    return sum;
}

static uint64_t race(uint64_t thousands)
{
    uint64_t sum = in_threads(racer, thousands * 1000);

    CHECK(shared >= 2 && shared <= THREADS * turns);
    return sum;
}

/* No register says how far this loop has come. */
static uint64_t incrementer(uint64_t id)
{
    uint64_t *counter = &scribbles[id];

    *counter = -turns;
    asm("1: incq %0; jnz 1b" : "+m"(*counter) : : "cc");
    return turns + ONCE(*counter);
}

static uint64_t incq(uint64_t thousands)
{
    return in_threads(incrementer, thousands * 1000);
}

static uint64_t locker(uint64_t id)
{
    for (uint64_t i = 0; i < turns; i++) {
        pthread_mutex_lock(&mutex);
        ONCE(shared) = mix(ONCE(shared), 0);
        pthread_mutex_unlock(&mutex);
        __atomic_fetch_add(&scribbles[0], id + 1, __ATOMIC_SEQ_CST);
    }
    return 0;
}

static uint64_t lock(uint64_t thousands)
{
    in_threads(locker, thousands * 1000);
    CHECK(scribbles[0] == turns * THREADS * (THREADS + 1) / 2);
    return shared;
}

/* While a thread waits, neither its registers nor memory change. */
static inline uint64_t take_turns(uint64_t id, bool with_pause)
{
    for (uint64_t i = 0; i < turns; i++) {
        while (__atomic_load_n(&whose_turn, __ATOMIC_ACQUIRE) != id) {
            if (with_pause) {
                __builtin_ia32_pause();
            }
        }
        shared = mix(shared, id);
        __atomic_store_n(&whose_turn, (id + 1) % THREADS, __ATOMIC_RELEASE);
    }
    return 0;
}

static uint64_t spinner(uint64_t id)
{
    return take_turns(id, false);
}

static uint64_t pauser(uint64_t id)
{
    return take_turns(id, true);
}

static uint64_t spin(uint64_t rounds)
{
    in_threads(spinner, rounds);
    return shared;
}

static uint64_t spin_with_pause(uint64_t rounds)
{
    in_threads(pauser, rounds);
    return shared;
}

int main(int argc, char **argv)
{
    static const Mode modes[] = {
        { "race", race }, { "incq", incq }, { "lock", lock },
        { "spin", spin }, { "pause", spin_with_pause }, { }
    };

    return run_mode(modes, argc, argv);
}
