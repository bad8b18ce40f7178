/*
 * What it takes to move an x86 guest between KVM and TCG, and through time
 *
 * Functions need the BQL unless they say otherwise.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_X86_H
#define CHECKPOINT_X86_H

#include "cpu.h"
#include "qapi/qapi-types-checkpoint-machine.h"

/* CPU features */

/* Before the machine is built. */
void cp_cpu_init(void);
CpCpu *cp_cpu_describe(void);
/* Warn if this VM's checkpoints will not load under TCG. */
void cp_cpu_warn_unportable(void);
bool cp_cpu_check(const CpMachine *machine, Error **errp);
/* Take on those traits of @cpu that depend on the accelerator and the host. */
void cp_cpu_adopt(const CpCpu *cpu);
/* For a vCPU that has not run; see exports/.  Returns 0 or -errno. */
int cp_kvm_rebuild_cpuid(CPUState *cs);
/* QEMU's options for the checkpoint's vCPUs. */
char *cp_topology_options(const CpMachine *machine);

/* Sections that only checkpoints have */

/* Comes before the devices, which read the clock as they load. */
extern const VMStateDescription vmstate_cp_clock;
void *cp_clock_state(void);
/* Its subsection for cp_apic_loaded_count(), which only that load may use. */
extern const VMStateDescription vmstate_cp_apic_timers;
void cp_apic_forget_counts(void);
/* One for each vCPU, after the devices; converts from the other accelerator. */
extern const VMStateDescription vmstate_cp_cpu;
/* Hand the vCPUs to the accelerator, once all sections are loaded. */
void cp_cpu_put_loaded(void);

/* Clocks */

/* Register what a loaded guest's clocks need. */
void cp_clock_init(void);
/* Under TCG: undo the last @ns, in which nothing may have read a clock. */
void cp_clock_take_back(int64_t ns);
/* Give @cpu the TSC of the checkpoint that is being loaded. */
void cp_clock_load_cpu(X86CPU *cpu, bool from_kvm);
/* Under TCG, from any vCPU thread: the TSC, and writes to unknown MSRs. */
uint64_t cp_clock_tsc(void);
void cp_clock_wrmsr(CPUX86State *env, uint32_t msr, uint64_t value);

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

/* Make the TSCs of KVM's vCPUs, which must be stopped, run on from @tsc. */
void cp_kvm_set_tsc(uint64_t tsc);
/* Within one stop of the vCPUs: note the TSCs and kvmclock; go back there. */
void cp_kvm_mark_clocks(void);
void cp_kvm_rewind_clocks(void);

#endif
