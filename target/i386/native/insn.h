/*
 * The length of a 64-bit instruction, and whether the host's CPU may run it
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_NATIVE_INSN_H
#define CP_NATIVE_INSN_H

#include "scan.h"

#define CP_INSN_MAX 15
/* The decoder may read this many bytes before it finds them too many. */
#define CP_INSN_READ 32

/* The arithmetic flags, as in RFLAGS. */
enum {
    CP_CF = 0x001,
    CP_PF = 0x004,
    CP_AF = 0x010,
    CP_ZF = 0x040,
    CP_SF = 0x080,
    CP_OF = 0x800,
    CP_FLAGS = CP_CF | CP_PF | CP_AF | CP_ZF | CP_SF | CP_OF,
};

typedef enum CpVerdict {
    CP_INSN_TCG,        /* the hardware might not do what TCG does */
    CP_INSN_NATIVE,
    CP_INSN_FAULTS,     /* it always raises an exception in the sandbox */
} CpVerdict;

typedef enum CpFlow {
    CP_FLOW_NEXT,
    CP_FLOW_END,        /* a return, an indirect jump or a certain exception */
    CP_FLOW_CALL_INDIRECT,
    /* These have a distance. */
    CP_FLOW_CALL,
    CP_FLOW_BRANCH,
    CP_FLOW_JUMP,
} CpFlow;

typedef struct CpInsn {
    uint8_t length;
    uint8_t head;       /* the bytes up to ModRM, which decide the verdict */
    uint8_t verdict;    /* CpVerdict */
    uint8_t flow;       /* CpFlow */
    bool has_modrm;
    bool odd;           /* more likely to be data than part of a program */
    bool pads;          /* a no-op, as found between functions */
    bool solitary;      /* for TCG, and programs use it without its like */
    /*
     * The flags that a native instruction reads, that it always overwrites,
     * and that it may leave undefined according to Intel or AMD.
     */
    uint16_t reads, writes, undefined;
    int32_t distance;   /* from its end to its target */
} CpInsn;

/* Digest @isa for cp_insn_decode(). */
uint32_t cp_insn_features(const CpIsa *isa);
/* @code must have CP_INSN_READ bytes.  Returns the length, which is never 0. */
int cp_insn_decode(uint32_t features, const uint8_t *code, CpInsn *insn);

#endif
