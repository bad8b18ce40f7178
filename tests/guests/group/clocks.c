/*
 * clocks N: sleep 10 ms N times, then print what the clocks read after each
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>
#include <x86intrin.h>

typedef struct Reading {
    int64_t monotonic;
    int64_t real;
    int64_t tsc;
} Reading;

static int64_t now_us(clockid_t clock)
{
    struct timespec now;

    clock_gettime(clock, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

int main(int argc, char **argv)
{
    int count = atoi(argv[1]);
    Reading *all = calloc(count + 1, sizeof(*all));

    /* Until the shell that started us is quiet again. */
    sleep(1);
    for (int i = 0; i <= count; i++) {
        usleep(10000);
        all[i] = (Reading) {
            now_us(CLOCK_MONOTONIC), now_us(CLOCK_REALTIME), __rdtsc()
        };
    }
    puts("<clocks>");
    for (Reading *r = all; r <= all + count; r++) {
        printf("%ld %ld %ld\n", r->monotonic, r->real, r->tsc);
    }
    puts("</clocks>");
    return 0;
}
