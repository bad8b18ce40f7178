/*
 * A snapshot fuzzer: every input runs from the same state of the machine
 *
 * The corpus is persistent, so it alone survives each rollback.  The
 * target is built with -fsanitize-coverage=trace-pc.
 *
 * SPDX-License-Identifier: MIT
 */

#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include "qemucp.h"
#include "target.h"

#define CORPUS_MAX 256
#define EDGES 4096

typedef struct Input {
    unsigned char bytes[4];
} Input;

static struct {
    unsigned int seed;
    unsigned long runs;
    size_t count;
    Input corpus[CORPUS_MAX];
    unsigned char covered[EDGES];
} state = { .seed = 1, .count = 1 };

static Input input;
static int found_new;

void __sanitizer_cov_trace_pc(void)
{
    uintptr_t edge = (uintptr_t)__builtin_return_address(0) % EDGES;

    found_new |= !state.covered[edge];
    state.covered[edge] = 1;
}

static void crashed(int signal)
{
    dprintf(STDOUT_FILENO, "Run %lu crashed on '%.*s'\n", state.runs,
            (int)sizeof(input.bytes), input.bytes);
    _exit(0);
}

int main(void)
{
    struct sigaction on_crash = { .sa_handler = crashed };
    size_t age;

    if (qemucp_persist(&state, sizeof(state)) < 0 ||
        sigaction(SIGSEGV, &on_crash, NULL) < 0 ||
        qemucp_checkpoint("fuzz") < 0) {
        perror("fuzzer");
        return 1;
    }

    /* Every run starts here. */
    state.runs++;
    age = rand_r(&state.seed) % state.count / 2; /* from the newer half */
    input = state.corpus[state.count - 1 - age];
    input.bytes[rand_r(&state.seed) % sizeof(input.bytes)] =
        ' ' + rand_r(&state.seed) % 64;
    parse(input.bytes);
    if (found_new && state.count < CORPUS_MAX) {
        state.corpus[state.count++] = input;
    }

    qemucp_rollback("fuzz");
    perror("fuzzer");
    return 1;
}
