/*
 * Keep mapping pages that the TSC picks, and check where each address leads.
 *
 * The places are far apart, so that Linux frees and makes upper tables too.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#define _GNU_SOURCE
#include <assert.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>
#include <x86intrin.h>

#define PAGE 4096
#define FRAMES 61
#define PLACES 8

/* Each look must read memory, so it is volatile. */
typedef volatile long Word;

static Word *place(int i)
{
    return (Word *)((1L << 40) + ((1L + i % 2) << (12 + i / 2 * 9)));
}

int main(void)
{
    int fd = memfd_create("frames", 0);
    long mapped[PLACES];

    for (long frame = 0; frame < FRAMES; frame++) {
        assert(pwrite(fd, &frame, sizeof(frame), frame * PAGE) > 0);
    }
    setlinebuf(stdout);
    for (long step = 0;; step++) {
        int at = step < PLACES ? step : __rdtsc() / 64 % PLACES;

        mapped[at] = __rdtsc() / 64 % FRAMES;
        munmap((void *)place(at), PAGE);
        assert(mmap((void *)place(at), PAGE, PROT_READ, MAP_SHARED | MAP_FIXED,
                    fd, mapped[at] * PAGE) != MAP_FAILED);
        for (int i = 0; step >= PLACES && i < PLACES; i++) {
            if (*place(i) != mapped[i]) {
                printf("<wrong: %ld for %ld>\n", *place(i), mapped[i]);
            }
        }
        if (step % PLACES == PLACES - 1) {
            puts("<right>");
        }
    }
}
