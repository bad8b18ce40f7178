/*
 * One unit of the job: write sorted numbers made from SEED to a file, and
 * print the next unit's seed.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#include <stdio.h>
#include <stdlib.h>

#define COUNT 65536

static unsigned numbers[COUNT];

static int compare(const void *a, const void *b)
{
    unsigned x = *(const unsigned *)a, y = *(const unsigned *)b;

    return (x > y) - (x < y);
}

int main(int argc, char **argv)
{
    FILE *file = argc == 2 ? fopen(argv[1], "wb") : NULL;
    unsigned state = SEED;

    for (int i = 0; i < COUNT; i++) {
        state = state * 69069 + 1;
        numbers[i] = state >> 12;
    }
    qsort(numbers, COUNT, sizeof(numbers[0]), compare);
    for (int i = 0; i < COUNT; i++) {
        state = state * 31 + numbers[i];
    }
    if (!file || !fwrite(numbers, sizeof(numbers), 1, file) || fclose(file)) {
        perror("cannot write the numbers");
        return 1;
    }
    printf("%u\n", state);
    return 0;
}
