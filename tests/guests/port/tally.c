/*
 * Counts in persistent memory, and asks for a checkpoint after each step
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#include <assert.h>
#include <stdio.h>
#include "qemucp.h"

static int tally[4096];

int main(void)
{
    if (qemucp_persist(tally, sizeof(tally)) < 0) {
        perror("qemucp_persist");
        return 1;
    }
    for (int step = 0; step < 4; step++) {
        for (int i = 0; i < 4096; i++) {
            tally[i]++;
        }
        assert(qemucp_checkpoint(step == 0 ? "tally" : NULL) == 0);
    }
    printf("%d\n", tally[0]);
    return 0;
}
