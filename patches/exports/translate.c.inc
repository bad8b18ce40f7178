/*
 * Part of target/i386/tcg/translate.c: REP MOVS and REP STOS, a page at a time
 *
 * Under icount each turn counts as an instruction, and is a block of its own.
 * When one has come round again, a helper does the turns that follow in the
 * same pages, and charges an instruction for each.  It handles only plain RAM,
 * so it never faults.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "exec/cpu_ldst.h"

#define HELPER_H "cp/patches/exports/rep-helper.h"
#include "exec/helper-proto.h.inc"
#include "exec/helper-gen.h.inc"
#include "exec/helper-info.c.inc"
#undef HELPER_H

static target_ulong rep_limit(CPUX86State *env, target_ulong addr,
                              target_ulong count, MemOp size)
{
    CPUState *cs = env_cpu(env);
    unsigned offset = addr & ~TARGET_PAGE_MASK;

    if (env->df != 1 || offset == 0 || cpu_loop_exit_requested(cs)) {
        return 0;
    }
    count = MIN(count, cs->neg.icount_decr.u16.low);
    return MIN(count, (TARGET_PAGE_SIZE - offset) >> size);
}

target_ulong HELPER(cp_rep_movs)(CPUX86State *env, target_ulong dest,
                                 target_ulong src, target_ulong count,
                                 uint32_t oi)
{
    MemOp size = get_memop(oi) & MO_SIZE;
    void *from, *to;

    count = rep_limit(env, src, rep_limit(env, dest, count, size), size);
    if (!count) {
        return 0;
    }
    from = tlb_vaddr_to_host(env, src, MMU_DATA_LOAD, get_mmuidx(oi));
    to = from ? tlb_vaddr_to_host(env, dest, MMU_DATA_STORE, get_mmuidx(oi))
              : NULL;
    if (!to) {
        return 0;
    }
    /* Unlike memmove(), a later iteration reads what an earlier one wrote. */
    if (to > from) {
        count = MIN(count, (uintptr_t)(to - from) >> size);
    }
    memmove(to, from, count << size);
    env_cpu(env)->neg.icount_decr.u16.low -= count;
    return count;
}

target_ulong HELPER(cp_rep_stos)(CPUX86State *env, target_ulong dest,
                                 target_ulong val, target_ulong count,
                                 uint32_t oi)
{
    MemOp size = get_memop(oi) & MO_SIZE;
    uint64_t pattern = dup_const(size, val);
    void *to;

    count = rep_limit(env, dest, count, size);
    to = count ? tlb_vaddr_to_host(env, dest, MMU_DATA_STORE, get_mmuidx(oi))
               : NULL;
    if (!to) {
        return 0;
    }
    if (pattern == dup_const(MO_8, val)) {
        memset(to, val, count << size);
    } else {
        for (target_ulong i = 0; i < count; i++) {
            stn_le_p(to + (i << size), 1 << size, val);
        }
    }
    env_cpu(env)->neg.icount_decr.u16.low -= count;
    return count;
}

static void cp_gen_rep_in_page(DisasContext *s, MemOp ot, bool is_movs)
{
    TCGv_i32 oi = tcg_constant_i32(make_memop_idx(ot, s->mem_index));
    TCGv count = tcg_temp_new(), left = cpu_regs[R_ECX];
    TCGLabel *skip;

    if (!s->jmp_opt || s->base.num_insns > 1 || s->instrumented) {
        return;
    }
    /* Offsets must not wrap around in the middle of a page. */
    if (!(tb_cflags(s->base.tb) & CF_USE_ICOUNT) || s->aflag == MO_16 ||
        (s->aflag == MO_32 && (ADDSEG(s) || s->override >= 0))) {
        return;
    }

    skip = gen_new_label();
    tcg_gen_brcondi_tl(TCG_COND_LTU, left, 2, skip);
    if (is_movs) {
        gen_string_movl_A0_ESI(s);
        tcg_gen_mov_tl(s->T0, s->A0);
        gen_string_movl_A0_EDI(s);
        gen_helper_cp_rep_movs(count, tcg_env, s->A0, s->T0, left, oi);
    } else {
        gen_string_movl_A0_EDI(s);
        gen_helper_cp_rep_stos(count, tcg_env, s->A0, s->T0, left, oi);
    }
    tcg_gen_sub_tl(left, left, count);
    tcg_gen_shli_tl(count, count, ot);
    if (is_movs) {
        gen_op_add_reg(s, s->aflag, R_ESI, count);
    }
    gen_op_add_reg(s, s->aflag, R_EDI, count);
    gen_set_label(skip);
}
