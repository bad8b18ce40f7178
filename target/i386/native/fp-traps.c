/*
 * Raising unmasked floating-point exceptions in TCG, as the hardware does
 *
 * An SSE instruction with such an exception faults, and leaves its result
 * unwritten.  TCG's helpers write as they compute, so while any exception is
 * unmasked, the old value is kept and put back.  An x87 exception is raised by
 * the next instruction that waits, which nearly all do; TCG knows only FWAIT.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/follow.h"
#include "cpu.h"
#include "exec/exec-all.h"
#include "fpu/softfloat.h"
#include "target/i386/tcg/access.h"
#include "target/i386/tcg/helper-tcg.h"
#include "tcg/tcg-op.h"

#define HELPER_H "cp/target/i386/native/fp-traps-helper.h"
#include "exec/helper-proto.h.inc"
#include "exec/helper-gen.h.inc"
#include "exec/helper-info.c.inc"
#undef HELPER_H

/* In MXCSR and in x87's status; also the masks in x87's control word */
#define INVALID 0x01
#define DENORMAL 0x02
#define ZERO_DIVIDE 0x04
#define OVERFLOW 0x08
#define UNDERFLOW 0x10
#define EXCEPTIONS 0x3f

#define OF_OPERANDS (INVALID | DENORMAL | ZERO_DIVIDE)
#define MXCSR_MASKS_SHIFT 7
#define X87_PENDING 0x8080
#define EXCP13_SIMD 19

/* What the SSE instruction in progress has found */
static __thread struct {
    uint32_t exceptions;
    target_ulong cc_src;
    uint32_t cc_op;
    void *result;
    uint32_t size;
    YMMReg value;
} before;

static uint32_t unmasked(const CPUX86State *env)
{
    return ~env->mxcsr >> MXCSR_MASKS_SHIFT & EXCEPTIONS;
}

/*
 * Unmasked, a tiny result underflows even if it is exact, and a result that is
 * out of range has its exponent wrapped.
 */
static void set_unmasked(float_status *status, uint32_t exceptions)
{
    status->rebias_overflow = exceptions & OVERFLOW;
    status->rebias_underflow = exceptions & UNDERFLOW;
}

/* Clear the flags, and return those that were set. */
static uint32_t take_exceptions(CPUX86State *env)
{
    uint32_t exceptions;

    update_mxcsr_from_sse_status(env);
    exceptions = env->mxcsr & EXCEPTIONS;
    env->mxcsr &= ~EXCEPTIONS;
    set_float_exception_flags(0, &env->sse_status);
    return exceptions;
}

void HELPER(cp_sse_begin)(CPUX86State *env, uint32_t result, uint32_t size)
{
    before.exceptions = take_exceptions(env);
    before.cc_src = env->cc_src;
    before.cc_op = env->cc_op;
    before.result = (char *)env + result;
    before.size = size;
    memcpy(&before.value, before.result, size);
    set_unmasked(&env->sse_status, unmasked(env));
}

void HELPER(cp_sse_end)(CPUX86State *env)
{
    uint32_t raised = take_exceptions(env);

    set_unmasked(&env->sse_status, 0);
    /* The hardware looks at all of the operands before it computes. */
    if (raised & unmasked(env) & OF_OPERANDS) {
        raised &= OF_OPERANDS;
    }
    cpu_set_mxcsr(env, env->mxcsr | before.exceptions | raised);
    if (raised & unmasked(env)) {
        memcpy(before.result, &before.value, before.size);
        env->cc_src = before.cc_src;
        env->cc_op = before.cc_op;
        raise_exception_ra(env, env->cr[4] & CR4_OSXMMEXCPT_MASK
                                ? EXCP13_SIMD : EXCP06_ILLOP, GETPC());
    }
}

/* Few programs unmask any, and the others should not pay for a call. */
static TCGLabel *gen_skip_if_masked(void)
{
    const uint32_t all = EXCEPTIONS << MXCSR_MASKS_SHIFT;
    TCGv_i32 masks = tcg_temp_new_i32();
    TCGLabel *skip = gen_new_label();

    tcg_gen_ld_i32(masks, tcg_env, offsetof(CPUX86State, mxcsr));
    tcg_gen_andi_i32(masks, masks, all);
    tcg_gen_brcondi_i32(TCG_COND_EQ, masks, all, skip);
    return skip;
}

void cp_gen_sse_begin(int result, int size)
{
    TCGLabel *skip = gen_skip_if_masked();

    assert(size <= sizeof(before.value));
    gen_helper_cp_sse_begin(tcg_env, tcg_constant_i32(result),
                            tcg_constant_i32(size));
    gen_set_label(skip);
}

void cp_gen_sse_end(void)
{
    TCGLabel *skip = gen_skip_if_masked();

    gen_helper_cp_sse_end(tcg_env);
    gen_set_label(skip);
}

void HELPER(cp_probe_store)(CPUX86State *env, target_ulong address,
                            uint32_t size)
{
    X86Access access;

    access_prepare(&access, env, address, size, MMU_DATA_STORE, GETPC());
}

void cp_gen_probe_store(TCGTemp *address, int size)
{
    gen_helper_cp_probe_store(tcg_env, temp_tcgv_i64(address),
                              tcg_constant_i32(size));
}

/* TCG does not keep the summary up to date when a mask changes. */
static bool x87_is_pending(CPUX86State *env)
{
    bool pending = env->fpus & ~env->fpuc & EXCEPTIONS;

    env->fpus = (env->fpus & ~X87_PENDING) | (pending ? X87_PENDING : 0);
    return pending;
}

void HELPER(cp_x87_wait)(CPUX86State *env)
{
    /* Without NE it is an interrupt, which FWAIT still asks for. */
    if (x87_is_pending(env) && env->cr[0] & CR0_NE_MASK) {
        raise_exception_ra(env, EXCP10_COPR, GETPC());
    }
    set_unmasked(&env->fp_status, ~env->fpuc);
}

void cp_gen_x87_wait(void)
{
    gen_helper_cp_x87_wait(tcg_env);
}

void HELPER(cp_x87_mask_all)(CPUX86State *env)
{
    cpu_set_fpuc(env, env->fpuc | EXCEPTIONS);
    env->fpus &= ~X87_PENDING;
}

void cp_gen_x87_mask_all(void)
{
    gen_helper_cp_x87_mask_all(tcg_env);
}
