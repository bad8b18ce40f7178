/*
 * numbers SEED: print lines that depend on much of a CPU's state
 *
 * The exception flags are raised long before they are read, and the memory is
 * written in a shared mapping, so that the page tables have work to do.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#include <fenv.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/mman.h>

#define LINES 4000
#define STEPS 300
#define WORDS (1 << 18)

int main(int argc, char **argv)
{
    uint64_t *table = mmap(NULL, WORDS * sizeof(*table), PROT_READ | PROT_WRITE,
                           MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    uint64_t x = 0;
    /* They are volatile so that the compiler leaves the division here. */
    volatile double zero = 0, sum = 1 / zero;

    sscanf(argv[1], "%" SCNx64, &x);
    for (int line = 0; line < LINES; line++) {
        sum = 0;
        for (int i = 0; i < STEPS; i++) {
            x = x * 6364136223846793005u + 1 + table[(x >> 40) % WORDS]++;
            sum += 1.0 / ((x >> 50) + 1);
        }
        printf("%016" PRIx64 " %a %d\n", x, sum, !!fetestexcept(FE_DIVBYZERO));
    }
    return 0;
}
