/*
 * text BYTES: print lines of made-up words, some far more common than others,
 * which compress about as well as prose
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#include "workload.h"

#define WORD_BITS 15

int main(int argc, char **argv)
{
    static const char letters[] = "eeeetttaaooiinnsshrrdlcumwfgypbv";
    static char words[1 << WORD_BITS][12];
    uint64_t left = size_argument(argc, argv), state = 1;

    for (size_t i = 0; i < ARRAY_SIZE(words); i++) {
        for (int at = 1 + random_next(&state) % 9; at >= 0; at--) {
            words[i][at] = letters[random_next(&state) % strlen(letters)];
        }
    }
    while (left) {
        uint64_t choices = 2 << random_next(&state) % WORD_BITS;
        const char *word = words[random_next(&state) % choices];

        for (; *word && left > 1; left--) {
            putchar_unlocked(*word++);
        }
        putchar_unlocked(--left && random_next(&state) % 10 ? ' ' : '\n');
    }
    CHECK(!fflush(stdout));
    return 0;
}
