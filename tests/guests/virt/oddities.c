/*
 * oddities: use what a checkpoint, a replay or a plugin could easily get wrong
 *
 * It prints the most instructions that the CPU's counter has shown for one
 * round, which a count that jumps at a checkpoint would make absurd.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#include <assert.h>
#include <linux/perf_event.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define ROUNDS 100
#define SIZE (1 << 20)

static uint64_t sum;

/*
 * Random numbers; a load that may stop short, and tells how far it got; and
 * writes of many bytes in one instruction.
 */
#ifdef __aarch64__
static void use_instructions(char *buffer)
{
    register char *to __asm__("x0") = buffer;
    register uint64_t size __asm__("x1") = SIZE;
    register uint64_t value __asm__("x2") = sum;
    uint64_t random, loaded;

    /* setp, setm and sete, which older assemblers do not know */
    __asm__ volatile(".inst 0x19c20420, 0x19c24420, 0x19c28420"
                     : "+r"(to), "+r"(size) : "r"(value) : "cc", "memory");
    __asm__ volatile(".arch armv8.5-a+sve+rng\n"
                     "mrs %0, rndr; dc zva, %2\n"
                     "ptrue p0.b; setffr; ldff1b z0.b, p0/z, [%2]\n"
                     "rdffr p1.b; cntp %1, p0, p1.b"
                     : "=&r"(random), "=r"(loaded) : "r"(buffer)
                     : "v0", "cc", "memory");
    sum += random + loaded;
}

static sigjmp_buf trapped;

static void go_on(int number)
{
    siglongjmp(trapped, 1);
}

/* A register that is not ours to read, and a branch to what is no target */
static void trap_within_blocks(void)
{
    static const uint32_t nops_and_ret[] = {
        0xd503201f, 0xd503201f, 0xd65f03c0
    };
    char *code = mmap(NULL, 4096, PROT_WRITE | PROT_EXEC | PROT_BTI,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    sigaction(SIGILL, &(struct sigaction) { .sa_handler = go_on }, NULL);
    if (!sigsetjmp(trapped, 1)) {
        __asm__ volatile("mrs xzr, pmcr_el0; nop; nop");
        assert(!"it was read");
    }
    memcpy(code, nops_and_ret, sizeof(nops_and_ret));
    __builtin___clear_cache(code, code + sizeof(nops_and_ret));
    if (!sigsetjmp(trapped, 1)) {
        ((void (*)(void))code)();
        assert(!"it was run");
    }
}
#else
static void trap_within_blocks(void)
{
}

static void use_instructions(char *buffer)
{
    uint64_t loaded;

    memset(buffer, sum, SIZE);
    __asm__ volatile(".option push; .option arch, +v, +zicboz\n"
                     "cbo.zero (%1)\n"
                     "vsetvli t0, zero, e8, m1, ta, ma; vle8ff.v v1, (%1)\n"
                     "csrr %0, vl; .option pop"
                     : "=r"(loaded) : "r"(buffer) : "t0", "memory");
    sum += loaded;
}
#endif

int main(void)
{
    struct perf_event_attr event = {
        .size = sizeof(event),
        .type = PERF_TYPE_HARDWARE,
        .config = PERF_COUNT_HW_INSTRUCTIONS,
    };
    int counter = syscall(SYS_perf_event_open, &event, 0, -1, -1, 0);
    char *buffer = mmap(NULL, SIZE, PROT_READ | PROT_WRITE,
                        MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    uint64_t before = 0, now, most = 0;

    trap_within_blocks();
    for (int round = 0; round < ROUNDS; round++) {
        use_instructions(buffer);
        /* Linux flushes this range of pages from the TLB. */
        assert(!madvise(buffer, (1 + round % 80) * 4096, MADV_DONTNEED));
        assert(read(counter, &now, sizeof(now)) == sizeof(now));
        most = now - before > most ? now - before : most;
        before = now;
    }
    printf("%lu\n", most);
    return 0;
}
