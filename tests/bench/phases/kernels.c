/*
 * Numerical work and pointer chasing in turns, with sleeps between them
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define SIDE 500
#define GRID 1000
#define NODES (1 << 21)

static uint64_t seed = 1;

static uint32_t next_random(void)
{
    seed = seed * 6364136223846793005 + 1442695040888963407;
    return seed >> 33;
}

static uint64_t multiply(void)
{
    static uint64_t a[SIDE][SIDE], b[SIDE][SIDE], c[SIDE][SIDE];

    for (int i = 0; i < SIDE * SIDE; i++) {
        a[i / SIDE][i % SIDE] = next_random();
        b[i / SIDE][i % SIDE] = next_random();
    }
    for (int i = 0; i < SIDE; i++) {
        for (int j = 0; j < SIDE; j++) {
            for (int k = 0; k < SIDE; k++) {
                c[i][j] += a[i][k] * b[k][j];
            }
        }
    }
    return c[SIDE / 2][SIDE / 3];
}

static uint64_t smooth(void)
{
    static uint32_t grid[GRID][GRID];

    for (int round = 0; round < 60; round++) {
        grid[next_random() % GRID][next_random() % GRID] = next_random();
        for (int i = 1; i < GRID - 1; i++) {
            for (int j = 1; j < GRID - 1; j++) {
                grid[i][j] = (grid[i - 1][j] + grid[i + 1][j] +
                              grid[i][j - 1] + grid[i][j + 1]) / 4;
            }
        }
    }
    return grid[GRID / 2][GRID / 2];
}

static int compare(const void *a, const void *b)
{
    return (*(uint32_t *)a > *(uint32_t *)b) -
           (*(uint32_t *)a < *(uint32_t *)b);
}

static uint64_t sort_and_search(void)
{
    static uint32_t keys[NODES];
    uint64_t found = 0;

    for (int i = 0; i < NODES; i++) {
        keys[i] = next_random();
    }
    qsort(keys, NODES, sizeof(*keys), compare);
    for (int i = 0; i < NODES; i++) {
        uint32_t key = next_random();

        found += !!bsearch(&key, keys, NODES, sizeof(*keys), compare);
    }
    return found;
}

int main(void)
{
    uint64_t (*const phases[])(void) = { multiply, smooth, sort_and_search };

    for (int i = 0; i < 24; i++) {
        printf("%lu\n", phases[i % 3]());
        usleep(100000);
    }
    return 0;
}
