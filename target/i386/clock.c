/*
 * The guest's clocks across a load
 *
 * A guest has three: QEMU's virtual clock, which drives the timers; the TSC;
 * and kvmclock.  Each accelerator, and -icount, derives them differently, so a
 * checkpoint records what they read and the rate of the TSC, and a load makes
 * them go on from there.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/exports.h"
#include "checkpoint/hooks.h"
#include "cp/accel/timers.h"
#include "migration/vmstate.h"
#include "qemu/timer.h"
#include "system/cpu-timers.h"
#include "system/kvm.h"
#include "system/reset.h"
#include "system/runstate.h"
#include "system/tcg.h"
#include "x86.h"

#define ICOUNT_TSC_KHZ 1000000
/* Rates closer than one part in this many are the same, as they are to KVM. */
#define RATE_TOLERANCE 4000

/* The clocks at one instant */
typedef struct Reading {
    int64_t virtual_ns;
    int64_t ticks; /* cpu_get_ticks() */
    CpPvclock pv;
    bool tsc_is_ticks; /* as in plain TCG */
} Reading;

/* What vmstate_cp_clock saves from and loads into */
static Reading section;
void *const cp_clock_opaque = &section;

/* These change only while the vCPUs are stopped. */
static struct {
    Reading loaded;
    bool emulating; /* under TCG: the TSC and kvmclock follow from @loaded */
    bool emulated_until_reset; /* @emulating as the last reset found it */
    bool resume_pending; /* the VM has not run since the load */
} clocks;

static int64_t start_ticks, start_ns; /* for measuring the host's TSC rate */

struct iovec cp_clock_state(void)
{
    return (struct iovec) { &clocks, sizeof(clocks) };
}

/* A thread may be preempted between two readings; keep the closest pair. */
static void read_host(int64_t *ticks, int64_t *ns)
{
    int64_t best = INT64_MAX;

    for (int i = 0; i < 3; i++) {
        int64_t before = cpu_get_host_ticks();
        int64_t now = get_clock();
        int64_t width = cpu_get_host_ticks() - before;

        if (i == 0 || width < best) {
            best = width;
            *ticks = before;
            *ns = now;
        }
    }
}

static uint32_t host_tsc_khz(void)
{
    int64_t ticks, ns;

    read_host(&ticks, &ns);
    return MAX(1, 1e6 * (ticks - start_ticks) / (ns - start_ns));
}

static bool same_rate(uint32_t a, uint32_t b)
{
    return MAX(a, b) - MIN(a, b) < a / RATE_TOLERANCE;
}

static uint64_t emulated_tsc(int64_t virtual_ns)
{
    return clocks.loaded.pv.tsc +
           muldiv64(virtual_ns - clocks.loaded.virtual_ns,
                    clocks.loaded.pv.tsc_khz, SCALE_MS);
}

bool cp_clock_tsc(uint64_t *tsc)
{
    if (clocks.emulating) {
        *tsc = emulated_tsc(qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL));
    }
    return clocks.emulating;
}

void cp_clock_wrmsr(CPUState *cpu, uint32_t msr, uint64_t value)
{
    CPUX86State *env = cpu_env(cpu);

    if (clocks.emulating) {
        cp_pvclock_wrmsr(&clocks.loaded.pv, cpu_get_tsc(env), env, msr, value);
    }
}

static CpPvclock read_kvm(void)
{
    CpPvclock pv = {
        .ns = cp_kvmclock_get(),
        .tsc_khz = cpu_env(first_cpu)->tsc_khz ?: host_tsc_khz(),
    };
    CPUState *cs;

    /* The TSCs were read in turn; with the highest, none goes backwards. */
    CPU_FOREACH(cs) {
        pv.tsc = MAX(pv.tsc, cpu_env(cs)->tsc - cpu_env(cs)->tsc_adjust);
    }
    return pv;
}

static int clock_pre_save(void *opaque)
{
    Reading *r = opaque;

    *r = (Reading) {
        .virtual_ns = qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL),
        .ticks = cpu_get_ticks(),
    };
    if (kvm_enabled()) {
        r->pv = read_kvm();
    } else if (clocks.emulating) {
        r->pv.tsc = emulated_tsc(r->virtual_ns);
        r->pv.ns = cp_pvclock_ns(&clocks.loaded.pv, r->pv.tsc);
        r->pv.tsc_khz = clocks.loaded.pv.tsc_khz;
    } else {
        r->tsc_is_ticks = !icount_enabled();
        r->pv.tsc = r->tsc_is_ticks ? r->ticks : r->virtual_ns;
        r->pv.ns = r->virtual_ns;
        r->pv.tsc_khz = r->tsc_is_ticks ? host_tsc_khz() : ICOUNT_TSC_KHZ;
    }
    return 0;
}

static int clock_pre_load(void *opaque)
{
    cp_apic_forget_counts();
    return 0;
}

static int clock_post_load(void *opaque, int version_id)
{
    Reading *r = opaque;

    if (!r->pv.tsc_khz || r->virtual_ns < 0) {
        return -EINVAL;
    }
    cp_timers_set(r->virtual_ns, r->ticks);
    if (kvm_enabled()) {
        cp_kvmclock_set(r->pv.ns);
    }
    clocks.loaded = *r;
    clocks.resume_pending = true;
    clocks.emulating = tcg_enabled() &&
                       (!r->tsc_is_ticks || icount_enabled() ||
                        !same_rate(r->pv.tsc_khz, host_tsc_khz()));
    return 0;
}

void cp_clock_load_cpu(X86CPU *cpu, bool from_kvm)
{
    const CpPvclock *pv = &clocks.loaded.pv;
    CPUX86State *env = &cpu->env;

    if (!kvm_enabled()) {
        return;
    }
    if (!from_kvm) {
        env->tsc = pv->tsc + env->tsc_adjust;
        if (!env->user_tsc_khz && !same_rate(pv->tsc_khz, env->tsc_khz)) {
            env->tsc_khz = pv->tsc_khz;
        }
    }
    /* KVM's TSC runs on in a stopped VM, so do not fetch it over this one. */
    env->tsc_valid = true;
}

/* Wait for the resume, so that a paused VM's RAM stays as it was saved. */
static void vm_state_changed(void *opaque, bool running, RunState state)
{
    CPUState *cs;

    if (!running || !clocks.resume_pending) {
        return;
    }
    clocks.resume_pending = false;
    if (kvm_enabled()) {
        cp_kvm_set_tsc(clocks.loaded.pv.tsc);
    } else if (clocks.emulating) {
        CPU_FOREACH(cs) {
            cp_pvclock_publish(&clocks.loaded.pv, cpu_env(cs));
        }
    }
}

void cp_clock_take_back(int64_t ns)
{
    cp_timers_take_back(ns, muldiv64(ns, host_tsc_khz(), SCALE_MS));
}

static void clock_reset(void *opaque)
{
    clocks.emulated_until_reset = clocks.emulating;
    clocks.emulating = clocks.resume_pending = false;
}

/* Waking from S3 is a reset too, but the same kernel goes on. */
static void clock_woken(Notifier *notifier, void *reason)
{
    clocks.emulating = clocks.emulated_until_reset;
}

static const VMStateField reading_fields[] = {
    VMSTATE_INT64(virtual_ns, Reading),
    VMSTATE_INT64(ticks, Reading),
    VMSTATE_UINT64(pv.tsc, Reading),
    VMSTATE_UINT64(pv.ns, Reading),
    VMSTATE_UINT32(pv.tsc_khz, Reading),
    VMSTATE_BOOL(tsc_is_ticks, Reading),
    VMSTATE_END_OF_LIST()
};

const VMStateDescription vmstate_cp_clock = {
    .name = "checkpoint/clock",
    .version_id = 1,
    .minimum_version_id = 1,
    .pre_save = clock_pre_save,
    .pre_load = clock_pre_load,
    .post_load = clock_post_load,
    .fields = reading_fields,
    .subsections = (const VMStateDescription * const []) {
        &vmstate_cp_apic_timers, NULL
    }
};

static bool emulation_needed(void *opaque)
{
    return clocks.emulating;
}

static int emulation_post_load(void *opaque, int version_id)
{
    if (!tcg_enabled() || !clocks.loaded.pv.tsc_khz) {
        return -EINVAL;
    }
    clocks.emulating = clocks.resume_pending = true;
    return 0;
}

/* savevm and migration must carry an emulated clock along. */
static const VMStateDescription vmstate_emulation = {
    .name = "cp-clock",
    .version_id = 1,
    .minimum_version_id = 1,
    .needed = emulation_needed,
    .post_load = emulation_post_load,
    .fields = reading_fields,
};

void cp_clock_init(void)
{
    static Notifier woken = { .notify = clock_woken };

    read_host(&start_ticks, &start_ns);
    vmstate_register(NULL, 0, &vmstate_emulation, &clocks.loaded);
    qemu_register_reset(clock_reset, NULL);
    qemu_register_wakeup_notifier(&woken);
    /* After KVM's own handlers, which clear tsc_valid as the VM resumes. */
    qemu_add_vm_change_state_handler_prio(vm_state_changed, NULL, 1);
}
