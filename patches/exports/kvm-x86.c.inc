/*
 * Part of target/i386/kvm/kvm.c
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "checkpoint/exports.h"

int cp_kvm_rebuild_cpuid(CPUState *cs)
{
    g_autofree struct kvm_cpuid2 *cpuid =
        g_malloc0(sizeof(*cpuid) +
                  KVM_MAX_CPUID_ENTRIES * sizeof(*cpuid->entries));
    uint32_t kept = 0;
    int ret;

    cpuid->nent = KVM_MAX_CPUID_ENTRIES;
    ret = kvm_vcpu_ioctl(cs, KVM_GET_CPUID2, cpuid);
    if (ret < 0) {
        return ret;
    }
    /* The hypervisor's leaves are made elsewhere, and stay. */
    for (uint32_t i = 0; i < cpuid->nent; i++) {
        struct kvm_cpuid_entry2 entry = cpuid->entries[i];

        cpuid->entries[i] = (struct kvm_cpuid_entry2) {};
        if ((entry.function & 0xf0000000) == KVM_CPUID_SIGNATURE) {
            cpuid->entries[kept++] = entry;
        }
    }
    cpuid->nent = kvm_x86_build_cpuid(cpu_env(cs), cpuid->entries, kept);
    return kvm_vcpu_ioctl(cs, KVM_SET_CPUID2, cpuid);
}
