/*
 * A memory benchmark after McCalpin's STREAM: copy, scale, add and triad over
 * three large arrays that start out uniform, for ever
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#define N (8 << 20)
#define EACH(statement) for (long i = 0; i < N; i++) { statement; }

/* Not static, so that the compiler must keep the stores. */
double a[N], b[N], c[N];

int main(void)
{
    /* Close to the square root of 2, less 1, which keeps the values finite. */
    const double scalar = 0.41421;

    EACH(a[i] = 1);
    for (;;) {
        EACH(c[i] = a[i]);
        EACH(b[i] = scalar * c[i]);
        EACH(c[i] = a[i] + b[i]);
        EACH(a[i] = b[i] + scalar * c[i]);
    }
}
