/*
 * libm THOUSANDS: the C library's mathematics, in double and in long double
 *
 * The last bits of its functions depend on the CPU, so their sums are rounded.
 * The x87's plain arithmetic does not, and goes into a checksum whole.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#include "workload.h"
#include <float.h>
#include <math.h>

int main(int argc, char **argv)
{
    uint64_t count = size_argument(argc, argv) * 1000, state = 1, sum = 0;
    long double wide = 0, plain = 1;
    double narrow = 0;

    for (uint64_t i = 0; i < count; i++) {
        double x = (random_next(&state) % 100000 + 1) / 10000.0;
        uint64_t fraction;

        CHECK(fabs(sin(x) * sin(x) + cos(x) * cos(x) - 1) < 50 * DBL_EPSILON);
        CHECK(fabsl(logl(expl(x)) - x) < 1000 * LDBL_EPSILON);
        narrow += exp(-x) + log(x) + pow(x, 0.3) + atan(x) + erf(x);
        wide += sinl(x) + atan2l(x, 3) + powl(x, 0.3L) + fmodl(x, 0.7L);
        plain = sqrtl(plain * x + 1) / 3;
        memcpy(&fraction, &plain, sizeof(fraction));
        sum = mix(sum, fraction);
    }
    printf("%.8g %.8Lg\n", narrow, wide);
    return print_sum(sum);
}
