/*
 * What the workloads' programs share
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#ifndef WORKLOAD_H
#define WORKLOAD_H

#include <err.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGE 4096
#define MIB (1ul << 20)
#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))

#define CHECK(condition)                                                \
    do {                                                                \
        if (!(condition)) {                                             \
            errx(1, "line %d: not true: %s", __LINE__, #condition);     \
        }                                                               \
    } while (0)

/* An access that the compiler must make, each time. */
#define ONCE(x) (*(volatile typeof(x) *)&(x)) /* so it has to be volatile */

/* One step of a checksum, or of a random sequence. */
static inline uint64_t mix(uint64_t sum, uint64_t value)
{
    sum = (sum ^ value) * 0x9e3779b97f4a7c15 + 1;
    return sum ^ (sum >> 29);
}

static inline uint64_t random_next(uint64_t *state)
{
    *state = mix(*state, 0);
    return *state;
}

static inline void *map(size_t size, int protection, int flags, int fd)
{
    void *start = mmap(NULL, size, protection, flags, fd, 0);

    if (start == MAP_FAILED) {
        err(1, "cannot map %zu bytes", size);
    }
    return start;
}

static inline void *fresh_pages(size_t size)
{
    return map(size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
}

/* The last argument. */
static inline uint64_t size_argument(int argc, char **argv)
{
    const char *text = argv[argc - 1];
    uint64_t size;
    int end = 0;

    if (sscanf(text, "%" SCNu64 "%n", &size, &end) != 1 || text[end] || !size) {
        errx(2, "the last argument must be a size above 0");
    }
    return size;
}

static inline int print_sum(uint64_t sum)
{
    printf("%016" PRIx64 "\n", sum);
    return 0;
}

typedef struct Mode {
    const char *name;
    uint64_t (*run)(uint64_t size);
} Mode;

/* The main() of "PROGRAM MODE SIZE".  The last mode has no name. */
static inline int run_mode(const Mode *modes, int argc, char **argv)
{
    for (const Mode *mode = modes; argc == 3 && mode->name; mode++) {
        if (!strcmp(mode->name, argv[1])) {
            return print_sum(mode->run(size_argument(argc, argv)));
        }
    }
    errx(2, "give one of its modes, and a size");
}

#endif
