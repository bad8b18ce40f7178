/*
 * Seeded random numbers, and values that are likely to show a mistake
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "insns.h"

#define POOL_WORDS 8192
#define ONE_OF(...) ({                                  \
    const int64_t choices[] = { __VA_ARGS__ };          \
    choices[below(ARRAY_SIZE(choices))]; \
})

enum { SINGLES, DOUBLES, HALVES, BYTES, WORDS, LONGS, QUADS, TEXT, POOLS };

static uint64_t counter;
static uint64_t pools[POOLS][POOL_WORDS + PAGE / 8];

void seed_random(uint64_t seed)
{
    counter = seed;
    counter = random_bits();
}

/* SplitMix64 */
uint64_t random_bits(void)
{
    uint64_t x = counter += 0x9e3779b97f4a7c15;

    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

unsigned below(unsigned limit)
{
    return (random_bits() >> 32) * limit >> 32;
}

static uint64_t nasty_bits(int width)
{
    uint64_t mask = -1ULL >> (64 - width), top = mask / 2 + 1;
    uint64_t any = random_bits(), bit = 1ULL << below(width);
    uint64_t small = below(70);

    return mask & ONE_OF(0, 1, -1, top, top - 1, top + 1, small, small, -small,
                         bit, bit - 1, -bit, any & -bit, any & (bit - 1),
                         any, any);
}

uint64_t nasty_integer(void)
{
    int width = ONE_OF(8, 16, 32, 64, 64);
    uint64_t low = nasty_bits(width);

    return width == 64 || below(2) ? low : low | random_bits() << width;
}

/* Around the limits of its own format, and of those that it converts to. */
static uint64_t nasty_float(int exponent_bits, int fraction_bits)
{
    int top = (1 << exponent_bits) - 1, bias = top / 2;
    int any = below(top), near = below(5) - 2, some = below(fraction_bits + 3);
    int limit = ONE_OF(-149, -126, -24, -14, 15, 31, 63, 127);
    uint64_t exponent = top & ONE_OF(0, 0, 0, 1, 1, some, top, top, top - 1,
                                     bias, bias - 1, bias + near, bias + some,
                                     bias - some, bias / 2 + near,
                                     bias + limit, bias + limit + near, any);
    uint64_t fraction = below(4) ? nasty_bits(fraction_bits) : 0;

    exponent |= below(2) << exponent_bits;
    return exponent << fraction_bits | fraction;
}

static uint64_t pool_word(int pool)
{
    static const int widths[POOLS] = { 32, 64, 16, 8, 16, 32, 64, 8 };
    uint64_t word = 0, value;

    for (int bit = 0; bit < 64; bit += widths[pool]) {
        switch (pool) {
        case SINGLES:
            value = nasty_float(8, 23);
            break;
        case DOUBLES:
            value = nasty_float(11, 52);
            break;
        case HALVES:
            value = nasty_float(5, 10);
            break;
        case TEXT:
            value = below(24) ? 'a' + below(2) : 0;
            break;
        default:
            value = nasty_bits(widths[pool]);
        }
        word |= value << bit;
    }
    return word;
}

void fill_pools(void)
{
    for (int pool = 0; pool < POOLS; pool++) {
        for (int i = 0; i < POOL_WORDS + PAGE / 8; i++) {
            pools[pool][i] = pool_word(pool);
        }
    }
}

const uint64_t *choose_pool(void)
{
    return pools[below(2) ? below(DOUBLES + 1) : below(POOLS)];
}

const uint64_t *choose_values(const uint64_t *pool)
{
    return pool + below(POOL_WORDS);
}
