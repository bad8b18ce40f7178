/*
 * memcpy MIB PAGES: print the median microseconds that it takes to copy PAGES
 * pages, scattered over MIB, to a buffer that is mapped already
 *
 * This is the least that a pause would take if all copying were done in it.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define PAGE 4096
#define HUGE_PAGE (2 << 20)
#define RUNS 31

static char *allocate(size_t size)
{
    void *p;

    if (posix_memalign(&p, HUGE_PAGE, size)) {
        abort();
    }
    madvise(p, size, MADV_HUGEPAGE);
    return memset(p, 1, size);
}

static long now_us(void)
{
    struct timespec ts;

    clock_gettime(CLOCK_MONOTONIC, &ts);
    return ts.tv_sec * 1000000 + ts.tv_nsec / 1000;
}

static int compare(const void *a, const void *b)
{
    return *(const long *)a - *(const long *)b;
}

int main(int argc, char **argv)
{
    size_t area, pages;
    long times[RUNS];
    char *from, *to;

    if (argc != 3 || sscanf(argv[1], "%zu", &area) != 1 ||
        sscanf(argv[2], "%zu", &pages) != 1) {
        return 2;
    }
    from = allocate(area << 20);
    to = allocate(pages * PAGE);
    for (int run = 0; run < RUNS; run++) {
        long start = now_us();

        for (size_t i = 0; i < pages; i++) {
            size_t page = i * ((area << 20) / PAGE) / pages;

            memcpy(to + i * PAGE, from + page * PAGE, PAGE);
        }
        times[run] = now_us() - start;
    }
    qsort(times, RUNS, sizeof(times[0]), compare);
    printf("%ld\n", times[RUNS / 2]);
    return 0;
}
