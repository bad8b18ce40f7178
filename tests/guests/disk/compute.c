/*
 * compute MILLIONS: that many turns of a loop that stays in registers
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#include "workload.h"

int main(int argc, char **argv)
{
    uint64_t turns = size_argument(argc, argv) * 1000000, sum = 0;

    for (uint64_t i = 0; i < turns; i++) {
        sum = mix(sum, i);
    }
    return print_sum(sum);
}
