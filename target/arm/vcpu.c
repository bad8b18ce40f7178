/*
 * What an Arm vCPU shows of its program and its task
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <xxhash.h>
#include "cp/guest/port.h"
#include "cp/target/virt/virt.h"
#include "cpu.h"

#define VECTOR_REGS 32
#define TTBR_ADDRESS MAKE_64BIT_MASK(1, 47)
#define WATCHPOINT_ENABLED 1

uint64_t cp_vcpu_mode(CPUState *cpu)
{
    CPUARMState *env = cpu_env(cpu);
    /* pstate is not kept up for 32-bit code. */
    int level = is_a64(env) ? extract32(env->pstate, 2, 2) :
                (env->uncached_cpsr & CPSR_M) != ARM_CPU_MODE_USR;

    return (CP_MODE_PRIVILEGE - level) | CP_MODE_64_BIT;
}

uint64_t *cp_vcpu_regs(CPUState *cpu)
{
    return cpu_env(cpu)->xregs;
}

int cp_vcpu_code_bits(CPUState *cpu)
{
    return is_a64(cpu_env(cpu)) ? 64 : 32;
}

CpMmu cp_vcpu_mmu(CPUState *cpu)
{
    CPUARMState *env = cpu_env(cpu);
    /* Linux runs at EL2 if it can, and has its page tables there. */
    uint64_t as_host = HCR_E2H | HCR_TGE;
    int level = (env->cp15.hcr_el2 & as_host) == as_host ? 2 : 1;

    return (CpMmu) {
        .upper_table = env->cp15.ttbr1_el[level],
        .page_table = env->cp15.ttbr0_el[level],
        .features = env->cp15.sctlr_el[level] & SCTLR_M
                    ? env->cp15.tcr_el[level] : 0,
        .mode = cp_vcpu_mode(cpu),
    };
}

CpVcpu cp_vcpu_get(CPUState *cpu)
{
    CPUARMState *env = cpu_env(cpu);
    uint64_t vectors[VECTOR_REGS][2];
    CpVcpu vcpu = {
        .pc = cpu->cc->get_pc(cpu),
        .flags = env->daif,
        .mmu = cp_vcpu_mmu(cpu),
        .halted = cpu->halted,
    };

    memcpy(vcpu.regs, env->xregs, sizeof(vcpu.regs));
    for (int i = 0; i < VECTOR_REGS; i++) {
        memcpy(vectors[i], env->vfp.zregs[i].d, sizeof(vectors[i]));
    }
    vcpu.vectors = XXH3_64bits(vectors, sizeof(vectors));
    /* 32-bit code has its registers elsewhere.  The last one is its pc. */
    if (!is_a64(env)) {
        vcpu.vectors ^= XXH3_64bits(env->regs,
                                    sizeof(env->regs) - sizeof(env->regs[0]));
    }
    return vcpu;
}

static bool is_a64_branch(uint32_t insn)
{
    static const struct {
        uint32_t mask, value;
    } kinds[] = {
        { 0x7c000000, 0x14000000 }, /* B, BL */
        { 0x7c000000, 0x34000000 }, /* CBZ, CBNZ, TBZ, TBNZ */
        { 0xff000000, 0x54000000 }, /* B.cond */
        { 0xff000000, 0xd4000000 }, /* SVC, HVC, SMC, BRK */
        { 0xfe000000, 0xd6000000 }, /* BR, BLR, RET, ERET */
    };

    for (int i = 0; i < ARRAY_SIZE(kinds); i++) {
        if ((insn & kinds[i].mask) == kinds[i].value) {
            return true;
        }
    }
    return false;
}

/* In 32-bit code nearly any instruction may write the pc, so none counts. */
bool cp_insn_is_branch(CPUState *cpu, const uint8_t *code, size_t size)
{
    return is_a64(cpu_env(cpu)) && size == sizeof(uint32_t) &&
           is_a64_branch(ldl_le_p(code));
}

CpContext cp_vcpu_context(CPUState *cpu)
{
    CpMmu mmu = cp_vcpu_mmu(cpu);

    return (CpContext) {
        .page_table = mmu.features ? mmu.page_table & TTBR_ADDRESS : 0,
        .user = (mmu.mode & CP_MODE_PRIVILEGE) == CP_MODE_PRIVILEGE,
        /* The mark is quick to read, and whatever changes it ends a block. */
        .may_have_switched = true,
    };
}

/*
 * The mark is a watchpoint on an address that no program has.  Linux hands it
 * on through fork() and exec(), and switches it with the task.
 */
bool cp_vcpu_is_marked(CPUState *cpu, bool space_is_new)
{
    const CPUARMState *env = cpu_env(cpu);

    for (int i = 0; i < ARRAY_SIZE(env->cp15.dbgwvr); i++) {
        if (env->cp15.dbgwvr[i] == CP_MARK_ADDRESS &&
            (env->cp15.dbgwcr[i] & WATCHPOINT_ENABLED)) {
            return true;
        }
    }
    return false;
}
