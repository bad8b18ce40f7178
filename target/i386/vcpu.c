/*
 * The part of a vCPU's state that tells where its program is
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <linux/kvm.h>
#include <xxhash.h>
#include "cp/checkpoint/format/format.h"
#include "cp/target/target.h"
#include "cpu.h"
#include "qapi/error.h"
#include "system/kvm.h"

/* TCG keeps all but RF elsewhere while it runs, and some are undefined. */
#define UNRELIABLE_FLAGS \
    (CC_O | CC_S | CC_Z | CC_A | CC_P | CC_C | DF_MASK | RF_MASK)

CpVcpu cp_vcpu_get(CPUState *cpu)
{
    CPUX86State *env = cpu_env(cpu);
    XMMReg vectors[CP_VCPU_REGS];
    CpVcpu vcpu = {
        .pc = env->eip + env->segs[R_CS].base,
        .flags = env->eflags & ~UNRELIABLE_FLAGS,
        .cr0 = env->cr[0],
        .cr3 = env->cr[3],
        .cr4 = env->cr[4],
        .mode = (env->hflags & HF_CPL_MASK) |
                (env->hflags & HF_LMA_MASK ? CP_MODE_LONG : 0),
        .halted = kvm_enabled() && kvm_irqchip_in_kernel()
                  ? env->mp_state != KVM_MP_STATE_RUNNABLE : cpu->halted,
    };

    for (int i = 0; i < CP_VCPU_REGS; i++) {
        vcpu.regs[i] = env->regs[i];
        vectors[i] = env->xmm_regs[i].ZMM_X(0);
    }
    vcpu.vectors = XXH3_64bits(vectors, sizeof(vectors));
    return vcpu;
}

GBytes *cp_vcpus_encode(void)
{
    GByteArray *bytes = g_byte_array_new();
    CPUState *cpu;

    CPU_FOREACH(cpu) {
        CpVcpu vcpu = cp_vcpu_get(cpu);

        g_byte_array_append(bytes, (void *)&vcpu, sizeof(vcpu));
    }
    return g_byte_array_free_to_bytes(bytes);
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

CpVcpu *cp_vcpus_read(CpStore *store, const CpManifest *manifest, Error **errp)
{
    const CpMapRoot *root = cp_manifest_map(manifest, CP_VCPUS_MAP, errp);
    size_t size = cp_machine_cpus() * sizeof(CpVcpu);
    GBytes *data;

    if (!root) {
        return NULL;
    }
    if (root->size != size) {
        error_setg(errp, "checkpoint %" PRId64 " has another number of vCPUs",
                   manifest->id);
        return NULL;
    }
    data = cp_store_read_blob(store, manifest, CP_VCPUS_MAP, size, errp);
    return data ? g_bytes_unref_to_data(data, &size) : NULL;
}
