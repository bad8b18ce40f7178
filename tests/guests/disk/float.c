/*
 * float MODE THOUSANDS: vector arithmetic on that many sets of operands, with
 * NaNs, infinities and denormals among them, in each mode of rounding
 *
 * The checksum has every bit of each result.  The modes "*-corners" add two
 * things in which emulators tend to differ from hardware: two NaNs meet in one
 * instruction, and denormal operands are at times taken for zero.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#include "workload.h"
#include <immintrin.h>

#define MXCSR_DEFAULT 0x1f80
#define MXCSR_ROUNDING_SHIFT 13
#define MXCSR_FLUSH_TO_ZERO 0x8000
#define MXCSR_DENORMALS_ARE_ZERO 0x40

typedef union Vector {
    uint64_t doubles[4];
    uint32_t floats[8];
    __m128 xmm;
    __m256 ymm;
} Vector;

typedef uint64_t Operations(uint64_t sum, const Vector in[3], bool doubles);

static uint64_t state = 1;

/* The bits of a number in a format with fields of those widths. */
static uint64_t operand(int exponent_bits, int fraction_bits, bool may_be_nan)
{
    uint64_t top = (1 << exponent_bits) - 1;
    uint64_t fraction = random_next(&state) >> (64 - fraction_bits);
    uint64_t choice = random_next(&state), exponent;

    switch (choice % 8) {
    case 0:     /* a quiet or a signalling NaN, or else infinity */
        exponent = top;
        fraction = may_be_nan ? fraction | 1 : 0;
        break;
    case 1:     /* infinity or zero */
        exponent = choice & 8 ? top : 0;
        fraction = 0;
        break;
    case 2:     /* a denormal */
        exponent = 0;
        break;
    case 3:     /* likely to overflow or underflow */
        exponent = choice & 8 ? top - 1 : 1;
        break;
    default:
        exponent = top / 2 - 8 + (choice >> 8) % 16;
    }
    return ((choice >> 63) << exponent_bits | exponent) << fraction_bits |
           fraction;
}

static void fill(Vector *vector, bool doubles, bool may_be_nan)
{
    for (int i = 0; i < (doubles ? 4 : 8); i++) {
        if (doubles) {
            vector->doubles[i] = operand(11, 52, may_be_nan);
        } else {
            vector->floats[i] = operand(8, 23, may_be_nan);
        }
    }
}

/* In assembly, since a compiler may swap operands or fuse operations. */
#define APPLY(text, reg)                                                \
    do {                                                                \
        Vector result = in[0];                                          \
                                                                        \
        asm(text : "+x"(result.reg) : "x"(in[1].reg), "x"(in[2].reg));  \
        for (int i = 0; i < sizeof(result.reg) / 8; i++) {              \
            sum = mix(sum, result.doubles[i]);                          \
        }                                                               \
    } while (0)

#define EITHER(name, operands, reg)                                     \
    do {                                                                \
        if (doubles) {                                                  \
            APPLY(name "d " operands, reg);                             \
        } else {                                                        \
            APPLY(name "s " operands, reg);                             \
        }                                                               \
    } while (0)

static uint64_t sse_operations(uint64_t sum, const Vector in[3], bool doubles)
{
    EITHER("addp", "%1, %0", xmm);
    EITHER("subs", "%1, %0", xmm);
    EITHER("mulp", "%1, %0", xmm);
    EITHER("divp", "%1, %0", xmm);
    EITHER("sqrtp", "%1, %0", xmm);
    EITHER("minp", "%1, %0", xmm);
    EITHER("maxs", "%1, %0", xmm);
    EITHER("cmpltp", "%1, %0", xmm);
    EITHER("cmpunordp", "%1, %0", xmm);
    if (doubles) {
        APPLY("cvtpd2ps %1, %0", xmm);
        APPLY("cvttpd2dq %1, %0", xmm);
    } else {
        APPLY("cvtps2pd %1, %0", xmm);
        APPLY("cvtps2dq %1, %0", xmm);
    }
    return sum;
}

__attribute__((target("avx,fma")))
static uint64_t avx_operations(uint64_t sum, const Vector in[3], bool doubles)
{
    EITHER("vaddp", "%2, %1, %0", ymm);
    EITHER("vaddsubp", "%2, %1, %0", ymm);
    EITHER("vmulp", "%2, %1, %0", ymm);
    EITHER("vdivp", "%2, %1, %0", ymm);
    EITHER("vsqrtp", "%1, %0", ymm);
    EITHER("vmaxp", "%2, %1, %0", ymm);
    EITHER("vroundp", "$4, %1, %0", ymm);
    EITHER("vcmpnge_uqp", "%2, %1, %0", ymm);
    EITHER("vfmadd231p", "%2, %1, %0", ymm);
    EITHER("vfmsub132p", "%2, %1, %0", ymm);
    EITHER("vfnmadd213p", "%2, %1, %0", ymm);
    return sum;
}

static uint64_t run(Operations *operations, uint64_t thousands, bool corners)
{
    uint64_t sum = 0;

    for (uint64_t round = 0; round < thousands; round++) {
        _mm_setcsr(MXCSR_DEFAULT | round % 4 << MXCSR_ROUNDING_SHIFT |
                   (round % 5 == 3 ? MXCSR_FLUSH_TO_ZERO : 0) |
                   (corners && round % 7 == 5 ? MXCSR_DENORMALS_ARE_ZERO : 0));
        for (int i = 0; i < 1000; i++) {
            Vector in[3];

            for (int n = 0; n < 3; n++) {
                fill(&in[n], i % 2, corners || n == i % 3);
            }
            sum = operations(sum, in, i % 2);
        }
    }
    _mm_setcsr(MXCSR_DEFAULT);
    return sum;
}

static uint64_t sse(uint64_t thousands)
{
    return run(sse_operations, thousands, false);
}

static uint64_t sse_corners(uint64_t thousands)
{
    return run(sse_operations, thousands, true);
}

static uint64_t avx(uint64_t thousands)
{
    return run(avx_operations, thousands, false);
}

static uint64_t avx_corners(uint64_t thousands)
{
    return run(avx_operations, thousands, true);
}

int main(int argc, char **argv)
{
    static const Mode modes[] = {
        { "sse", sse }, { "sse-corners", sse_corners },
        { "avx", avx }, { "avx-corners", avx_corners }, { }
    };

    return run_mode(modes, argc, argv);
}
