/*
 * kvmclock's pages in the guest
 *
 * The guest reads the time as a linear function of the TSC, whose terms the
 * hypervisor puts in a page of the guest's.  Under TCG our TSC never drifts
 * against that function, so the page needs writing only once.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <math.h>
#include "exec/cpu-common.h"
#include "qemu/timer.h"
#include "standard-headers/asm-x86/kvm_para.h"
#include "system/cpus.h"
#include "x86.h"

#define PVCLOCK_STABLE 1

/* These layouts are in Linux's Documentation/virt/kvm/x86/msr.rst. */
typedef struct TimePage {
    uint32_t version;
    uint32_t unused;
    uint64_t tsc;
    uint64_t ns;
    uint32_t multiplier;
    int8_t shift;
    uint8_t flags;
} TimePage;

typedef struct WallPage {
    uint32_t version;
    uint32_t seconds;
    uint32_t ns;
} WallPage;

/* A tick lasts the result * 2^(*@shift - 32) nanoseconds. */
static uint32_t tick_length(const CpPvclock *clock, int *shift)
{
    return ldexp(frexp(1e6 / clock->tsc_khz, shift), 32);
}

/* With the guest's own rounding, so that it never sees a step back. */
uint64_t cp_pvclock_ns(const CpPvclock *clock, uint64_t tsc)
{
    int shift;
    uint32_t multiplier = tick_length(clock, &shift);
    uint64_t ticks = tsc - clock->tsc;
    uint64_t low, high;

    mulu64(&low, &high, shift < 0 ? ticks >> -shift : ticks << shift,
           multiplier);
    return clock->ns + (high << 32 | low >> 32);
}

/* Raise the version in the first word, so that a guest in mid-read retries. */
static void write_page(hwaddr addr, void *page, size_t size)
{
    uint32_t version;

    cpu_physical_memory_read(addr, &version, sizeof(version));
    stl_le_p(page, (le32_to_cpu(version) | 1) + 1);
    cpu_physical_memory_write(addr, page, size);
}

static void write_time(const CpPvclock *clock, CPUX86State *env)
{
    int shift;
    TimePage page = {
        .tsc = cpu_to_le64(clock->tsc),
        .ns = cpu_to_le64(clock->ns),
        .multiplier = cpu_to_le32(tick_length(clock, &shift)),
        .flags = PVCLOCK_STABLE,
    };

    page.shift = shift;
    if (env->system_time_msr & KVM_MSR_ENABLED) {
        write_page(env->system_time_msr & ~1ULL, &page, sizeof(page));
    }
}

void cp_pvclock_publish(const CpPvclock *clock, CPUX86State *env)
{
    uint8_t preempted = 0;

    write_time(clock, env);
    /* KVM set this as the vCPU stopped, and would clear it as it starts. */
    if (env->steal_time_msr & KVM_MSR_ENABLED) {
        cpu_physical_memory_write((env->steal_time_msr & KVM_STEAL_VALID_BITS) +
                                  offsetof(struct kvm_steal_time, preempted),
                                  &preempted, sizeof(preempted));
    }
}

void cp_pvclock_wrmsr(const CpPvclock *clock, uint64_t tsc, CPUX86State *env,
                      uint32_t msr, uint64_t value)
{
    if (msr == MSR_KVM_SYSTEM_TIME || msr == MSR_KVM_SYSTEM_TIME_NEW) {
        env->system_time_msr = value;
        write_time(clock, env);
    } else if (msr == MSR_KVM_WALL_CLOCK || msr == MSR_KVM_WALL_CLOCK_NEW) {
        uint64_t boot = qemu_clock_get_ns(QEMU_CLOCK_HOST) -
                        cp_pvclock_ns(clock, tsc);
        WallPage page = {
            .seconds = cpu_to_le32(boot / NANOSECONDS_PER_SECOND),
            .ns = cpu_to_le32(boot % NANOSECONDS_PER_SECOND),
        };

        env->wall_clock_msr = value;
        write_page(value, &page, sizeof(page));
    } else if (msr == MSR_KVM_STEAL_TIME) {
        /* A page that the guest has taken back must not be written later. */
        env->steal_time_msr = value;
    } else if (msr == MSR_KVM_PV_EOI_EN) {
        env->pv_eoi_en_msr = value;
    } else if (msr == MSR_KVM_ASYNC_PF_EN) {
        env->async_pf_en_msr = value;
    }
}

/* KVM rewrites the wall clock's page whenever its MSR is set, even by us. */
void cp_pvclock_post_init(void)
{
    g_autoptr(GArray) pages = g_array_new(false, false, sizeof(WallPage));
    WallPage page;
    CPUState *cs;
    unsigned i = 0;

    CPU_FOREACH(cs) {
        if (cpu_env(cs)->wall_clock_msr) {
            cpu_physical_memory_read(cpu_env(cs)->wall_clock_msr, &page,
                                     sizeof(page));
            g_array_append_val(pages, page);
        }
    }
    cpu_synchronize_all_post_init();
    CPU_FOREACH(cs) {
        if (cpu_env(cs)->wall_clock_msr) {
            cpu_physical_memory_write(cpu_env(cs)->wall_clock_msr,
                                      &g_array_index(pages, WallPage, i++),
                                      sizeof(page));
        }
    }
}
