/*
 * Stopping where the registers are those of a checkpoint
 *
 * Code is generated before the instruction at the checkpoint's address.  It
 * tests a few registers, and calls the full comparison only if they agree.  The
 * few are learnt: whenever calls have been in vain too often, the register that
 * was wrong most often joins them.
 *
 * Of several vCPUs, those that were busy are followed.  One that arrives is
 * parked there, as if halted, until the others have arrived too.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/engine/vm.h"
#include "cpu.h"
#include "exec/exec-all.h"
#include "exec/translation-block.h"
#include "exec/translator.h"
#include "tcg/tcg-op.h"
#include "internal.h"

#define HELPER_H "cp/checkpoint/sim/helper.h"
#include "exec/helper-proto.h.inc"
#include "exec/helper-gen.h.inc"
#include "exec/helper-info.c.inc"
#undef HELPER_H

/* Calls in vain, after which one more register is tested inline. */
#define LEARN_AFTER 256

typedef struct Goal {
    CPUState *cpu;
    const CpVcpu *end;
    bool followed; /* its code is tested for the checkpoint's registers */
    bool parked;
    bool released; /* it was parked in vain, and has to pass the address once */

    int filter[CP_VCPU_REGS]; /* the registers that are tested inline */
    int filters;
    unsigned wrong[CP_VCPU_REGS];
    unsigned in_vain;
} Goal;

static struct {
    Goal *all;
    int count;
    bool asleep; /* every vCPU of the checkpoint is halted */
    bool instant; /* no time has passed since the checkpoint before */
    CpMatch *match;
    int64_t *repeats; /* if they are to be counted */
    double agreement;
} goals;

#define FOR_EACH_GOAL(goal) \
    for (Goal *goal = goals.all; goal < goals.all + goals.count; goal++)

void cp_goal_set(CpRun *run, bool count_repeats)
{
    bool any_busy = false;
    Goal *first = NULL;
    CPUState *cpu;

    goals.all = g_new0(Goal, cp_vm_cpus());
    goals.agreement = -1;
    goals.instant = run->to->guest_ns == run->from->guest_ns;
    goals.repeats = count_repeats ? &run->repeats : NULL;
    CPU_FOREACH(cpu) {
        const CpVcpu *start = &run->start[goals.count];
        const CpVcpu *end = &run->end[goals.count];
        /* One that spins has the same registers before and after. */
        bool busy = !end->halted &&
                    memcmp(start->regs, end->regs, sizeof(end->regs));

        goals.all[goals.count++] = (Goal) {
            .cpu = cpu, .end = end, .followed = busy,
        };
        any_busy |= busy;
    }
    FOR_EACH_GOAL(goal) {
        goal->followed |= !any_busy && !goal->end->halted;
        if (goal->followed && !first) {
            first = goal;
        }
    }
    goals.asleep = !first;
    first = first ?: goals.all;
    goals.match = cp_match_new(run, first->cpu, first->end);
}

/* Awake, with unchanged registers: it has spun, or the host never ran it. */
bool cp_goal_doubtful(void)
{
    FOR_EACH_GOAL(goal) {
        if (!goal->followed && !goal->end->halted) {
            return true;
        }
    }
    return false;
}

bool cp_goal_asleep(void)
{
    return goals.asleep;
}

static void release(void)
{
    FOR_EACH_GOAL(goal) {
        if (goal->parked && goal->cpu->halted) {
            goal->cpu->halted = false;
            goal->released = true;
        }
        goal->parked = false;
    }
}

void cp_goal_clear(void)
{
    release();
    g_clear_pointer(&goals.match, cp_match_free);
    g_clear_pointer(&goals.all, g_free);
    goals.count = 0;
    goals.repeats = NULL;
}

/* Inside a block, the vCPU's own pc is out of date. */
static bool has_registers(const Goal *goal, uint64_t pc)
{
    const CpVcpu *end = goal->end;

    return pc == end->pc &&
           !memcmp(cp_vcpu_regs(goal->cpu), end->regs, sizeof(end->regs)) &&
           !((cp_vcpu_mode(goal->cpu) ^ end->mmu.mode) & CP_MODE_PRIVILEGE);
}

static bool has_the_rest(const Goal *goal)
{
    CpVcpu now = cp_vcpu_get(goal->cpu);

    return now.flags == goal->end->flags &&
           now.mmu.page_table == goal->end->mmu.page_table &&
           now.vectors == goal->end->vectors;
}

/*
 * A guest that has taken no input must agree in everything.  Any other has
 * times in its memory, and has been scheduled differently.
 */
static double agreement(void)
{
    bool may_differ = cp_guest_took_input || goals.count > 1;
    bool same = cp_match_all(goals.match);

    FOR_EACH_GOAL(goal) {
        same = same && (!goal->followed || has_the_rest(goal));
    }
    if (same) {
        return 1;
    }
    return may_differ ? cp_match_most(goals.match) : -1;
}

static bool has_arrived(const Goal *goal)
{
    vaddr pc = goal->cpu->cc->get_pc(goal->cpu);

    if (!goal->followed && !goal->end->halted) {
        return true;
    }
    /* An interrupt that is due would come before the test in the code. */
    if (goals.instant && has_registers(goal, pc)) {
        return true;
    }
    /* It is halted or parked.  One that KVM had just woken is halted here. */
    if (!goal->cpu->halted) {
        return false;
    }
    /* Skip the registers: in an unstarted vCPU, they vary by accelerator. */
    if (!goal->followed && (!goals.asleep || goal != goals.all)) {
        return true;
    }
    return has_registers(goal, pc);
}

double cp_goal_met(void)
{
    if (goals.agreement >= 0) {
        return goals.agreement;
    }
    FOR_EACH_GOAL(goal) {
        if (!has_arrived(goal)) {
            return -1;
        }
    }
    goals.agreement = agreement();
    if (goals.agreement < 0) {
        release();
    }
    return goals.agreement;
}

static void learn(Goal *goal, const uint64_t *regs)
{
    int worst = 0;

    for (int i = 0; i < CP_VCPU_REGS; i++) {
        goal->wrong[i] += regs[i] != goal->end->regs[i];
        worst = goal->wrong[i] > goal->wrong[worst] ? i : worst;
    }
    if (++goal->in_vain == LEARN_AFTER) {
        if (goal->wrong[worst]) {
            goal->filter[goal->filters++] = worst;
        }
        memset(goal->wrong, 0, sizeof(goal->wrong));
        goal->in_vain = 0;
    }
}

void HELPER(cp_goal)(CPUArchState *env, uint32_t index, uint32_t filters)
{
    Goal *goal = index < goals.count ? &goals.all[index] : NULL;
    CPUState *cpu = env_cpu(env);
    uint64_t pc;

    /* Translated code outlives its run. */
    if (!goal) {
        return;
    }
    /* Retranslate the block with the new filters, but test this pass too. */
    if (filters < goal->filters) {
        tb_phys_invalidate(tcg_tb_lookup(GETPC()), -1);
    }
    pc = goal->end->pc;
    /* A PC-relative block runs at any address with the same page offset. */
    if (tcg_cflags_has(cpu, CF_PCREL)) {
        pc = deposit64(cpu->cc->get_pc(cpu), 0, TARGET_PAGE_BITS, pc);
    }
    if (cpu != goal->cpu || !has_registers(goal, pc)) {
        /* A block with fewer filters would teach us the same register again. */
        if (filters == goal->filters) {
            learn(goal, cp_vcpu_regs(cpu));
        }
        return;
    }
    if (goal->released) {
        goal->released = false;
        return;
    }
    if (goals.count > 1) {
        cpu->halted = goal->parked = true;
        /*
         * Some CPUs wake even for an interrupt that is masked.  One that parked
         * again each time would keep the others' timers from ever being due.
         */
        goal->released = cpu_has_work(cpu);
    } else {
        goals.agreement = agreement();
        if (goals.agreement < 0) {
            return;
        }
    }
    /* Plugins have not seen the instruction yet. */
    cp_plugins_skip_undo();
    cpu->exception_index = EXCP_INTERRUPT;
    cpu_loop_exit_restore(cpu, GETPC());
}

static void translate_test(const Goal *goal)
{
    TCGLabel *skip = gen_new_label();

    for (int i = 0; i < goal->filters; i++) {
        int reg = goal->filter[i];

        tcg_gen_brcondi_i64(TCG_COND_NE, cp_vcpu_reg_global(goal->cpu, reg),
                            goal->end->regs[reg], skip);
    }
    gen_helper_cp_goal(tcg_env, tcg_constant_i32(goal - goals.all),
                       tcg_constant_i32(goal->filters));
    gen_set_label(skip);
}

static void translate_repeat(DisasContextBase *db)
{
    TCGv_i64 count;

    if (db->num_insns == 1 && cp_tb_repeats_insn(db->tb->flags)) {
        count = tcg_temp_new_i64();
        tcg_gen_ld_i64(count, tcg_constant_ptr(goals.repeats), 0);
        tcg_gen_addi_i64(count, count, 1);
        tcg_gen_st_i64(count, tcg_constant_ptr(goals.repeats), 0);
    }
}

void cp_goal_translate(DisasContextBase *db)
{
    uint32_t cflags = tb_cflags(db->tb);
    vaddr mask = cflags & CF_PCREL ? ~TARGET_PAGE_MASK : -1;

    FOR_EACH_GOAL(goal) {
        /* An instruction that is run again for its I/O has been tested. */
        if (goal->followed && !((db->pc_next ^ goal->end->pc) & mask) &&
            !(cflags & CF_MEMI_ONLY)) {
            translate_test(goal);
        }
    }
    if (goals.repeats && !(cflags & CF_MEMI_ONLY)) {
        translate_repeat(db);
    }
}
