/*
 * The part of a vCPU's state that tells where its program is
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_VCPU_H
#define CHECKPOINT_VCPU_H

#include "cp/checkpoint/store/store.h"

#define CP_VCPU_REGS 16
#define CP_MODE_PRIVILEGE 3
#define CP_MODE_LONG 4

/* As stored: hosts are little-endian. */
typedef struct CpVcpu {
    uint64_t regs[CP_VCPU_REGS];
    uint64_t pc;
    uint64_t flags; /* without those that accelerators set differently */
    uint64_t cr0, cr3, cr4;
    uint64_t mode;
    uint64_t vectors; /* a hash */
    uint64_t halted;
} CpVcpu;

/* @cpu must be stopped with its registers fetched, or be the caller's. */
CpVcpu cp_vcpu_get(CPUState *cpu);
GBytes *cp_vcpus_encode(void);
/* More of their registers, as an ELF core has them. */
GBytes *cp_vcpus_notes(void);
/* One for each of this VM's vCPUs, in their order. */
CpVcpu *cp_vcpus_read(CpStore *store, const CpManifest *manifest, Error **errp);

#endif
