/*
 * chase MIB: follow pointers around one random cycle through that much memory
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#include "workload.h"

#define LAPS 4

typedef struct Line {
    struct Line *next;
} __attribute__((aligned(64))) Line;

int main(int argc, char **argv)
{
    size_t count = size_argument(argc, argv) * MIB / sizeof(Line);
    Line *lines = fresh_pages(count * sizeof(Line)), *at = lines;
    uint64_t state = 1, sum = 0;

    /* Each line joins the cycle behind a random earlier one. */
    lines->next = lines;
    for (size_t i = 1; i < count; i++) {
        Line *before = &lines[random_next(&state) % i];

        lines[i].next = before->next;
        before->next = &lines[i];
    }
    for (size_t i = 0; i < LAPS * count; i++) {
        at = at->next;
        sum = mix(sum, at - lines);
    }
    CHECK(at == lines);
    return print_sum(sum);
}
