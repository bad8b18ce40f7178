/*
 * Print the host's TSC frequency, which KVM and TCG guests both inherit.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#include <stdio.h>
#include <time.h>
#include <unistd.h>

typedef struct Sample {
    double seconds;
    unsigned long long ticks;
} Sample;

/* Of several tries, keep the one that was interrupted least. */
static Sample sample(void)
{
    unsigned long long shortest = -1;
    Sample best = { 0 };

    for (int i = 0; i < 16; i++) {
        unsigned long long before = __builtin_ia32_rdtsc(), took;
        struct timespec now;

        clock_gettime(CLOCK_MONOTONIC_RAW, &now);
        took = __builtin_ia32_rdtsc() - before;
        if (took < shortest) {
            shortest = took;
            best = (Sample) { now.tv_sec + now.tv_nsec / 1e9, before };
        }
    }
    return best;
}

int main(void)
{
    Sample start = sample(), end;

    usleep(20000);
    end = sample();
    printf("%.0f\n", (end.ticks - start.ticks) / (end.seconds - start.seconds));
    return 0;
}
