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
#include "checkpoint/x86.h"
#include "kvm/kvm_i386.h"
#include "qemu/error-report.h"
#include "system/hw_accel.h"
#include "system/kvm.h"

static bool access_offset(CPUState *cs, unsigned long request, uint64_t *offset)
{
    struct kvm_device_attr attr = {
        .group = KVM_VCPU_TSC_CTRL,
        .attr = KVM_VCPU_TSC_OFFSET,
        .addr = (uintptr_t)offset,
    };

    return kvm_vcpu_ioctl(cs, request, &attr) == 0;
}

void cp_kvm_set_tsc(uint64_t tsc)
{
    CPUX86State *first = cpu_env(first_cpu);
    uint64_t offset;
    CPUState *cs;

    if (!access_offset(first_cpu, KVM_GET_DEVICE_ATTR, &offset)) {
        warn_report_once("Before Linux 5.16, a load cannot set the guest's TSC "
                         "exactly");
        return;
    }
    kvm_synchronize_all_tsc();
    offset += tsc - first->tsc;

    CPU_FOREACH(cs) {
        /* Equal offsets keep kvmclock stable across vCPUs. */
        uint64_t own = offset + cpu_env(cs)->tsc_adjust;

        access_offset(cs, KVM_SET_DEVICE_ATTR, &own);
        /* This has the deadline timer written again, against the new TSC. */
        cpu_synchronize_state(cs);
    }
}
