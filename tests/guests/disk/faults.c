/*
 * faults MODE COUNT: take that many signals in the middle of a computation
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#include "workload.h"
#include <fenv.h>
#include <float.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/time.h>
#include <ucontext.h>

#define GUARDED_PAGES 16

static uint64_t handled, handler_sum;
static uint64_t *guarded;
static double handler_float = 1;

/* Long enough that a recording leaves the emulator between two signals. */
static uint64_t compute(uint64_t sum)
{
    for (int i = 0; i < 20000; i++) {
        sum = mix(sum, i);
    }
    return sum;
}

static void handle(int number, void (*handler)(int, siginfo_t *, void *))
{
    struct sigaction action = {
        .sa_sigaction = handler, .sa_flags = SA_SIGINFO
    };

    CHECK(!sigaction(number, &action, NULL));
}

/* It uses the kinds of register that the interrupted loop has in use. */
static void on_timer(int number, siginfo_t *info, void *context)
{
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;

    handler_sum = mix(handler_sum, registers[REG_RIP] ^ registers[REG_RAX]);
    handler_float = handler_float / 3 + 1;
    handled++;
}

static uint64_t mixed_loop(uint64_t sum)
{
    double x = 0;

    for (int i = 0; i < 100000; i++) {
        sum = mix(sum, i);
        x = x / 2 + (uint32_t)sum;
    }
    return mix(sum, x);
}

/* However often it is interrupted, the loop has to give the same result. */
static uint64_t timer(uint64_t count)
{
    struct itimerval every = { { .tv_usec = 1000 }, { .tv_usec = 1000 } };
    uint64_t sum = mixed_loop(count);

    handle(SIGALRM, on_timer);
    CHECK(!setitimer(ITIMER_REAL, &every, NULL));
    while (ONCE(handled) < count) {
        CHECK(mixed_loop(ONCE(count)) == sum);
    }
    return sum;
}

static void on_segv(int number, siginfo_t *info, void *context)
{
    uintptr_t offset = (uintptr_t)info->si_addr - (uintptr_t)guarded;

    CHECK(offset < GUARDED_PAGES * PAGE && info->si_code == SEGV_ACCERR);
    CHECK(!mprotect((char *)guarded + (offset & -PAGE), PAGE,
                    PROT_READ | PROT_WRITE));
    handler_sum = mix(handler_sum, offset);
    handled++;
}

/* As a garbage collector's barriers do, for reads and for writes in turn. */
static uint64_t segv(uint64_t count)
{
    uint64_t sum = 0;

    guarded = fresh_pages(GUARDED_PAGES * PAGE);
    handle(SIGSEGV, on_segv);
    for (uint64_t i = 0; i < count; i++) {
        uint64_t *word;

        CHECK(!mprotect(guarded, GUARDED_PAGES * PAGE,
                        i % 2 ? PROT_READ : PROT_NONE));
        sum = compute(sum);
        word = &guarded[sum % (GUARDED_PAGES * PAGE / sizeof(*word))];
        sum += ONCE(*word);
        ONCE(*word) = sum;
        CHECK(ONCE(handled) == i + 1);
    }
    return mix(sum, ONCE(handler_sum));
}

/* The instructions that fault here have two bytes, and may have a prefix. */
static void skip(int number, siginfo_t *info, void *context)
{
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;

    CHECK((greg_t)info->si_addr == registers[REG_RIP]);
    registers[REG_RIP] += *(uint8_t *)info->si_addr == 0x66 ? 3 : 2;
    registers[REG_RAX] = mix(registers[REG_RAX], number << 8 | info->si_code);
    handled++;
}

static uint64_t fpe(uint64_t count)
{
    uint64_t sum = 0;

    handle(SIGFPE, skip);
    for (uint64_t i = 0; i < count; i++) {
        sum = compute(sum);
        asm("xor %%edx, %%edx; div %%ecx"
            : "+a"(sum) : "c"(0) : "rdx", "cc", "memory");
    }
    /* These overflow even the wider division that an emulator uses. */
    asm("xor %%eax, %%eax; idiv %%cx"
        : : "d"(INT16_MIN), "c"(-1) : "rax", "cc", "memory");
    asm("xor %%eax, %%eax; idiv %%ecx"
        : : "d"(INT32_MIN), "c"(-1) : "rax", "cc", "memory");
    CHECK(ONCE(handled) == count + 2);
    return sum;
}

static uint64_t ill(uint64_t count)
{
    uint64_t sum = 0;

    handle(SIGILL, skip);
    for (uint64_t i = 0; i < count; i++) {
        sum = compute(sum);
        asm("ud2" : "+a"(sum) : : "memory");
    }
    CHECK(ONCE(handled) == count);
    return sum;
}

static sigjmp_buf recovery;

static void give_up(int number, siginfo_t *info, void *context)
{
    siglongjmp(recovery, info->si_code);
}

/* Division by zero, invalid, overflow, an exact underflow, and none */
static void divide_in_sse(int kind)
{
    static double a[] = { 1, 0, DBL_MAX, DBL_MIN, 1 };
    static double b[] = { 0, 0, 0.5, 4, 3 };
    static double quotient;

    ONCE(quotient) = ONCE(a[kind]) / ONCE(b[kind]);
}

static void divide_in_x87(int kind)
{
    static long double a[] = { 1, 0, LDBL_MAX, LDBL_MIN, 1 };
    static long double b[] = { 0, 0, 0.5, 4, 3 };
    static long double quotient;

    ONCE(quotient) = ONCE(a[kind]) / ONCE(b[kind]);
}

static int signal_of(void (*divide)(int), int kind)
{
    int code = sigsetjmp(recovery, true);

    if (!code) {
        fenv_t held;

        /* Nothing may come of an exception while they are held. */
        feenableexcept(FE_ALL_EXCEPT & ~FE_INEXACT);
        feholdexcept(&held);
        divide(kind);
        fesetenv(&held);
        CHECK(fegetexcept() & FE_DIVBYZERO);
        ONCE(handler_sum) = compute(handler_sum);
        ONCE(handled)++;
        divide(kind);
    }
    return code;
}

/* As a numerical program does to stop at its first mistake. */
static uint64_t unmasked(uint64_t count, void (*divide)(int))
{
    static const int codes[] = {
        FPE_FLTDIV, FPE_FLTINV, FPE_FLTOVF, FPE_FLTUND, 0
    };

    handle(SIGFPE, give_up);
    for (uint64_t i = 0; i < count; i++) {
        int kind = i % ARRAY_SIZE(codes);

        CHECK(signal_of(divide, kind) == codes[kind]);
        CHECK(ONCE(handled) == i + 1);
    }
    return handler_sum;
}

static uint64_t sse(uint64_t count)
{
    static uint64_t words[4] __attribute__((aligned(16)));

    handle(SIGSEGV, give_up);
    if (!sigsetjmp(recovery, true)) {
        asm("psllw %0, %%xmm0" : : "m"(words[1]) : "xmm0");
        errx(1, "an operand that is not aligned has raised no signal");
    }
    return unmasked(count, divide_in_sse);
}

static uint64_t x87(uint64_t count)
{
    return unmasked(count, divide_in_x87);
}

int main(int argc, char **argv)
{
    static const Mode modes[] = {
        { "timer", timer }, { "segv", segv }, { "fpe", fpe }, { "ill", ill },
        { "sse", sse }, { "x87", x87 }, { }
    };

    return run_mode(modes, argc, argv);
}
