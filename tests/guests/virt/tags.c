/*
 * tags: are Arm's memory tags right after a rollback, where Linux has copied
 * them from one page to another?
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#include <assert.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>
#include "qemucp.h"

#define SIZE (16 << 20)
#define PAGE 4096
#define TAG_SHIFT 56

static void set_tags(char *buffer, uint64_t tag)
{
    for (char *page = buffer; page < buffer + SIZE; page += PAGE) {
        __asm__ volatile(".arch armv8.5-a+memtag\n stg %0, [%0]"
                         :: "r"(page + (tag << TAG_SHIFT)) : "memory");
    }
}

static int count_tags(char *buffer, uint64_t tag)
{
    int count = 0;

    for (char *page = buffer; page < buffer + SIZE; page += PAGE) {
        char *tagged = page;

        __asm__ volatile("ldg %0, [%0]" : "+r"(tagged) :: "memory");
        count += (uint64_t)tagged >> TAG_SHIFT == tag;
    }
    return count;
}

int main(void)
{
    char *buffer = mmap(NULL, SIZE, PROT_READ | PROT_WRITE | PROT_MTE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    set_tags(buffer, 5);
    assert(qemucp_checkpoint(NULL) == 0);
    if (fork()) {
        return wait(NULL) < 0;
    }
    for (char *page = buffer; page < buffer + SIZE; page += PAGE) {
        *page = 1;
    }
    if (qemucp_checkpoint(NULL) == 0) {
        set_tags(buffer, 9);
        qemucp_rollback(NULL);
    }
    printf("%d wrong\n", SIZE / PAGE - count_tags(buffer, 5));
    return 0;
}
