/*
 * A parser with a planted crash
 *
 * SPDX-License-Identifier: MIT
 */

#include <stdlib.h>
#include "target.h"

static int used;
static int *nowhere;

void parse(const unsigned char *bytes)
{
    if (used++) {
        abort();
    }
    if (bytes[0] == 'B') {
        if (bytes[1] == 'U') {
            if (bytes[2] == 'G') {
                *nowhere = bytes[3];
            }
        }
    }
}
