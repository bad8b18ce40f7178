/*
 * What migration leaves out of a RISC-V vCPU
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/engine/vm.h"
#include "cp/target/virt/virt.h"
#include "cpu.h"
#include "migration/cpu.h"
#include "pmu.h"

#define FIRST_EVENT_COUNTER 3

static const VMStateDescription vmstate_event_counter = {
    .name = "checkpoint/cpu/event-counter",
    .fields = (const VMStateField[]) {
        VMSTATE_UINTTL(irq_overflow_left, PMUCTRState),
        VMSTATE_END_OF_LIST()
    },
};

static const VMStateDescription vmstate_fixed_counter = {
    .name = "checkpoint/cpu/fixed-counter",
    .fields = (const VMStateField[]) {
        VMSTATE_UINT64_ARRAY(counter, PMUFixedCtrState, 4),
        VMSTATE_UINT64_ARRAY(counter_prev, PMUFixedCtrState, 4),
        VMSTATE_UINT64_ARRAY(counter_virt, PMUFixedCtrState, 2),
        VMSTATE_UINT64_ARRAY(counter_virt_prev, PMUFixedCtrState, 2),
        VMSTATE_END_OF_LIST()
    },
};

static bool has_overflow_timer(void *cpu, int version_id)
{
    return RISCV_CPU(cpu)->pmu_timer;
}

static bool has_triggers(void *cpu, int version_id)
{
    return RISCV_CPU(cpu)->cfg.debug;
}

/* QEMU looks events up in a table, which only a write to a register fills. */
static void find_events(RISCVCPU *cpu)
{
    g_hash_table_remove_all(cpu->pmu_event_ctr_map);
    for (int i = FIRST_EVENT_COUNTER; i < RV_MAX_MHPMEVENTS; i++) {
        if (cpu->env.mhpmevent_val[i]) {
            riscv_pmu_update_event_map(&cpu->env, cpu->env.mhpmevent_val[i], i);
        }
    }
}

/* Likewise, only a write makes a trigger one of QEMU's breakpoints. */
static void arm_triggers(RISCVCPU *cpu)
{
    CPURISCVState *env = &cpu->env;
    target_ulong selected = env->trigger_cur;

    cpu_breakpoint_remove_all(CPU(cpu), BP_CPU);
    cpu_watchpoint_remove_all(CPU(cpu), BP_CPU);
    for (int i = 0; i < RV_MAX_TRIGGERS; i++) {
        target_ulong control = env->tdata1[i];
        int type = extract64(control, 60, 4);

        env->cpu_breakpoint[i] = NULL;
        env->cpu_watchpoint[i] = NULL;
        if (type == TRIGGER_TYPE_AD_MATCH || type == TRIGGER_TYPE_AD_MATCH6) {
            env->trigger_cur = i;
            env->tdata1[i] = 0;
            tdata_csr_write(env, TDATA1, control);
        }
    }
    env->trigger_cur = selected;
}

static int cpu_post_load(void *opaque, int version_id)
{
    RISCVCPU *cpu = opaque;

    if (cpu->pmu_event_ctr_map) {
        find_events(cpu);
    }
    if (cpu->cfg.debug) {
        arm_triggers(cpu);
    }
    return 0;
}

const VMStateDescription vmstate_cp_cpu = {
    .name = "checkpoint/cpu",
    .version_id = 1,
    .minimum_version_id = 1,
    .pre_load = cp_cpu_pre_load,
    .post_load = cpu_post_load,
    .fields = (const VMStateField[]) {
        /* The rest of an exception in flight */
        VMSTATE_UINTTL(env.bins, RISCVCPU),
        VMSTATE_UINTTL(env.excp_uw2, RISCVCPU),
        VMSTATE_UINTTL(env.sw_check_code, RISCVCPU),
        VMSTATE_BOOL(env.two_stage_lookup, RISCVCPU),
        VMSTATE_BOOL(env.two_stage_indirect_lookup, RISCVCPU),

        /* Interrupt lines */
        VMSTATE_BOOL(env.external_seip, RISCVCPU),
        VMSTATE_BOOL(env.software_seip, RISCVCPU),
        VMSTATE_BOOL(env.vstime_irq, RISCVCPU),
        VMSTATE_UINTTL(env.rnmip, RISCVCPU),
        VMSTATE_UINTTL(env.mnscratch, RISCVCPU),
        VMSTATE_UINTTL(env.mnepc, RISCVCPU),
        VMSTATE_UINTTL(env.mncause, RISCVCPU),
        VMSTATE_UINTTL(env.mnstatus, RISCVCPU),

        /* Performance counters */
        VMSTATE_UINTTL(env.mcyclecfg, RISCVCPU),
        VMSTATE_UINTTL(env.minstretcfg, RISCVCPU),
        VMSTATE_STRUCT_ARRAY(env.pmu_ctrs, RISCVCPU, RV_MAX_MHPMCOUNTERS, 0,
                             vmstate_event_counter, PMUCTRState),
        VMSTATE_STRUCT_ARRAY(env.pmu_fixed_ctrs, RISCVCPU, 2, 0,
                             vmstate_fixed_counter, PMUFixedCtrState),
        VMSTATE_TIMER_PTR_TEST(pmu_timer, RISCVCPU, has_overflow_timer),

        /* Triggers */
        VMSTATE_UINTTL(env.mcontext, RISCVCPU),
        VMSTATE_INT64(env.last_icount, RISCVCPU),
        VMSTATE_BOOL(env.itrigger_enabled, RISCVCPU),
        VMSTATE_TIMER_PTR_TEST(env.itrigger_timer[0], RISCVCPU, has_triggers),
        VMSTATE_TIMER_PTR_TEST(env.itrigger_timer[1], RISCVCPU, has_triggers),
        VMSTATE_END_OF_LIST()
    },
    .subsections = (const VMStateDescription * const []) {
        &vmstate_cp_guest_requests, NULL
    }
};
QEMU_BUILD_BUG_ON(RV_MAX_TRIGGERS != 2);

/* A load gets the rest right, and sets up the triggers' pointers. */
void cp_cpu_list_parts(CPUState *cpu, QEMUIOVector *parts)
{
    CPURISCVState *env = cpu_env(cpu);

    cp_add_part(parts, env, env->cpu_breakpoint);
}
