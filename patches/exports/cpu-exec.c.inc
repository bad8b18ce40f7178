/*
 * Part of accel/tcg/cpu-exec.c: a jump cache that outlasts TLB flushes
 *
 * A flush clears no entry.  It advances the epoch of an MMU index or, for a
 * single page, of that page's group of entries.  An entry has the sum of the
 * two.  If that is out of date, the entry is good again once its address is
 * found to map to the same page as before, which is the usual case.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "checkpoint/exports.h"

void cp_tcg_expire_jmp_cache(CPUState *cpu, uint16_t idxmap)
{
    for (int i = 0; cpu->tb_jmp_cache && i < NB_MMU_MODES; i++) {
        cpu->tb_jmp_cache->mmu_epoch[i] += (idxmap >> i) & 1;
    }
}

/* The TB in entry @hash, if it matches; the entry may have expired. */
static inline TranslationBlock *tb_jmp_cache_get(CPUJumpCache *jc,
                                                 uint32_t hash, vaddr pc,
                                                 uint64_t cs_base,
                                                 uint32_t flags,
                                                 uint32_t cflags)
{
    TranslationBlock *tb = qatomic_read(&jc->array[hash].tb);

    if (likely(tb &&
               jc->array[hash].pc == pc &&
               tb->cs_base == cs_base &&
               tb->flags == flags &&
               tb_cflags(tb) == cflags)) {
        return tb;
    }
    return NULL;
}

static inline uint64_t tb_jmp_cache_epoch(CPUJumpCache *jc, uint32_t hash,
                                          int mmu_idx)
{
    return jc->mmu_epoch[mmu_idx] + jc->group_epoch[hash / TB_JMP_PAGE_SIZE];
}

static inline bool tb_jmp_cache_expired(CPUJumpCache *jc, uint32_t hash)
{
    uint64_t epoch = jc->array[hash].epoch;

    return epoch / NB_MMU_MODES !=
           tb_jmp_cache_epoch(jc, hash, epoch % NB_MMU_MODES);
}

static inline void tb_jmp_cache_set(CPUJumpCache *jc, uint32_t hash, vaddr pc,
                                    int mmu_idx, TranslationBlock *tb)
{
    jc->array[hash].pc = pc;
    jc->array[hash].epoch =
        tb_jmp_cache_epoch(jc, hash, mmu_idx) * NB_MMU_MODES + mmu_idx;
    jc->array[hash].code = tb->tc.ptr;
    qatomic_set(&jc->array[hash].tb, tb);
}

/* After a TLB flush: is @tb, which was found at @pc before, still there? */
static bool tb_still_mapped(CPUState *cpu, const TranslationBlock *tb, vaddr pc)
{
    return tb_page_addr0(tb) != -1 && tb_page_addr1(tb) == -1 &&
           tb_page_addr0(tb) == get_page_addr_code(cpu_env(cpu), pc);
}

static const void *lookup_tb_ptr_slow(CPUArchState *env);

const void *HELPER(lookup_tb_ptr)(CPUArchState *env)
{
    CPUState *cpu = env_cpu(env);
    CPUJumpCache *jc = cpu->tb_jmp_cache;
    vaddr pc;
    uint64_t cs_base;
    uint32_t flags, hash;

    /*
     * Handle a hit with no debugging going on here, where nothing is
     * called and no stack frame is needed.
     */
    if (unlikely(cpu->singlestep_enabled || qatomic_read(&cp_in_new_code) ||
                 !QTAILQ_EMPTY(&cpu->breakpoints) ||
                 qatomic_read(&one_insn_per_tb) ||
                 qemu_loglevel_mask(CPU_LOG_TB_NOCHAIN | CPU_LOG_TB_CPU |
                                    CPU_LOG_EXEC))) {
        return lookup_tb_ptr_slow(env);
    }

    cpu_get_tb_cpu_state(env, &pc, &cs_base, &flags);
    hash = tb_jmp_cache_hash_func(pc);
    if (likely(tb_jmp_cache_get(jc, hash, pc, cs_base, flags,
                                cpu->tcg_cflags) &&
               !tb_jmp_cache_expired(jc, hash))) {
        return jc->array[hash].code;
    }
    return lookup_tb_ptr_slow(env);
}
