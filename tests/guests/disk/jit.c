/*
 * jit MODE COUNT: generate that many functions, one over the other, run each,
 * and compare it with an interpreter
 *
 * No system call comes between writing a function and running it.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#include "workload.h"

#define STEPS 12
#define TURNS 2000

/* Each is the opcode of "OP r/m64, %rax". */
enum { ADD = 0x03, SUB = 0x2b, XOR = 0x33 };

typedef struct Step {
    uint8_t opcode, rotation;
    uint64_t constant;
} Step;

typedef uint64_t Function(uint64_t value, uint64_t turns);

static uint8_t *out;

#define EMIT(...) \
    emit((uint8_t[]) { __VA_ARGS__ }, sizeof((uint8_t[]) { __VA_ARGS__ }))

static void emit(const void *bytes, size_t size)
{
    out = mempcpy(out, bytes, size);
}

/* Ends an instruction with the distance from there to @target. */
static void emit_distance(const void *target)
{
    int32_t distance = (const uint8_t *)target - (out + 4);

    emit(&distance, 4);
}

static void choose(Step *steps, uint64_t *state)
{
    /*
     * RDTSC, CPUID, SYSCALL and FXSAVE.  Whoever patches those out of code must
     * leave them alone in a constant.
     */
    static const uint64_t lookalike = 0xae0f050fa20f310f;
    static const uint8_t opcodes[] = { ADD, SUB, XOR };

    for (int i = 0; i < STEPS; i++) {
        steps[i].opcode = opcodes[random_next(state) % ARRAY_SIZE(opcodes)];
        steps[i].rotation = 1 + random_next(state) % 63;
        steps[i].constant = *state % 4 ? random_next(state) : lookalike;
    }
}

static uint64_t interpret(const Step *steps, uint64_t value)
{
    for (int turn = 0; turn < TURNS; turn++) {
        for (const Step *step = steps; step < steps + STEPS; step++) {
            if (step->opcode == XOR) {
                value ^= step->constant;
            } else if (step->opcode == ADD) {
                value += step->constant;
            } else {
                value -= step->constant;
            }
            value = value << step->rotation | value >> (64 - step->rotation);
        }
    }
    return value;
}

/* Given a counter @calls, it counts there and reads constants from its code. */
static void compile(const Step *steps, uint8_t *code, uint64_t *calls)
{
    uint8_t *loop;

    out = code;
    if (calls) {
        EMIT(0x48, 0xff, 0x05);                 /* incq calls(%rip) */
        emit_distance(calls);
    }
    EMIT(0x48, 0x89, 0xf8);                     /* mov %rdi, %rax */
    loop = out;
    for (const Step *step = steps; step < steps + STEPS; step++) {
        if (calls) {
            uint8_t *constant = out + 2;

            EMIT(0xeb, 8);                      /* jmp over the constant */
            emit(&step->constant, 8);
            EMIT(0x48, step->opcode, 0x05);     /* OP constant(%rip), %rax */
            emit_distance(constant);
        } else {
            EMIT(0x48, 0xb9);                   /* mov $constant, %rcx */
            emit(&step->constant, 8);
            EMIT(0x48, step->opcode, 0xc1);     /* OP %rcx, %rax */
        }
        EMIT(0x48, 0xc1, 0xc0, step->rotation); /* rol $rotation, %rax */
    }
    EMIT(0x48, 0xff, 0xce, 0x0f, 0x85);         /* dec %rsi; jnz loop */
    emit_distance(loop);
    EMIT(0xc3);                                 /* ret */
}

static uint64_t run(uint8_t *written, uint8_t *executed, uint64_t *calls,
                    uint64_t count)
{
    uint64_t state = 1, sum = 0;

    for (uint64_t i = 0; i < count; i++) {
        /* Often where the last one was, and at times across two pages. */
        size_t offset = PAGE - 400 + random_next(&state) % 3 * 101;
        Step steps[STEPS];
        uint64_t expected;

        choose(steps, &state);
        expected = interpret(steps, sum);
        compile(steps, written + offset, calls);
        asm("" : : : "memory");
        CHECK(((Function *)(executed + offset))(sum, TURNS) == expected);
        sum = mix(expected, i);
    }
    return sum;
}

static uint64_t two_mappings(uint64_t count)
{
    int fd = memfd_create("code", 0);

    CHECK(fd >= 0 && !ftruncate(fd, 2 * PAGE));
    return run(map(2 * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd),
               map(2 * PAGE, PROT_READ | PROT_EXEC, MAP_SHARED, fd),
               NULL, count);
}

static uint64_t one_mapping(uint64_t count)
{
    void *code = map(2 * PAGE, PROT_READ | PROT_WRITE | PROT_EXEC,
                     MAP_PRIVATE | MAP_ANONYMOUS, -1);
    uint64_t *calls = code;
    uint64_t sum = run(code, code, calls, count);

    CHECK(*calls == count);
    return sum;
}

int main(int argc, char **argv)
{
    static const Mode modes[] = {
        { "dual", two_mappings }, { "rwx", one_mapping }, { }
    };

    return run_mode(modes, argc, argv);
}
