/*
 * Replaying a stretch: running it in TCG until its landmark
 *
 * To the rest of the replay, a stretch looks like an endless run of
 * instructions, so no timer fires and no interrupt is taken.  An exception
 * stays pending, and ends the vCPU's turn.  Other landmarks are tested by code
 * that is generated before their instruction.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "accel/tcg/cpu-ops.h"
#include "checkpoint/native.h"
#include "checkpoint/sim.h"
#include "cp/accel/timers.h"
#include "cp/checkpoint/replay/replay.h"
#include "cp/target/target.h"
#include "exec/exec-all.h"
#include "exec/translation-block.h"
#include "exec/translator.h"
#include "follow.h"
#include "landmark.h"
#include "ram.h"
#include "system/replay.h"
#include "replay/replay-internal.h"
#include "tcg/tcg-op.h"

#define HELPER_H "cp/target/i386/native/helper.h"
#include "exec/helper-proto.h.inc"
#include "exec/helper-gen.h.inc"
#include "exec/helper-info.c.inc"
#undef HELPER_H

/* A replay that has diverged may never end by itself.  No host is faster: */
#define INSTRUCTIONS_PER_NS 48
#define REPEATS_PER_INSTRUCTION 16

static struct {
    bool native_log;
    CpGuestRam ram;
    /* Where stretches have ended at a trap.  Their tests stay. */
    GHashTable *traps;

    /* The open stretch */
    CPUState *cpu; /* NULL if there is none */
    CpLandmark mark;
    int64_t allowed; /* more instructions */
    bool arrived;
    ram_addr_t place; /* of a test that is only for it, or RAM_ADDR_INVALID */
    int order[CPU_NB_REGS]; /* in which that test has the registers */
    bool false_alarm; /* the first of them has agreed too early */
    unsigned word, page; /* the checks that failed last */
} play = { .place = RAM_ADDR_INVALID };

/* A branch out of the block that is being translated, if it has one */
static struct {
    TCGLabel *label;
    uint64_t pc, cc_op;
    int insns_before;
} alarm_exit;

static void retranslate(ram_addr_t place)
{
    if (place != RAM_ADDR_INVALID) {
        tb_invalidate_phys_range(place, place);
    }
}

static void drop_stretch(void)
{
    retranslate(play.place);
    play.place = RAM_ADDR_INVALID;
    play.cpu = NULL;
}

void cp_native_open_log(bool empty)
{
    drop_stretch();
    if (empty) {
        return;
    }
    play.native_log = replay_state.data_kind == EVENT_NATIVE_LOG;
    cp_tcg_follow_hardware(play.native_log);
    if (play.native_log) {
        replay_finish_event();
    }
    if (!play.traps) {
        play.traps = g_hash_table_new(NULL, NULL);
        cp_landmark_init(&play.mark);
    }
}

bool cp_native_log(void)
{
    return play.native_log;
}

bool cp_native_in_stretch(void)
{
    return play.cpu;
}

static bool word_agrees(const CpCheck *check)
{
    const void *word = cp_guest_ram_host(&play.ram, check->address,
                                         sizeof(check->value));

    return word && ldq_le_p(word) == check->value;
}

static bool pages_agree(const CpCheck *check)
{
    uint64_t size = ((check->address & ~TARGET_PAGE_MASK) + 1) *
                    TARGET_PAGE_SIZE;
    const void *pages = cp_guest_ram_host(
        &play.ram, check->address & TARGET_PAGE_MASK, size);
    uint64_t hash = 0;

    for (uint64_t at = 0; pages && at < size; at += TARGET_PAGE_SIZE) {
        hash = cp_run_hash(hash, cp_page_hash(pages + at));
    }
    return pages && hash == check->value;
}

/* The check that failed last is likely to fail again, so @next stays on it. */
static bool all_agree(const GArray *checks, unsigned *next,
                      bool (*agrees)(const CpCheck *))
{
    for (unsigned n = 0; n < checks->len; n++) {
        if (!agrees(&g_array_index(checks, CpCheck, *next))) {
            return false;
        }
        *next = (*next + 1) % checks->len;
    }
    return true;
}

static bool is_compared(int reg)
{
    return play.mark.end != CP_AT_SYSCALL || (reg != R_ECX && reg != R_R11);
}

/* Inside a block, the vCPU's own pc is out of date. */
static bool at_landmark(const CPUX86State *env, uint64_t pc)
{
    const CpLandmark *mark = &play.mark;

    if (pc != mark->pc || !all_agree(mark->words, &play.word, word_agrees)) {
        return false;
    }
    for (int i = 0; i < CPU_NB_REGS; i++) {
        if (env->regs[i] != mark->regs[i] && is_compared(i)) {
            return false;
        }
    }
    return cp_vectors_hash(env) == mark->vectors &&
           all_agree(mark->pages, &play.page, pages_agree);
}

void HELPER(cp_landmark)(CPUArchState *env, uint64_t pc)
{
    CPUState *cpu = env_cpu(env);

    if (cpu != play.cpu || play.mark.end == CP_AT_FAULT) {
        return;
    }
    /* A PC-relative block runs at any address with the same page offset. */
    if (tcg_cflags_has(cpu, CF_PCREL)) {
        pc = deposit64(env->eip, 0, TARGET_PAGE_BITS, pc);
    }
    if (at_landmark(env, pc)) {
        play.arrived = true;
        /* Plugins have not seen the instruction yet. */
        cp_plugins_skip_undo();
        cpu->exception_index = EXCP_INTERRUPT;
        cpu_loop_exit_restore(cpu, GETPC());
    }
}

/* This is behind the block's last instruction, so GETPC() would mislead. */
void HELPER(cp_alarm)(CPUArchState *env, void *tb, uint64_t pc, uint64_t cc_op,
                      uint32_t insns_left)
{
    CPUState *cpu = env_cpu(env);

    cpu->neg.icount_decr.u16.low += insns_left;
    cpu->cc->tcg_ops->restore_state_to_opc(cpu, tb, (uint64_t[]) { pc, cc_op });
    if (at_landmark(env, env->eip)) {
        play.arrived = true;
        cpu->exception_index = EXCP_INTERRUPT;
        cpu_loop_exit(cpu);
    }
    play.false_alarm = true;
    retranslate(play.place);
    cpu_loop_exit_noexc(cpu);
}

static ram_addr_t place_of(const DisasContextBase *db)
{
    tb_page_addr_t page = tb_page_addr0(db->tb);

    return page == -1 ? RAM_ADDR_INVALID : page + (db->pc_next - db->pc_first);
}

static bool is_tested(const DisasContextBase *db)
{
    ram_addr_t place = place_of(db);

    return play.native_log && place != RAM_ADDR_INVALID &&
           (place == play.place ||
            g_hash_table_contains(play.traps, GSIZE_TO_POINTER(place)));
}

/*
 * A branch that rejoins the block would send all registers through memory, and
 * slow a short loop by a third.  So at first one register is tested, by a
 * branch that leaves.
 */
static void gen_alarm(const DisasContextBase *db)
{
    alarm_exit.label = gen_new_label();
    alarm_exit.insns_before = db->num_insns - 1;
    alarm_exit.pc = tcg_get_insn_start_param(db->insn_start, 0);
    alarm_exit.cc_op = tcg_get_insn_start_param(db->insn_start, 1);
    tcg_gen_brcondi_i64(TCG_COND_EQ,
                        cp_vcpu_reg_global(play.cpu, play.order[0]),
                        play.mark.regs[play.order[0]], alarm_exit.label);
}

void cp_native_translate_end(DisasContextBase *db)
{
    if (alarm_exit.label) {
        gen_set_label(alarm_exit.label);
        gen_helper_cp_alarm(
            tcg_env, tcg_constant_ptr(db->tb), tcg_constant_i64(alarm_exit.pc),
            tcg_constant_i64(alarm_exit.cc_op),
            tcg_constant_i32(db->num_insns - alarm_exit.insns_before));
    }
}

void cp_native_translate(DisasContextBase *db)
{
    TCGLabel *skip = NULL;

    if (db->num_insns == 1) {
        alarm_exit.label = NULL;
    }
    /* An instruction that is run again for its I/O has been tested. */
    if (!is_tested(db) || tb_cflags(db->tb) & CF_MEMI_ONLY) {
        return;
    }
    /* This may be in a hot loop, which a call each time would slow by half. */
    if (place_of(db) == play.place) {
        /* A plugin's calls send the registers through memory anyway. */
        if (db->num_insns > 1 && !play.false_alarm && !db->plugin_enabled) {
            gen_alarm(db);
            return;
        }
        skip = gen_new_label();
        for (int i = 0; i < CPU_NB_REGS; i++) {
            tcg_gen_brcondi_i64(TCG_COND_NE,
                                cp_vcpu_reg_global(play.cpu, play.order[i]),
                                play.mark.regs[play.order[i]], skip);
        }
    }
    gen_helper_cp_landmark(tcg_env, tcg_constant_i64(db->pc_next));
    if (skip) {
        gen_set_label(skip);
    }
}

/* A register that ends as it began is likely to stay so all the while. */
static void order_registers(const CPUX86State *env)
{
    int first = 0, last = CPU_NB_REGS;

    for (int i = 0; i < CPU_NB_REGS; i++) {
        play.order[env->regs[i] != play.mark.regs[i] ? first++ : --last] = i;
    }
}

/* If the instruction cannot be fetched, an exception will come before it. */
static void add_test(CPUState *cpu)
{
    uint64_t pc = play.mark.pc;
    hwaddr page = cpu_get_phys_page_debug(cpu, pc & TARGET_PAGE_MASK);
    ram_addr_t place = page == -1 ? RAM_ADDR_INVALID : cp_guest_ram_offset(
        &play.ram, page | (pc & ~TARGET_PAGE_MASK));

    if (play.mark.end == CP_AT_ANY) {
        order_registers(cpu_env(cpu));
        play.place = place;
        retranslate(place);
    } else if (g_hash_table_add(play.traps, GSIZE_TO_POINTER(place))) {
        retranslate(place);
    }
}

static void run_endlessly(void)
{
    replay_state.data_kind = EVENT_INSTRUCTION;
    replay_state.instruction_count = INT32_MAX;
}

static void fail(const char *reason)
{
    drop_stretch();
    cp_replay_fail(reason);
}

void cp_native_play(CPUState *cpu)
{
    if (!play.native_log || !cp_landmark_get(&play.mark)) {
        fail("the replay log is malformed");
        return;
    }
    if (!cp_guest_ram_is_current(&play.ram)) {
        cp_guest_ram_clear(&play.ram);
        cp_guest_ram_init(&play.ram);
    }
    play.cpu = cpu;
    play.arrived = play.false_alarm = false;
    play.word = play.page = 0;
    play.allowed = (int64_t)play.mark.ns * INSTRUCTIONS_PER_NS;
    cp_forget_user_pages(cpu);
    if (play.mark.end != CP_AT_FAULT) {
        add_test(cpu);
    }
    run_endlessly();
}

static void close_stretch(CPUState *cpu)
{
    CPUX86State *env = cpu_env(cpu);

    if (play.mark.end == CP_AT_SYSCALL) {
        env->regs[R_ECX] = play.mark.regs[R_ECX];
        env->regs[R_R11] = play.mark.regs[R_R11];
    }
    env->eflags = (env->eflags & ~(CP_USER_FLAGS | RF_MASK)) | play.mark.flags;
    cpu_set_mxcsr(env, play.mark.mxcsr);
    cp_forget_user_pages(cpu);
    cp_timers_skip(play.mark.ns);
    drop_stretch();
    replay_state.instruction_count = 0;
    replay_finish_event();
}

void cp_native_ran(void)
{
    CPUState *cpu = play.cpu;
    const CPUX86State *env;
    int64_t ran;

    if (!cpu) {
        return;
    }
    env = cpu_env(cpu);
    /* The recording has not counted them, and events are known by the count. */
    ran = INT32_MAX - replay_state.instruction_count;
    cp_timers_uncount(ran);
    replay_state.current_icount -= ran;
    play.allowed -= env->eflags & RF_MASK ? ran / REPEATS_PER_INSTRUCTION : ran;
    if (play.arrived) {
        close_stretch(cpu);
    } else if ((env->hflags & HF_CPL_MASK) != 3 || play.allowed < 0) {
        fail("the replay diverged: the guest has missed the end of a stretch");
    } else if (play.mark.end == CP_AT_FAULT
               ? cpu->exception_index >= 0 && env->eip == play.mark.pc
               : at_landmark(env, env->eip)) {
        /* The fetch has failed, or the turn has ended just before the test. */
        close_stretch(cpu);
    } else if (cpu->exception_index < 0) {
        run_endlessly();
    } else {
        fail("the replay diverged: user code took another way than on the "
             "host");
    }
}
