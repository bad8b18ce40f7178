/*
 * What a RISC-V vCPU shows of its program and its task
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <xxhash.h>
#include "cp/guest/port.h"
#include "cp/target/virt/virt.h"
#include "cpu.h"

/* The bits above these say when an event counts. */
#define EVENT_BITS 56

#define OPCODE_BRANCH 0x63
#define OPCODE_JALR 0x67
#define OPCODE_JAL 0x6f

uint64_t cp_vcpu_mode(CPUState *cpu)
{
    return (CP_MODE_PRIVILEGE - cpu_env(cpu)->priv) | CP_MODE_64_BIT;
}

uint64_t *cp_vcpu_regs(CPUState *cpu)
{
    return cpu_env(cpu)->gpr;
}

int cp_vcpu_code_bits(CPUState *cpu)
{
    return cpu_env(cpu)->xl == MXL_RV32 ? 32 : 64;
}

CpMmu cp_vcpu_mmu(CPUState *cpu)
{
    return (CpMmu) {
        .page_table = cpu_env(cpu)->satp,
        .mode = cp_vcpu_mode(cpu),
    };
}

CpVcpu cp_vcpu_get(CPUState *cpu)
{
    const CPURISCVState *env = cpu_env(cpu);
    const RISCVCPUConfig *cfg = &RISCV_CPU(cpu)->cfg;
    CpVcpu vcpu = {
        .pc = env->pc,
        .flags = env->mstatus & (MSTATUS_SIE | MSTATUS_MIE),
        .mmu = cp_vcpu_mmu(cpu),
        .vectors = XXH3_64bits(env->fpr, sizeof(env->fpr)),
        .halted = cpu->halted,
    };

    memcpy(vcpu.regs, env->gpr, sizeof(vcpu.regs));
    if (cfg->ext_zve32x) {
        vcpu.vectors ^= XXH3_64bits(env->vreg, CP_VCPU_REGS * cfg->vlenb);
    }
    return vcpu;
}

static bool is_short_branch(uint16_t insn)
{
    int quadrant = extract32(insn, 0, 2), function = extract32(insn, 13, 3);

    /* C.J, C.BEQZ and C.BNEZ; or C.JR, C.JALR and C.EBREAK */
    return (quadrant == 1 && function >= 5) ||
           (quadrant == 2 && function == 4 && !extract32(insn, 2, 5));
}

static bool is_long_branch(uint32_t insn)
{
    static const uint32_t ecall = 0x73, ebreak = 0x100073;
    static const uint32_t sret = 0x10200073, mret = 0x30200073;
    int opcode = extract32(insn, 0, 7);

    return opcode == OPCODE_BRANCH || opcode == OPCODE_JALR ||
           opcode == OPCODE_JAL ||
           insn == ecall || insn == ebreak || insn == sret || insn == mret;
}

bool cp_insn_is_branch(CPUState *cpu, const uint8_t *code, size_t size)
{
    return (size == sizeof(uint16_t) && is_short_branch(lduw_le_p(code))) ||
           (size == sizeof(uint32_t) && is_long_branch(ldl_le_p(code)));
}

CpContext cp_vcpu_context(CPUState *cpu)
{
    const CPURISCVState *env = cpu_env(cpu);

    return (CpContext) {
        .page_table = env->satp & SATP64_MODE
                      ? (env->satp & SATP64_PPN) << PGSHIFT : 0,
        .user = env->priv == PRV_U,
        /* The mark is quick to read, and whatever changes it ends a block. */
        .may_have_switched = true,
    };
}

/*
 * The mark is that several performance counters count the same rare event,
 * which has no other use.  Linux hands them on through fork() and exec(), and
 * switches them with the task.
 */
bool cp_vcpu_is_marked(CPUState *cpu, bool space_is_new)
{
    const CPURISCVState *env = cpu_env(cpu);
    int counters = 0;

    for (int i = 0; i < RV_MAX_MHPMEVENTS; i++) {
        counters += extract64(env->mhpmevent_val[i], 0, EVENT_BITS) ==
                    RISCV_PMU_EVENT_CACHE_DTLB_WRITE_MISS;
    }
    return counters >= CP_MARK_COUNTERS;
}
