/*
 * What migration leaves out of an Arm vCPU
 *
 * That includes how it boots.  QEMU works that out from -kernel, which a
 * machine that is rebuilt from a store does not have.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/engine/vm.h"
#include "cp/target/virt/virt.h"
#include "cpu.h"
#include "hw/arm/linux-boot-if.h"
#include "hw/arm/virt.h"
#include "migration/vmstate.h"

typedef struct Boot {
    ARMCPU *parent;
    bool direct; /* into a kernel, without firmware */
    bool is_linux;
    bool start_powered_off;
    uint8_t endianness;
    uint64_t entry;
} Boot;

static int boot_pre_save(void *opaque)
{
    const struct arm_boot_info *info = &VIRT_MACHINE(current_machine)->bootinfo;
    Boot *boot = opaque;

    *boot = (Boot) {
        .parent = boot->parent,
        .direct = boot->parent->env.boot_info,
        .is_linux = info->is_linux,
        .start_powered_off = CPU(boot->parent)->start_powered_off,
        .endianness = info->endianness,
        .entry = info->entry,
    };
    return 0;
}

static int boot_post_load(void *opaque, int version_id)
{
    VirtMachineState *vms = VIRT_MACHINE(current_machine);
    struct arm_boot_info *info = &vms->bootinfo;
    const Boot *boot = opaque;

    if (boot->endianness > ARM_ENDIANNESS_BE32) {
        return -EINVAL;
    }
    /* Without firmware, the interrupt controller resets as Linux needs it. */
    if (boot->is_linux && !info->is_linux) {
        ARM_LINUX_BOOT_IF_GET_CLASS(vms->gic)->arm_linux_init(
            ARM_LINUX_BOOT_IF(vms->gic), false);
    }
    boot->parent->env.boot_info = boot->direct ? info : NULL;
    CPU(boot->parent)->start_powered_off = boot->start_powered_off;
    info->is_linux = boot->is_linux;
    info->endianness = boot->endianness;
    info->entry = boot->entry;
    return 0;
}

static const VMStateDescription vmstate_boot = {
    .name = "checkpoint/cpu/boot",
    .pre_save = boot_pre_save,
    .post_load = boot_post_load,
    .fields = (const VMStateField[]) {
        VMSTATE_BOOL(direct, Boot),
        VMSTATE_BOOL(is_linux, Boot),
        VMSTATE_BOOL(start_powered_off, Boot),
        VMSTATE_UINT8(endianness, Boot),
        VMSTATE_UINT64(entry, Boot),
        VMSTATE_END_OF_LIST()
    },
};

static int cpu_post_load(void *opaque, int version_id)
{
    const CPUARMState *env = &ARM_CPU(opaque)->env;

    return env->exception.target_el < ARRAY_SIZE(env->elr_el) ? 0 : -EINVAL;
}

const VMStateDescription vmstate_cp_cpu = {
    .name = "checkpoint/cpu",
    .version_id = 1,
    .minimum_version_id = 1,
    .pre_load = cp_cpu_pre_load,
    .post_load = cpu_post_load,
    .fields = (const VMStateField[]) {
        /*
         * Loading the timers' registers can reach the interrupt controller
         * before that is loaded, and it then lowers these lines.
         */
        VMSTATE_UINT32(parent_obj.interrupt_request, ARMCPU),
        VMSTATE_UINT32(env.irq_line_state, ARMCPU),
        /* The "cpu" section has an exception in flight, but not its target. */
        VMSTATE_UINT32(env.exception.target_el, ARMCPU),
        /* It has only the first two of these. */
        VMSTATE_TIMER_PTR_ARRAY(gt_timer, ARMCPU, NUM_GTIMERS),
        VMSTATE_UINT32(psci_conduit, ARMCPU),
        VMSTATE_WITH_TMP(ARMCPU, Boot, vmstate_boot),
        VMSTATE_END_OF_LIST()
    },
    .subsections = (const VMStateDescription * const []) {
        &vmstate_cp_guest_requests, NULL
    }
};

/* A load gets the rest right, and sets up the debug registers' pointers. */
void cp_cpu_list_parts(CPUState *cpu, QEMUIOVector *parts)
{
    CPUARMState *env = cpu_env(cpu);

    cp_add_part(parts, env, env->cpu_breakpoint);
}
