/*
 * An init with a bug that shows long after it has struck, as a kernel panic
 *
 * It works until a line comes on the console.  "name TEXT" gives it a name, and
 * any other line asks for a report.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define WORDS (1 << 20)

static uint64_t table[WORDS];
static uint64_t sum;

static void print_sum(void)
{
    printf("sum %lu\n", sum);
}

struct {
    char name[16];
    void (*report)(void);
} service = { "init", print_sum };

static void __attribute__((noinline)) set_name(char *name, const char *text)
{
    while (*text != '\n') {
        *name++ = *text++;
    }
}

static void __attribute__((noinline)) work(void)
{
    for (int i = 0; i < 100000; i++) {
        sum = sum * 6364136223846793005 + table[(sum >> 40) % WORDS] + 1;
        if (i % 1000 == 0) {
            table[(sum >> 40) % WORDS] = sum;
        }
    }
}

int main(void)
{
    struct pollfd input = { .events = POLLIN };
    char line[256];

    setbuf(stdin, NULL);
    puts("<ready>");
    for (;;) {
        work();
        if (poll(&input, 1, 0) < 1 || !fgets(line, sizeof(line), stdin)) {
            continue;
        }
        if (!strncmp(line, "name ", 5)) {
            set_name(service.name, line + 5);
            puts("<named>");
        } else {
            service.report();
        }
    }
}
