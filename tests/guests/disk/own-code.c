/*
 * own-code MODE SIZE: code that a scan cannot tell from data
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#include "workload.h"

#define TURNS_BETWEEN 100000

#define OWN_PAGE __attribute__((naked, noipa, aligned(PAGE)))

static OWN_PAGE uint64_t mixed_page(uint64_t value)
{
    asm("lea 1(%rdi, %rdi, 2), %rax; ret; cpuid; ret;"
        ".quad 0x909090a20f909090, 0x4091919191e8d991; .balign 4096, 0x90");
}

/* From its third byte on, it returns 1. */
static OWN_PAGE void movabs(void)
{
    asm(".byte 0x48, 0xb8; fld1; ret; .balign 4096, 0x90");
}

static uint64_t compute(uint64_t sum)
{
    for (int i = 0; i < TURNS_BETWEEN; i++) {
        sum = mix(sum, i);
    }
    return sum;
}

/* As a program does that checks itself, or has tables amid its code. */
static uint64_t read_code(uint64_t thousands)
{
    uint64_t sum = 0;

    for (uint64_t i = 0; i < thousands * 1000; i += TURNS_BETWEEN) {
        sum = compute(mixed_page(compute(sum)));
        for (int at = 0; at < PAGE; at++) {
            sum = mix(sum, ONCE(((uint8_t *)mixed_page)[at]));
        }
    }
    return sum;
}

static uint64_t run_hidden(uint64_t thousands)
{
    long double (*one)(void) = (void *)((char *)movabs + 2);
    uint64_t sum = 0;

    for (uint64_t i = 0; i < thousands * 1000; i += TURNS_BETWEEN) {
        sum = compute(sum);
        sum += (int)ONCE(one)();
    }
    return sum;
}

/*
 * A loop on a page with CPUID.  It reads that page, takes its own address,
 * counts in memory, and now and then branches to the next page and back.
 */
static OWN_PAGE uint64_t looping_page(uint64_t turns)
{
    asm(".lcomm count, 8; 0: xor %eax, %eax;"
        "1: lea 0b(%rip), %rdx; add %rdx, %rax; ror %rax;"
        "add 1b(%rip), %rax; add 4f(%rip), %rax;"
        "incq count(%rip); test $0x3ffff, %edi; jz 3f;"
        "2: dec %rdi; jnz 1b; add count(%rip), %rax;"
        "4: ret; cpuid; ret; .balign 4096, 0x90;"
        "3: not %rax; jmp 2b");
}

static uint64_t run_loop(uint64_t thousands)
{
    return looping_page(thousands * 1000);
}

int main(int argc, char **argv)
{
    static const Mode modes[] = {
        { "read", read_code }, { "hidden", run_hidden }, { "loop", run_loop },
        { }
    };

    return run_mode(modes, argc, argv);
}
