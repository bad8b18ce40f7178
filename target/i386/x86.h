/*
 * What the files of this folder share.  Everything needs the BQL.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_TARGET_I386_X86_H
#define CP_TARGET_I386_X86_H

#include "cp/target/internal.h"
#include "cpu.h"

void cp_clock_init(void);
/* How the TSC and kvmclock follow from the virtual clock, as plain bytes. */
struct iovec cp_clock_state(void);
/* Give @cpu the TSC of the checkpoint that is being loaded. */
void cp_clock_load_cpu(X86CPU *cpu, bool from_kvm);
/* Make the TSCs of KVM's vCPUs, which must be stopped, run on from @tsc. */
void cp_kvm_set_tsc(uint64_t tsc);

/* What cp_apic_loaded_count() returns; it is forgotten when the load ends. */
extern const VMStateDescription vmstate_cp_apic_timers;
void cp_apic_forget_counts(void);

/* kvmclock without KVM: nanoseconds as a function of the TSC */
typedef struct CpPvclock {
    uint64_t tsc;
    uint64_t ns;
    uint32_t tsc_khz;
} CpPvclock;

uint64_t cp_pvclock_ns(const CpPvclock *clock, uint64_t tsc);
/* Rewrite the pages that @env has registered. */
void cp_pvclock_publish(const CpPvclock *clock, CPUX86State *env);
void cp_pvclock_wrmsr(const CpPvclock *clock, uint64_t tsc, CPUX86State *env,
                      uint32_t msr, uint64_t value);
/* cpu_synchronize_all_post_init(), leaving the guest's memory as it is. */
void cp_pvclock_post_init(void);

#endif
