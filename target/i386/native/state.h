/*
 * The part of a vCPU that user code changes
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_NATIVE_STATE_H
#define CP_NATIVE_STATE_H

#include "cpu.h"

/* Instructions that change any other flag are trapped. */
#define CP_USER_FLAGS (CC_O | CC_S | CC_Z | CC_A | CC_P | CC_C | DF_MASK)

typedef struct CpUserState {
    uint64_t regs[CPU_NB_REGS];
    uint64_t pc;
    uint32_t flags;
    uint32_t mxcsr;
    uint64_t fs_base, gs_base; /* only read */
    uint8_t xmm[CPU_NB_REGS][16];
    uint8_t ymm_high[CPU_NB_REGS][16];
} CpUserState;

/* These two are for a vCPU inside cpu_exec(), between two blocks. */
void cp_user_state_get(CPUX86State *env, CpUserState *state);
void cp_user_state_put(CPUX86State *env, const CpUserState *state);

uint64_t cp_vectors_hash(const CPUX86State *env);
/*
 * Drop the user pages from TCG's TLB.  The guest may have cleared the accessed
 * bit of one that is in it, and only a new look at its entry would set the bit.
 */
void cp_forget_user_pages(CPUState *cpu);

#endif
