/*
 * Random instructions, and the states that they run in
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef INSNS_H
#define INSNS_H

#include "insn.h"

#define PAGE 4096
/* A page of each, with nothing mapped around them. */
#define WRITABLE 0x12340000UL
#define READABLE (WRITABLE + PAGE)
#define CODE 0x56780000UL
#define GS_BASE 0x1c0

#define FLAG_DF 0x400
#define MXCSR_OUT_OF_RANGE 0x18
#define MXCSR_INEXACT 0x20
#define MXCSR_MASKS 0x1f80

enum { RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, NO_REGISTER = -1 };

/* enter.S knows this layout. */
typedef struct State {
    uint64_t vectors[16][4];
    uint64_t regs[16];
    uint64_t flags;
    uint64_t mxcsr;
} State;

typedef struct Instruction {
    uint8_t bytes[2 * CP_INSN_READ];
    CpInsn decoded;         /* with a sequel, the flags and length of both */
    int sequel;             /* the offset of a second instruction, or 0 */
    bool has_modrm, has_memory, repeats;
    /* The parts of its memory operand.  The offset includes a segment's. */
    int base, index, scale;
    int64_t offset;
} Instruction;

/* What an instruction starts with. */
typedef struct Input {
    State state;
    uint64_t address;       /* of the memory operand, more or less */
    uint64_t memory[4];     /* what is there, if it is writable */
} Input;

/* values.c */
void seed_random(uint64_t seed);
uint64_t random_bits(void);
unsigned below(unsigned limit);
uint64_t nasty_integer(void);
void fill_pools(void);
/* Values of one type, from which any page's worth may be taken. */
const uint64_t *choose_pool(void);
const uint64_t *choose_values(const uint64_t *pool);

/* generate.c */
/* Make one, or two in a row, that may run on a CPU with @features. */
void make_instruction(uint32_t features, Instruction *insn);
void make_input(const Instruction *insn, Input *input);

/* enter.S: load the state, jump to CODE, and save it when that gets to leave */
extern State machine;
extern bool has_avx;
void enter(void);
void leave(void);

#endif
