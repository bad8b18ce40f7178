/*
 * The registers that tell how far a vCPU's program has got
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <linux/kvm.h>
#include <xxhash.h>
#include "system/kvm.h"
#include "x86.h"

/* Running TCG has all but RF outside eflags, and some may be undefined. */
#define UNRELIABLE_FLAGS \
    (CC_O | CC_S | CC_Z | CC_A | CC_P | CC_C | DF_MASK | RF_MASK)

uint64_t cp_vcpu_mode(CPUState *cpu)
{
    uint32_t hflags = cpu_env(cpu)->hflags;

    return (hflags & HF_CPL_MASK) | (hflags & HF_LMA_MASK ? CP_MODE_64_BIT : 0);
}

uint64_t *cp_vcpu_regs(CPUState *cpu)
{
    return cpu_env(cpu)->regs;
}

int cp_vcpu_code_bits(CPUState *cpu)
{
    uint32_t hflags = cpu_env(cpu)->hflags;

    if (hflags & HF_CS64_MASK) {
        return 64;
    }
    return hflags & HF_CS32_MASK ? 32 : 16;
}

/*
 * Each repetition of a REP instruction starts a block with the resume flag
 * set.  So does an instruction that has faulted, but too rarely to matter.
 */
bool cp_tb_repeats_insn(uint32_t tb_flags)
{
    return tb_flags & HF_RF_MASK;
}

CpMmu cp_vcpu_mmu(CPUState *cpu)
{
    const CPUX86State *env = cpu_env(cpu);

    return (CpMmu) {
        .control = env->cr[0],
        .page_table = env->cr[3],
        .features = env->cr[4],
        .mode = cp_vcpu_mode(cpu),
    };
}

CpVcpu cp_vcpu_get(CPUState *cpu)
{
    CPUX86State *env = cpu_env(cpu);
    XMMReg vectors[CP_VCPU_REGS];
    CpVcpu vcpu = {
        .pc = env->eip + env->segs[R_CS].base,
        .flags = env->eflags & ~UNRELIABLE_FLAGS,
        .mmu = cp_vcpu_mmu(cpu),
        .halted = kvm_irqchip_in_kernel()
                  ? env->mp_state != KVM_MP_STATE_RUNNABLE : cpu->halted,
    };

    for (int i = 0; i < CP_VCPU_REGS; i++) {
        vcpu.regs[i] = env->regs[i];
        vectors[i] = env->xmm_regs[i].ZMM_X(0);
    }
    vcpu.vectors = XXH3_64bits(vectors, sizeof(vectors));
    return vcpu;
}

/* A load gets the rest right, and sets up the debug registers' pointers. */
void cp_cpu_list_parts(CPUState *cpu, QEMUIOVector *parts)
{
    struct iovec clock = cp_clock_state();
    CPUX86State *env = cpu_env(cpu);

    if (cpu == first_cpu) {
        qemu_iovec_add(parts, clock.iov_base, clock.iov_len);
    }
    cp_add_part(parts, env, env->cpu_breakpoint);
    cp_add_part(parts, &env->old_exception, &env->end_reset_fields);
}

static int add_note(const void *note, size_t size, void *notes)
{
    g_byte_array_append(notes, note, size);
    return 0;
}

GBytes *cp_vcpus_notes(void)
{
    GByteArray *notes = g_byte_array_new();
    CPUState *cpu;

    /* On x86 the notes of both ELF classes are alike, and cannot fail. */
    CPU_FOREACH(cpu) {
        cpu_write_elf64_note(add_note, cpu, cpu->cpu_index + 1, notes);
    }
    CPU_FOREACH(cpu) {
        cpu_write_elf64_qemunote(add_note, cpu, notes);
    }
    return g_byte_array_free_to_bytes(notes);
}
