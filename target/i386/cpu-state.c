/*
 * Making one accelerator's CPU state fit for the other
 *
 * KVM and TCG save the same sections, but each maintains only the fields that
 * it needs.  Our section is loaded after them all, and fills in the rest.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <linux/kvm.h>
#include "checkpoint/hooks.h"
#include "cp/checkpoint/engine/vm.h"
#include "hw/i386/apic_internal.h"
#include "hw/intc/i8259.h"
#include "hw/timer/i8254_internal.h"
#include "kvm/hyperv.h"
#include "qemu/error-report.h"
#include "qemu/timer.h"
#include "system/kvm.h"
#include "x86.h"

#define FIRST_INTERRUPT_VECTOR 32

/* Which accelerator, and which kind of APIC, the vCPU was saved under */
typedef struct Origin {
    X86CPU *parent;
    bool kvm;
    bool kernel_apic;
    bool irq_shadow; /* interrupts wait for one more instruction */
} Origin;

/* An event that KVM had accepted but not yet delivered must come first. */
static void events_to_tcg(X86CPU *cpu)
{
    CPUX86State *env = &cpu->env;
    CPUState *cs = CPU(cpu);

    if (env->exception_nr >= 0 || env->interrupt_injected >= 0) {
        cs->exception_index = (uint8_t)(env->exception_nr >= 0
                                        ? env->exception_nr
                                        : env->interrupt_injected);
        env->exception_is_int = false;
        cs->halted = false;
    }
    if (env->nmi_injected) {
        env->hflags2 &= ~HF2_NMI_MASK;
    }
    if (env->nmi_injected || env->nmi_pending) {
        cs->interrupt_request |= CPU_INTERRUPT_NMI;
    }
    env->exception_nr = env->interrupt_injected = -1;
    env->exception_injected = env->exception_pending = false;
    env->nmi_injected = env->nmi_pending = false;
}

static void events_to_kvm(X86CPU *cpu)
{
    /* #DF, #TS, #NP, #SS, #GP, #PF and #AC push an error code. */
    static const uint32_t with_error_code = 0x27d00;
    CPUX86State *env = &cpu->env;
    CPUState *cs = CPU(cpu);
    int vector = cs->exception_index;

    if (vector >= FIRST_INTERRUPT_VECTOR && vector <= UINT8_MAX) {
        env->interrupt_injected = vector;
        env->soft_interrupt = false;
    } else if (vector >= 0 && vector < FIRST_INTERRUPT_VECTOR) {
        env->exception_nr = vector;
        env->exception_injected = true;
        env->has_error_code = (env->cr[0] & CR0_PE_MASK) &&
                              (with_error_code >> vector & 1);
    }
    cs->exception_index = -1;
    env->nmi_pending = !!(cs->interrupt_request & CPU_INTERRUPT_NMI);
    cs->interrupt_request &= ~CPU_INTERRUPT_NMI;
}

static void registers_to_tcg(CPUX86State *env)
{
    /* These recompute the hflags that TCG translates code under. */
    cpu_x86_update_cr4(env, env->cr[4]);
    cpu_load_efer(env, env->efer);
    /* TCG's I/O permission check wants the type that LTR found. */
    env->tr.flags &= ~DESC_TSS_BUSY_MASK;
    env->fpcs = env->fpds = 0;
}

static void registers_to_kvm(CPUX86State *env)
{
    /* TCG does not track which state is in use; KVM would reset the rest. */
    env->xstate_bv |= env->xcr0 | XSTATE_FP_MASK | XSTATE_SSE_MASK;

    /* VMX refuses to enter a guest without these bits. */
    env->tr.flags |= DESC_TSS_BUSY_MASK;
    for (int i = 0; i < ARRAY_SIZE(env->segs); i++) {
        if (env->segs[i].flags & DESC_P_MASK) {
            env->segs[i].flags |= DESC_A_MASK;
        }
    }
}

/* KVM does not say how far the PIT's first channel has counted. */
static void restart_pit(int64_t now)
{
    Object *obj = object_resolve_path_type("", TYPE_PIT_COMMON, NULL);
    PITChannelState *channel;

    if (obj) {
        channel = &PIT_COMMON(obj)->channels[0];
        channel->count_load_time = now;
        channel->next_transition_time = pit_get_next_transition_time(channel,
                                                                     now);
        PIT_COMMON_GET_CLASS(obj)->post_load(PIT_COMMON(obj));
    }
}

static bool pic_interrupts(CPUState *cs, APICCommonState *apic)
{
    return cs == first_cpu && isa_pic && pic_get_output(isa_pic) &&
           apic_accept_pic_intr(DEVICE(apic));
}

static void resume_apic_timer(APICCommonState *apic, int64_t now)
{
    uint32_t count = cp_apic_loaded_count(apic);
    int64_t counted = apic->initial_count - count;
    int shift = apic->count_shift & 7;

    if (count) {
        apic->initial_count_load_time = now - (counted << shift);
        apic_next_timer(apic, now);
    } else if (apic->timer_expiry != -1 &&
               !(apic->lvt[APIC_LVT_TIMER] & APIC_LVT_TIMER_PERIODIC)) {
        /*
         * KVM does not say whether it has raised the interrupt of a timer that
         * has run out.  Guests bear a second tick, but may wait for ever on a
         * lost one.
         */
        apic->initial_count_load_time = now - ((counted + 1) << shift);
        apic->timer_expiry = apic->next_time = now;
    }
    APIC_COMMON_GET_CLASS(apic)->post_load(apic);
}

static void apic_from_kernel(X86CPU *cpu, APICCommonState *apic)
{
    int64_t now = qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL);
    CPUState *cs = CPU(cpu);

    if (cpu->env.mp_state == KVM_MP_STATE_UNINITIALIZED ||
        cpu->env.mp_state == KVM_MP_STATE_INIT_RECEIVED) {
        apic->wait_for_sipi = cs->halted = true;
    }
    resume_apic_timer(apic, now);

    /*
     * Have the vCPU look at what is pending.  Set only one flag: with POLL too,
     * it would run a block of code before it takes the PIC's interrupt.
     */
    cs->interrupt_request |= pic_interrupts(cs, apic) ? CPU_INTERRUPT_HARD
                                                      : CPU_INTERRUPT_POLL;
    if (cs == first_cpu) {
        restart_pit(now);
    }
}

static void apic_to_kernel(X86CPU *cpu, APICCommonState *apic)
{
    CPUState *cs = CPU(cpu);

    if (apic->wait_for_sipi && (cs->interrupt_request & CPU_INTERRUPT_SIPI)) {
        cpu->env.mp_state = KVM_MP_STATE_SIPI_RECEIVED;
        cpu->env.sipi_vector = apic->sipi_vector;
    } else if (cs->halted) {
        cpu->env.mp_state = apic->wait_for_sipi ? KVM_MP_STATE_INIT_RECEIVED
                                                : KVM_MP_STATE_HALTED;
    } else {
        cpu->env.mp_state = KVM_MP_STATE_RUNNABLE;
    }
    apic->wait_for_sipi = false;
    cs->interrupt_request &= ~(CPU_INTERRUPT_HARD | CPU_INTERRUPT_POLL |
                               CPU_INTERRUPT_SIPI);
}

/*
 * QEMU neither reads nor writes KVM's interrupt shadow, which follows STI and
 * MOV SS.  A load passes it on in TCG's flag.
 */
static bool get_irq_shadow(CPUState *cs)
{
    struct kvm_vcpu_events events = {};

    kvm_vcpu_ioctl(cs, KVM_GET_VCPU_EVENTS, &events);
    return events.interrupt.shadow;
}

static void put_irq_shadow(CPUState *cs)
{
    CPUX86State *env = cpu_env(cs);
    struct kvm_vcpu_events events;
    bool wanted = env->hflags & HF_INHIBIT_IRQ_MASK;
    /* VMX accepts the shadow of STI only with interrupts enabled. */
    int kind = env->eflags & IF_MASK ? KVM_X86_SHADOW_INT_STI
                                     : KVM_X86_SHADOW_INT_MOV_SS;

    env->hflags &= ~HF_INHIBIT_IRQ_MASK;
    if (kvm_vcpu_ioctl(cs, KVM_GET_VCPU_EVENTS, &events) < 0 ||
        (!wanted && !events.interrupt.shadow)) {
        return;
    }
    /* VMX refuses a shadow while an event is being injected. */
    wanted &= !events.interrupt.injected && !events.nmi.injected;
    events.interrupt.shadow = wanted ? kind : 0;
    events.flags &= KVM_VCPUEVENT_VALID_PAYLOAD;
    events.flags |= KVM_VCPUEVENT_VALID_SHADOW;
    kvm_vcpu_ioctl(cs, KVM_SET_VCPU_EVENTS, &events);
}

/* An INIT or a SIPI waits in a vCPU's state, and is saved with that. */
void cp_cpu_finish_work(void)
{
}

/* Loading a state without Hyper-V's SynIC would leave its old pages mapped. */
void cp_cpu_rolled_back(void)
{
    CPUState *cs;

    CPU_FOREACH(cs) {
        if (hyperv_feat_enabled(X86_CPU(cs), HYPERV_FEAT_SYNIC)) {
            hyperv_x86_synic_update(X86_CPU(cs));
        }
    }
}

void cp_cpu_put_loaded(void)
{
    CPUState *cs;

    cp_apic_forget_counts();
    cp_pvclock_post_init();
    CPU_FOREACH(cs) {
        if (kvm_enabled()) {
            put_irq_shadow(cs);
        }
    }
}

static int origin_pre_load(void *opaque)
{
    Origin *origin = opaque;

    origin->irq_shadow = false;
    return 0;
}

static int origin_pre_save(void *opaque)
{
    Origin *origin = opaque;

    origin->kvm = kvm_enabled();
    origin->kernel_apic = kvm_irqchip_in_kernel();
    origin->irq_shadow = kvm_enabled() && get_irq_shadow(CPU(origin->parent));
    return 0;
}

static int origin_post_load(void *opaque, int version_id)
{
    Origin *origin = opaque;
    X86CPU *cpu = origin->parent;
    APICCommonState *apic = APIC_COMMON(cpu->apic_state);

    if (origin->irq_shadow) {
        cpu->env.hflags |= HF_INHIBIT_IRQ_MASK;
    }
    if (origin->kvm != kvm_enabled()) {
        if (cpu->env.efer & MSR_EFER_SVME) {
            error_report("A guest that uses SVM cannot move between KVM and "
                         "TCG");
            return -EINVAL;
        }
        if (origin->kvm) {
            registers_to_tcg(&cpu->env);
            events_to_tcg(cpu);
        } else {
            registers_to_kvm(&cpu->env);
            events_to_kvm(cpu);
        }
    }
    if (apic && origin->kernel_apic && !kvm_irqchip_in_kernel()) {
        apic_from_kernel(cpu, apic);
    } else if (apic && !origin->kernel_apic && kvm_irqchip_in_kernel()) {
        apic_to_kernel(cpu, apic);
    }
    cp_clock_load_cpu(cpu, origin->kvm);
    return 0;
}

static bool shadow_needed(void *opaque)
{
    Origin *origin = opaque;

    return origin->irq_shadow;
}

static const VMStateDescription vmstate_shadow = {
    .name = "checkpoint/cpu/origin/shadow",
    .needed = shadow_needed,
    .fields = (const VMStateField[]) {
        VMSTATE_BOOL(irq_shadow, Origin),
        VMSTATE_END_OF_LIST()
    }
};

static const VMStateDescription vmstate_origin = {
    .name = "checkpoint/cpu/origin",
    .pre_save = origin_pre_save,
    .pre_load = origin_pre_load,
    .post_load = origin_post_load,
    .fields = (const VMStateField[]) {
        VMSTATE_BOOL(kvm, Origin),
        VMSTATE_BOOL(kernel_apic, Origin),
        VMSTATE_END_OF_LIST()
    },
    .subsections = (const VMStateDescription * const []) {
        &vmstate_shadow, NULL
    }
};

static bool x87_needed(void *cpu)
{
    return tcg_enabled();
}

/* TCG's FNSTENV shows these, and the "cpu" section has only their offsets. */
static const VMStateDescription vmstate_x87 = {
    .name = "checkpoint/cpu/x87",
    .needed = x87_needed,
    .fields = (const VMStateField[]) {
        VMSTATE_UINT16(env.fpcs, X86CPU),
        VMSTATE_UINT16(env.fpds, X86CPU),
        VMSTATE_END_OF_LIST()
    }
};

void cp_cpu_drop_new_fp_flags(void)
{
    CPUState *cs;

    CPU_FOREACH(cs) {
        update_mxcsr_status(cpu_env(cs));
    }
}

const VMStateDescription vmstate_cp_cpu = {
    .name = "checkpoint/cpu",
    .version_id = 1,
    .minimum_version_id = 1,
    .pre_load = cp_cpu_pre_load,
    .fields = (const VMStateField[]) {
        /* The "cpu" section has an exception in flight, but not its code. */
        VMSTATE_INT32(env.error_code, X86CPU),
        VMSTATE_WITH_TMP(X86CPU, Origin, vmstate_origin),
        VMSTATE_END_OF_LIST()
    },
    .subsections = (const VMStateDescription * const []) {
        &vmstate_cp_guest_requests, &vmstate_x87, NULL
    }
};
