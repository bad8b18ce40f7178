/*
 * Taking user code's registers out of TCG, and putting them back
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <xxhash.h>
#include "exec/cputlb.h"
#include "state.h"
#include "target/i386/tcg/helper-tcg.h"

void cp_user_state_get(CPUX86State *env, CpUserState *state)
{
    update_mxcsr_from_sse_status(env);
    memcpy(state->regs, env->regs, sizeof(state->regs));
    state->pc = env->eip;
    state->flags = cpu_compute_eflags(env) & CP_USER_FLAGS;
    state->mxcsr = env->mxcsr;
    state->fs_base = env->segs[R_FS].base;
    state->gs_base = env->segs[R_GS].base;
    for (int i = 0; i < CPU_NB_REGS; i++) {
        memcpy(state->xmm[i], &env->xmm_regs[i].ZMM_X(0), sizeof(XMMReg));
        memcpy(state->ymm_high[i], &env->xmm_regs[i].ZMM_X(1), sizeof(XMMReg));
    }
}

void cp_user_state_put(CPUX86State *env, const CpUserState *state)
{
    memcpy(env->regs, state->regs, sizeof(state->regs));
    env->eip = state->pc;
    cpu_load_eflags(env, state->flags, RF_MASK);
    cpu_set_mxcsr(env, state->mxcsr);
    for (int i = 0; i < CPU_NB_REGS; i++) {
        memcpy(&env->xmm_regs[i].ZMM_X(0), state->xmm[i], sizeof(XMMReg));
        memcpy(&env->xmm_regs[i].ZMM_X(1), state->ymm_high[i], sizeof(XMMReg));
    }
}

uint64_t cp_vectors_hash(const CPUX86State *env)
{
    YMMReg vectors[CPU_NB_REGS];

    for (int i = 0; i < CPU_NB_REGS; i++) {
        vectors[i] = env->xmm_regs[i].ZMM_Y(0);
    }
    return XXH3_64bits(vectors, sizeof(vectors));
}

void cp_forget_user_pages(CPUState *cpu)
{
    tlb_flush_by_mmuidx(cpu, 1 << MMU_USER64_IDX);
}
