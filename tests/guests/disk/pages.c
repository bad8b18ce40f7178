/*
 * pages MODE MIB: work in which most pages are touched for the first time
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#include "workload.h"
#include <sys/wait.h>

#define ROUNDS 4

/* An odd stride comes to every page, at changing offsets. */
static uint64_t sample(const uint8_t *bytes, size_t size)
{
    uint64_t sum = 0;

    for (size_t at = 0; at < size; at += 509) {
        sum = mix(sum, bytes[at]);
    }
    return sum;
}

static void stamp(uint8_t *bytes, size_t size, size_t stride, uint64_t state)
{
    for (size_t at = 0; at < size; at += stride) {
        bytes[at] = random_next(&state);
    }
}

/* Small pages, so that a string instruction faults many times on its way. */
static uint8_t *small_pages(size_t size)
{
    uint8_t *start = fresh_pages(size);

    /* This fails only in a kernel that has no others. */
    madvise(start, size, MADV_NOHUGEPAGE);
    return start;
}

/* The C library chooses its instructions by CPU, so also use REP outright. */
static uint64_t copy(uint64_t mib)
{
    size_t size = mib * MIB;
    uint64_t sum = 0;

    for (int round = 0; round < ROUNDS; round++) {
        uint8_t *from = small_pages(size), *to = small_pages(size + PAGE);
        uint8_t *source = from, *target = from;
        size_t count = size;

        if (round % 2) {
            asm("rep stosb" : "+D"(target), "+c"(count), "=m"(*from)
                : "a"(round) : "memory");
            stamp(from, size, 509, sum);
            target = to + round;
            count = size / 8;
            asm("rep movsq" : "+D"(target), "+S"(source), "+c"(count), "=m"(*to)
                : : "memory");
        } else {
            memset(from, round + 1, size);
            stamp(from, size, 509, sum);
            memcpy(to + round, from, size);
        }
        CHECK(!memcmp(to + round, from, size));
        memmove(to + 100, to, size);
        sum = mix(sum, sample(to, size));
        CHECK(!munmap(from, size) && !munmap(to, size + PAGE));
    }
    return sum;
}

/* Parent and child both write, and neither may see what the other wrote. */
static uint64_t copy_on_write(uint64_t mib)
{
    size_t size = mib * MIB;
    uint8_t *bytes = small_pages(size);
    uint64_t *answer = map(PAGE, PROT_READ | PROT_WRITE,
                           MAP_SHARED | MAP_ANONYMOUS, -1);
    uint64_t sum = 0;

    stamp(bytes, size, 509, 1);
    for (int round = 0; round < ROUNDS; round++) {
        uint64_t before = sample(bytes, size);
        pid_t child = fork();
        int status;

        CHECK(child >= 0);
        if (!child) {
            CHECK(sample(bytes, size) == before);
            stamp(bytes, size, 509 * 11, ~sum);
            *answer = sample(bytes, size);
            _exit(0);
        }
        stamp(bytes, size, 509 * 13, sum);
        CHECK(waitpid(child, &status, 0) == child && !status);
        sum = mix(mix(sum, *answer), sample(bytes, size));
    }
    return sum;
}

int main(int argc, char **argv)
{
    static const Mode modes[] = {
        { "copy", copy }, { "fork", copy_on_write }, { }
    };

    return run_mode(modes, argc, argv);
}
