/*
 * Run seeded random instructions, and tell what they have done
 *
 *   random-insns isa                     print this CPU's feature words
 *   random-insns run ISA SEED COUNT      write a Report for each instruction
 *   random-insns show ISA SEED N TRIAL   print one trial in full
 *
 * The output depends on nothing but the arguments and the CPU.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#define _GNU_SOURCE
#include "qemu/osdep.h"
#include <asm/prctl.h>
#include <cpuid.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include "insns.h"

#define TRIALS 24
#define INT3 0xcc
#define SIMD_EXCEPTION 19
#define ISA_FORMAT "%x,%x,%x,%x,%x"

/* tests/rig/insns.py knows these layouts. */
typedef struct Outcome {
    uint32_t regs, vectors, memory;     /* digests */
    uint16_t flags;                     /* those that are defined */
    uint16_t mxcsr;
    uint16_t signal;                    /* if set, the rest is 0 */
    uint16_t misjudged;                 /* the decoder is wrong about flags */
} Outcome;

typedef struct Report {
    uint8_t length, bytes[2 * CP_INSN_MAX + 1];
    Outcome outcomes[TRIALS];
} Report;

State machine;
bool has_avx;
uint8_t *const code_page = (uint8_t *)CODE;

static uint64_t *const data_page = (uint64_t *)WRITABLE;
static uint64_t background[PAGE / 8];
static uint32_t features;
static uint64_t seed;
static int caught;
static uint64_t caught_at;
static bool caught_simd;

static void print_isa(void)
{
    unsigned a, b, c, d, xcr0 = 0;
    CpIsa isa = { 0 };

    __get_cpuid(1, &a, &b, &isa.leaf1_ecx, &isa.leaf1_edx);
    __get_cpuid_count(7, 0, &a, &isa.leaf7_ebx, &isa.leaf7_ecx, &d);
    __get_cpuid(0x80000001, &a, &b, &isa.ext1_ecx, &d);
    if (isa.leaf1_ecx & bit_OSXSAVE) {
        asm("xgetbv" : "=a"(xcr0), "=d"(c) : "c"(0));
    }
    if (!(xcr0 & 4)) {
        isa.leaf1_ecx &= ~bit_AVX;
    }
    printf(ISA_FORMAT "\n", isa.leaf1_edx, isa.leaf1_ecx, isa.leaf7_ebx,
           isa.leaf7_ecx, isa.ext1_ecx);
}

static void on_signal(int number, siginfo_t *info, void *context)
{
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    greg_t *rip = &registers[REG_RIP];

    if (caught) {
        abort();
    }
    caught = number;
    caught_at = *rip;
    caught_simd = registers[REG_TRAPNO] == SIMD_EXCEPTION;
    *rip = (greg_t)leave;
}

static void map(uint64_t address, int size, int protection)
{
    if (mmap((void *)address, size, protection,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED) {
        err(1, "mmap");
    }
}

static void set_up(const char *words)
{
    static const int signals[] = { SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP };
    static char stack[1 << 16];
    struct sigaction action = {
        .sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_ONSTACK,
    };
    CpIsa isa = { 0 };

    if (sscanf(words, ISA_FORMAT, &isa.leaf1_edx, &isa.leaf1_ecx,
               &isa.leaf7_ebx, &isa.leaf7_ecx, &isa.ext1_ecx) != 5) {
        errx(2, "'%s' is not five feature words", words);
    }
    features = cp_insn_features(&isa);
    has_avx = isa.leaf1_ecx & bit_AVX;

    seed_random(seed);
    fill_pools();
    map(CODE, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC);
    map(WRITABLE, 2 * PAGE, PROT_READ | PROT_WRITE);
    memset(code_page, INT3, PAGE);
    memcpy((void *)READABLE, choose_values(choose_pool()), PAGE);
    memcpy(background, choose_values(choose_pool()), PAGE);
    memcpy(data_page, background, PAGE);
    if (mprotect((void *)READABLE, PAGE, PROT_READ) ||
        syscall(SYS_arch_prctl, ARCH_SET_GS, GS_BASE) ||
        sigaltstack(&(stack_t) { stack, 0, sizeof(stack) }, NULL)) {
        err(1, "cannot set up");
    }
    for (int i = 0; i < ARRAY_SIZE(signals); i++) {
        sigaction(signals[i], &action, NULL);
    }
}

/* Make instruction number @n, and put it in the code page. */
static void install(unsigned n, Instruction *insn)
{
    static const uint8_t jump_through_next_word[] = { 0xff, 0x25, 0, 0, 0, 0 };
    void (*way_out)(void) = leave;
    uint8_t code[48], *p;

    seed_random(seed << 32 | n);
    make_instruction(features, insn);
    memset(code, INT3, sizeof(code));
    p = mempcpy(code, insn->bytes, insn->decoded.length);
    p = mempcpy(p, jump_through_next_word, sizeof(jump_through_next_word));
    memcpy(p, &way_out, sizeof(way_out));
    memcpy(code_page, code, sizeof(code));
}

static uint64_t mix(uint64_t digest, uint64_t word)
{
    digest = (digest ^ word) * 0x9e3779b97f4a7c15;
    return digest ^ digest >> 32;
}

static uint32_t digest_words(uint64_t digest, const uint64_t *words, int count)
{
    for (int i = 0; i < count; i++) {
        digest = mix(digest, words[i]);
    }
    return digest;
}

/* Digest what differs from the background, and put that back. */
static uint32_t collect_memory(bool show)
{
    uint64_t digest = 0;

    for (int i = 0; i < PAGE / 8; i++) {
        if (data_page[i] != background[i]) {
            if (show) {
                printf("[%lx] %016lx\n", WRITABLE + 8 * i, data_page[i]);
            }
            digest = mix(mix(digest, i), data_page[i]);
            data_page[i] = background[i];
        }
    }
    return digest;
}

static Outcome run(const Instruction *insn, const Input *input, bool show)
{
    Outcome outcome;

    if (input->address >= WRITABLE && input->address < READABLE) {
        memcpy((void *)input->address, input->memory,
               MIN(sizeof(input->memory), READABLE - input->address));
    }
    machine = input->state;
    caught = caught_at = caught_simd = 0;
    enter();
    outcome = (Outcome) {
        .regs = digest_words(caught_at, machine.regs, 16),
        .vectors = digest_words(0, (uint64_t *)machine.vectors, 16 * 4),
        .memory = collect_memory(show),
        .flags = machine.flags & (CP_FLAGS | FLAG_DF) &
                 ~insn->decoded.undefined,
        .mxcsr = machine.mxcsr,
    };
    /* TCG must raise it too, and leave the same state. */
    if (caught_simd) {
        /* Whether a result that is never made was inexact is up to the CPU. */
        if (machine.mxcsr & ~machine.mxcsr >> 7 & MXCSR_OUT_OF_RANGE) {
            outcome.mxcsr &= ~MXCSR_INEXACT;
        }
        return outcome;
    }
    /* A signal elsewhere only shows where a branch has gone. */
    if (caught && (caught_at == CODE || caught_at == CODE + insn->sequel)) {
        return (Outcome) { .signal = caught };
    }
    return outcome;
}

/* The scanner relies on which flags the decoder says are read and written. */
static bool is_misjudged(const Instruction *insn, Input input, Outcome first)
{
    Outcome second;

    input.state.flags ^= CP_FLAGS & ~insn->decoded.reads;
    second = run(insn, &input, false);
    first.flags &= insn->decoded.writes;
    second.flags &= insn->decoded.writes;
    return memcmp(&first, &second, sizeof(first));
}

static void report(unsigned n)
{
    Report report = { 0 };
    Instruction insn;
    Input input;

    install(n, &insn);
    report.length = insn.decoded.length;
    memcpy(report.bytes, insn.bytes, report.length);
    for (int i = 0; i < TRIALS; i++) {
        Outcome *outcome = &report.outcomes[i];

        make_input(&insn, &input);
        *outcome = run(&insn, &input, false);
        outcome->misjudged = i < 3 && !caught_simd &&
                             is_misjudged(&insn, input, *outcome);
    }
    fwrite(&report, sizeof(report), 1, stdout);
}

static void print_state(const char *when, const State *state)
{
    for (int i = 0; i < 16; i++) {
        const uint64_t *v = state->vectors[i];

        printf("%s r%d %016lx\n", when, i, state->regs[i]);
        printf("%s v%d %016lx %016lx %016lx %016lx\n", when, i,
               v[3], v[2], v[1], v[0]);
    }
    printf("%s flags %03lx\n", when, state->flags & (CP_FLAGS | FLAG_DF));
    printf("%s mxcsr %04lx\n", when, state->mxcsr);
}

static void show(unsigned n, int trial)
{
    Instruction insn;
    Input input;

    install(n, &insn);
    do {
        make_input(&insn, &input);
    } while (trial--);
    print_state("before", &input.state);
    printf("before [%lx] %016lx %016lx %016lx %016lx\n", input.address,
           input.memory[3], input.memory[2], input.memory[1], input.memory[0]);
    run(&insn, &input, true);
    print_state("after", &machine);
    printf("signal %d at %lx\n", caught, caught_at);
}

int main(int argc, char **argv)
{
    static char buffer[1 << 16];

    setvbuf(stdout, buffer, _IOFBF, sizeof(buffer));
    if (argc == 2 && !strcmp(argv[1], "isa")) {
        print_isa();
    } else if (argc == 5 && !strcmp(argv[1], "run")) {
        seed = atoi(argv[3]);
        set_up(argv[2]);
        for (int n = 0, count = atoi(argv[4]); n < count; n++) {
            report(n);
        }
    } else if (argc == 6 && !strcmp(argv[1], "show")) {
        seed = atoi(argv[3]);
        set_up(argv[2]);
        show(atoi(argv[4]), atoi(argv[5]));
    } else {
        errx(2, "usage: isa | run ISA SEED COUNT | show ISA SEED N TRIAL");
    }
    return fflush(stdout) || ferror(stdout);
}
