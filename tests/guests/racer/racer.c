/*
 * racer ROUNDS: a thread on each CPU; the result depends on their interleaving
 *
 * It prints how many threads there were, the count that they kept under locks,
 * and the one that they raced for.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define STEPS 20000
#define PAGE 4096
#define THREADS_MAX 64

static long threads, rounds;
static atomic_long raced, arrived;
static long spun, slept;
static pthread_spinlock_t spinlock;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static atomic_char *page;

static void unprotect(int signal)
{
    mprotect(page, PAGE, PROT_READ | PROT_WRITE);
}

static void step(long self, int number)
{
    long seen = atomic_load_explicit(&raced, memory_order_relaxed);

    pthread_spin_lock(&spinlock);
    spun++;
    pthread_spin_unlock(&spinlock);
    pthread_mutex_lock(&mutex);
    slept++;
    pthread_mutex_unlock(&mutex);
    /* The others write to the page until their TLBs are shot down. */
    if (number % (STEPS / 4) == 0) {
        mprotect(page, PAGE, PROT_READ);
    }
    page[self]++;
    atomic_store_explicit(&raced, seen + 1, memory_order_relaxed);
}

static void *work(void *arg)
{
    long self = (long)arg;
    cpu_set_t cpus;

    CPU_ZERO(&cpus);
    CPU_SET(self, &cpus);
    if (sched_setaffinity(0, sizeof(cpus), &cpus)) {
        abort();
    }
    for (long round = 1; round <= rounds; round++) {
        for (int i = 0; i < STEPS; i++) {
            step(self, i);
        }
        arrived++;
        while (arrived < round * threads) {
            /* Without PAUSE, only the end of its slice lets another run. */
        }
    }
    return NULL;
}

int main(int argc, char **argv)
{
    pthread_t all[THREADS_MAX];

    rounds = atol(argv[1]);
    threads = sysconf(_SC_NPROCESSORS_ONLN);
    page = mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    sigaction(SIGSEGV, &(struct sigaction) { .sa_handler = unprotect }, NULL);
    pthread_spin_init(&spinlock, PTHREAD_PROCESS_PRIVATE);
    for (long i = 0; i < threads; i++) {
        pthread_create(&all[i], NULL, work, (void *)i);
    }
    for (long i = 0; i < threads; i++) {
        pthread_join(all[i], NULL);
    }
    printf("%ld %ld %ld\n", threads, (spun + slept) / 2, (long)raced);
    return 0;
}
