/*
 * Setting the TSC under KVM
 *
 * KVM takes a write to the TSC that is within a second of the present value
 * for an attempt to synchronize vCPUs, and ignores it.  The offset has no such
 * heuristic.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <linux/kvm.h>
#include "qemu/error-report.h"
#include "system/kvm.h"
#include "x86.h"

static struct {
    uint64_t tsc;
    struct kvm_clock_data kvmclock;
} mark;

static bool access_offset(CPUState *cs, unsigned long request, uint64_t *offset)
{
    struct kvm_device_attr attr = {
        .group = KVM_VCPU_TSC_CTRL,
        .attr = KVM_VCPU_TSC_OFFSET,
        .addr = (uintptr_t)offset,
    };

    return kvm_vcpu_ioctl(cs, request, &attr) == 0;
}

static bool get_offset(CPUState *cs, uint64_t *offset)
{
    if (!access_offset(cs, KVM_GET_DEVICE_ATTR, offset)) {
        warn_report_once("Before Linux 5.16, the guest's TSC cannot be set "
                         "exactly");
        return false;
    }
    return true;
}

static uint64_t access_msr(CPUState *cs, unsigned long request, uint32_t index,
                           uint64_t value)
{
    struct {
        struct kvm_msrs head;
        struct kvm_msr_entry entry;
    } msrs = { .head.nmsrs = 1, .entry = { .index = index, .data = value } };

    kvm_vcpu_ioctl(cs, request, &msrs);
    return msrs.entry.data;
}

static uint64_t read_tsc(CPUState *cs)
{
    return access_msr(cs, KVM_GET_MSRS, MSR_IA32_TSC, 0);
}

/* KVM turns the deadline into a host's time only when it is written. */
static void rearm_deadline(CPUState *cs)
{
    if (cpu_env(cs)->tsc_deadline) {
        access_msr(cs, KVM_SET_MSRS, MSR_IA32_TSCDEADLINE,
                   access_msr(cs, KVM_GET_MSRS, MSR_IA32_TSCDEADLINE, 0));
    }
}

void cp_kvm_set_tsc(uint64_t tsc)
{
    uint64_t offset;
    CPUState *cs;

    if (get_offset(first_cpu, &offset)) {
        offset += tsc - read_tsc(first_cpu);
        CPU_FOREACH(cs) {
            /* Equal offsets keep kvmclock stable across vCPUs. */
            uint64_t own = offset + cpu_env(cs)->tsc_adjust;

            access_offset(cs, KVM_SET_DEVICE_ATTR, &own);
        }
    }
    CPU_FOREACH(cs) {
        rearm_deadline(cs);
    }
}

void cp_kvm_mark_clocks(void)
{
    mark.tsc = read_tsc(first_cpu);
    kvm_vm_ioctl(kvm_state, KVM_GET_CLOCK, &mark.kvmclock);
}

void cp_kvm_rewind_clocks(void)
{
    uint64_t passed = read_tsc(first_cpu) - mark.tsc, offset;
    CPUState *cs;

    CPU_FOREACH(cs) {
        if (get_offset(cs, &offset)) {
            offset -= passed;
            access_offset(cs, KVM_SET_DEVICE_ATTR, &offset);
        }
    }
    /* Pass no flags: with them, KVM would add the time since the mark. */
    kvm_vm_ioctl(kvm_state, KVM_SET_CLOCK,
                 &(struct kvm_clock_data) { .clock = mark.kvmclock.clock });
}
