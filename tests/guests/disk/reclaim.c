/*
 * reclaim MIB: keep that much memory in use, a quarter anonymous and the rest
 * a mapped file in the current folder
 *
 * If the machine has less, its kernel evicts the file's pages by their accessed
 * and dirty bits.  A dirty bit that goes missing loses a write.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#include "workload.h"
#include <fcntl.h>

#define PASSES 2
#define WORDS (PAGE / sizeof(uint64_t))

/* It reads first, so that the page is mapped clean before it is written. */
static uint64_t visit(uint64_t *pages, uint64_t number, int pass)
{
    uint64_t *word = &pages[number * WORDS + number % WORDS];
    uint64_t value = number;

    CHECK(ONCE(*word) == (pass ? mix(number, pass - 1) : 0));
    for (int i = 0; i < 500; i++) {
        value = mix(value, i);
    }
    if (pass < PASSES) {
        ONCE(*word) = mix(number, pass);
    }
    return value;
}

int main(int argc, char **argv)
{
    uint64_t quarter = size_argument(argc, argv) * MIB / PAGE / 4, sum = 0;
    uint64_t *anonymous = fresh_pages(quarter * PAGE), *file;
    int fd = open("pages", O_RDWR | O_CREAT | O_TRUNC, 0600);

    CHECK(fd >= 0 && !ftruncate(fd, 3 * quarter * PAGE));
    file = map(3 * quarter * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd);
    for (int pass = 0; pass <= PASSES; pass++) {
        for (uint64_t number = 0; number < 3 * quarter; number++) {
            sum = mix(sum, visit(file, number, pass));
            if (number % 3 == 0) {
                sum = mix(sum, visit(anonymous, number / 3, pass));
            }
        }
    }
    CHECK(!unlink("pages"));
    return print_sum(sum);
}
